"""Updating assignments, `in` on strings, and a linear layer's first values."""

import numpy as np
import pytest


def test_updating_assignments(mpc):
    model = """input x: f32[2]
        n, names, kept = 10, ["a"], x
        n -= 2 + 3
        n *= 1 + 1
        names += ["b"]
        for i in range(3) { x += x |> relu }
        x /=
          n
        block local(v) { n += 1; return v + n }
        assert(n == 10 and names == ["a", "b"] and "ora_" in "fc.lora_A" and not "b" in "a" and "" in "")
        output y = local(x) + n, kept"""
    outputs = mpc.reference(model, {"x": np.float32([-10, 10])})
    assert outputs["y"].tolist() == [20, 29]
    assert outputs["kept"].tolist() == [-10, 10]


@pytest.mark.parametrize(("init", "deviation"), [("0.02", 0.02), ("'xavier'", 0.0816), ("'kaiming'", 0.1414)])
def test_the_initialiser_of_a_linear_layer(mpc, init, deviation):
    """At the end of a residual branch, where a default one is scaled down."""
    model = f"input x: f32[101, 100]\noutput y = pad(x, [0, 100]) + linear(x, 200, init = {init})"
    x = np.eye(101, 100, dtype=np.float32)
    change = mpc.reference(model, {"x": x})["y"] - np.pad(x, [(0, 0), (0, 100)])
    np.testing.assert_allclose(change[:100].std(), deviation, 0.03)
    assert not change[100].any()
