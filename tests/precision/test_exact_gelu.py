"""GELU's tanh form is a tenth off near -3, so a network whose units lie there keeps the exact one."""

import numpy as np

from guarded import compile_with
from harness import assert_close

MODEL = """
input x: f32[256, 256]
output y = x |> layer_norm(elementwise_affine = false) |> a: linear(256) |> gelu |> b: linear(256, false)
"""


def test_units_far_below_zero(mpc, target, rng):
    """The sample moves the units up, so that it passes the check with either form."""
    direction = np.resize([1, -1], 256)
    weights = {
        "a.weight": 0.3 * rng.standard_normal((256, 256)) / 16 + direction / 256,
        "a.bias": np.full(256, -2.5),
        "b.weight": rng.standard_normal((256, 256)) / 16,
    }
    weights = mpc.weights({name: value.astype(np.float32) for name, value in weights.items()})
    sample, x = ((rng.standard_normal((256, 256)) + k * direction).astype(np.float32) for k in (1.5, 0))
    plan = compile_with(mpc, MODEL, {"x": sample}, target=target, weights=weights)
    expected = mpc.reference(MODEL, {"x": x}, weights=weights)["y"]
    assert_close(mpc.run(plan, {"x": x})["y"], expected, "auto")
    notes = mpc("explain", plan, "--no-variants").stdout
    assert "GELU stays exact" in notes
    assert "widened" not in notes
