"""The zero weights that passes add for the tensor cores must not spread a NaN, or make one of an infinity."""

import numpy as np
import pytest

from guarded import compile_with, run_plan
from harness import assert_close

STEMS = """
input x: f32[2, 3, 64, 64]
output seven = x |> a: conv2d(64, 7, stride = 2, padding = 3) |> relu |> b: conv2d(32, 1)
output uneven = x |> c: conv2d(64, [5, 7], stride = [3, 4])
output wide = x |> d: conv2d(16, 3, stride = 2, precision = fp32)
"""


def assert_same_where_finite(outputs, expected):
    for name, right in expected.items():
        finite = np.isfinite(right)
        np.testing.assert_array_equal(np.isfinite(outputs[name]), finite, name)
        assert_close(outputs[name][finite], right[finite], "auto", name)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_strided_stem(mpc, target, precision, rng):
    plan = mpc.compile(STEMS, target=target, precision=precision)
    assert ("pixels became channels" in mpc("explain", plan, "--no-variants").stdout) == (precision == "auto")
    x = rng.standard_normal((2, 3, 64, 64), np.float32)
    for i in range(4):  # every place in a block
        x[0, i % 3, 7 + 13 * i, 7 + 13 * i], x[1, i % 3, 7 + 13 * i, 50 - 13 * i] = np.nan, np.inf
    assert_same_where_finite(run_plan(mpc, plan, {"x": x})[0], mpc.reference(STEMS, {"x": x}))


def test_padded_channels(mpc, target, rng):
    """The ReLU clears an infinity in the real channels, and would keep the NaN in the others."""
    model = """
    input x: f16[4, 64, 32, 32]
    input r: f16[1024, 256]
    output pixels = x |> a: conv2d(3, 3, bias = false) |> relu |> b: conv2d(64, 3, bias = false)
    output rows = r |> c: linear(3, false) |> relu |> d: linear(256, false)
    """
    shapes = {"a": (3, 64, 3, 3), "b": (64, 3, 3, 3), "c": (3, 256), "d": (256, 3)}
    weights = mpc.weights(
        {f"{name}.weight": rng.uniform(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    )
    x, r = (rng.standard_normal(shape).astype(np.float16) for shape in [(4, 64, 32, 32), (1024, 256)])
    plan = compile_with(mpc, model, {"x": x, "r": r}, target=target, weights=weights)
    x[0, 5, 5, 5] = r[5, 5] = -np.inf
    outputs, fell_back = run_plan(mpc, plan, {"x": x, "r": r})
    assert fell_back
    assert_same_where_finite(outputs, mpc.reference(model, {"x": x, "r": r}, weights=weights))
