"""The zero weights that passes add for the tensor cores must not spread a NaN, or make one of an infinity."""

import numpy as np
import pytest

import mpc as package_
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


def spoilt_images(rng):
    x = rng.standard_normal((2, 3, 64, 64), np.float32)
    for i in range(4):
        x[0, i % 3, 7 + 13 * i, 7 + 13 * i] = np.nan
    x[1, 0, 63, 63] = np.nan  # which no tap of an unpadded 3×3 filter meets
    return x


@pytest.mark.parametrize(
    "layers",
    [
        "x * 1e5 |> conv2d(64, 7, stride = 2, padding = 3)",
        pytest.param("tanh(x) |> conv2d(64, 7, stride = 2, padding = 3)", marks=pytest.mark.slow_on_host),
        pytest.param("x |> conv2d(64, 7, stride = 2) |> offset", marks=pytest.mark.slow_on_host),
        pytest.param(
            "reshape(x, 2, 12, 32, 32) * 1e5 |> conv2d(384, 5, groups = 6)", marks=pytest.mark.slow_on_host
        ),
    ],
    ids=["tf32", "bounded", "widened later", "groups"],
)
def test_where_nothing_can_overflow(mpc, target, rng, layers):
    operand, layers = layers.split(" |> ", 1)
    model = f"""input x: f32[2, 3, 64, 64]
        block offset(h) {{ return h + reshape(cast(arange(64), f32), 64, 1, 1) }}
        output y = ({operand}) |> {layers}"""
    x = spoilt_images(rng)
    plan = mpc.compile(model, target=target)
    assert_same_where_finite(run_plan(mpc, plan, {"x": x})[0], mpc.reference(model, {"x": x}))


@pytest.mark.filterwarnings("ignore:.*weights are random")
def test_evaluation_has_no_fallback(mpc, package, target, rng):
    model = mpc.write("""input x: f32[2, 3, 64, 64]
        output dense = x |> a: conv2d(64, 7, stride = 2, padding = 3) |> relu |> b: conv2d(32, 1)
        output pooled = mean(x |> c: conv2d(64, 3, stride = 2), [2, 3])
        train { loss = sum(dense) + sum(pooled); optimizer = sgd() }""")
    plan, x = (
        package_.compile(model, train=True, evaluate=True, target=target, tune="off"),
        spoilt_images(rng),
    )
    expected = mpc.reference(model, {"x": x}, weights=plan.state_dict())
    assert_same_where_finite(dict(zip(["dense", "pooled"], plan.evaluate(x), strict=True)), expected)
