"""Depthwise convolutions and their gradients, in tiles, against the reference."""

import numpy as np
import pytest

from convolutions import Conv, assert_exact_forward, assert_exact_gradients, forward_model
from harness import assert_close
from random_checks import seeds


def depthwise(shape, kernel, options="", multiplier=1, transposed=False):
    return Conv(shape, shape[1] * multiplier, kernel, shape[1], options, transposed)


SHAPES = [
    depthwise([2, 16, 9, 11], [3, 3], "padding = 1"),
    depthwise([3, 7, 10, 9], [5, 5], "stride = 2, padding = 2"),
    depthwise([1, 12, 7, 7], [7, 7], "padding = 3"),
    depthwise([2, 6, 13, 8], [3, 2], "dilation = [3, 2], padding = [2, 3]", multiplier=2),
    depthwise([2, 10, 45], [31], "padding = 15"),
    depthwise([2, 8, 5, 4], [4, 3], "stride = [2, 3], padding = 1, output_padding = 1", transposed=True),
]
MORE_SHAPES = [
    depthwise([2, 134, 6, 5], [3, 3], "stride = 2, padding = 1"),
    depthwise([1, 3, 14, 15], [13, 11], "padding = [6, 5]"),
    depthwise([2, 4, 23, 1], [11, 1], "padding = [5, 0]"),
    depthwise([2, 8, 1, 1], [3, 3], "padding = 2"),
    depthwise([1, 8, 11, 12], [2, 3], "stride = [4, 5]"),
    depthwise([2, 5, 12, 12], [3, 3], "stride = 2, dilation = 2, padding = 2", multiplier=3),
    depthwise([1, 24, 4, 4], [4, 4], "padding = 'same'"),
    depthwise([1, 2, 3, 3], [16, 16], "stride = 8, padding = 4", transposed=True),
    depthwise([2, 4, 4, 5, 6], [3, 3, 3], "padding = 1"),
]
# Enough work for the largest tiles, and for sums that several blocks share.
LARGE_SHAPES = [
    depthwise([5, 72, 57, 55], [3, 3], "padding = 1"),
    depthwise([6, 96, 29, 30], [7, 7], "padding = 3"),
    depthwise([7, 40, 61, 59], [5, 5], "stride = 2, padding = 2"),
    depthwise([9, 67, 31, 33], [3, 3], "dilation = 2, padding = 2"),
    depthwise([4, 144, 1001], [15], "padding = 7"),
]
SETS = [
    pytest.param(SHAPES, "fp16", id="common"),
    pytest.param(MORE_SHAPES, "fp16", id="rare", marks=pytest.mark.slow_on_host),
    pytest.param(LARGE_SHAPES, "fp16", id="large", marks=pytest.mark.slow_on_host),
    pytest.param(SHAPES + LARGE_SHAPES[:1], "fp32", id="row-major", marks=pytest.mark.slow_on_host),
]


@pytest.mark.parametrize(("convs", "precision"), SETS)
def test_results_are_exact(mpc, target, rng, convs, precision):
    assert_exact_forward(mpc, convs, rng, target=target, precision=precision)


@pytest.mark.parametrize(("convs", "precision"), SETS[:3])
def test_gradients_are_exact(mpc, target, rng, convs, precision):
    assert_exact_gradients(mpc, convs, rng, target=target, precision=precision)


def random_depthwise(rng):
    def pair(least, most):
        return rng.integers(least, most + 1, 2).tolist()

    kernel, dilation, transposed = (
        pair(1, rng.choice([3, 12])),
        pair(1, rng.choice([1, 3])),
        rng.random() < 0.3,
    )
    padding = [int(rng.integers((size + 1) // 2 if transposed else size + 1)) for size in kernel]
    least = [
        1 if transposed else max((k - 1) * d + 1 - 2 * p, 1)
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    shape = [
        int(rng.integers(1, 4)),
        int(rng.choice([2, 3, 8, 20, 37, 72])),
        *np.add(least, pair(0, 20)).tolist(),
    ]
    options = f"stride = {pair(1, rng.choice([1, 4]))}, padding = {padding}, dilation = {dilation}"
    return depthwise(shape, kernel, options, 1 if transposed else int(rng.choice([1, 1, 2])), transposed)


@pytest.mark.parametrize("seed", seeds(2, 1))
def test_random_shapes_have_exact_results_and_gradients(mpc, target, seed):
    rng = np.random.default_rng(seed)
    convs = [random_depthwise(rng) for _ in range(3)]
    assert_exact_forward(mpc, convs, rng, target=target, precision="fp16")
    assert_exact_gradients(mpc, convs, rng, target=target, precision="fp16")


EPILOGUES = [
    "silu({y} * 0.3 + 0.1) + {x}",
    "mean(hardswish({y}), [2, 3])",
    "sum({y} > 1, 1)",
]


@pytest.mark.parametrize(
    "convs",
    [
        pytest.param(SHAPES[:1], id="small"),
        pytest.param([*LARGE_SHAPES[:2], LARGE_SHAPES[3]], id="large", marks=pytest.mark.slow_on_host),
    ],
)
@pytest.mark.parametrize(
    "outputs", [EPILOGUES, ["sum({y} * {y}, [0, 2, 3])", "sum({y}, [0, 2, 3])"]], ids=["pool", "batch"]
)
def test_epilogues_and_pools(mpc, target, rng, convs, outputs):
    model, inputs, weights = forward_model(convs, rng, outputs)
    actual = mpc.run(model, inputs, weights=weights, target=target, precision="fp16")
    for name, expected in mpc.reference(model, inputs, weights=weights).items():
        assert_close(actual[name], expected, "fp16", name)


def test_work_on_the_input_is_done_once_and_the_rest_joins_the_convolution(mpc):
    model = """input x: f32[4, 32, 28, 28]
        h = silu(x) |> conv2d(32, 5, 1, 2, groups = 32) |> norm: batch_norm |> silu
        output y = h
        output pooled = mean(h, [2, 3])"""
    first, second = mpc.explain(model, target="host", precision="fp16")["steps"][:2]
    assert "depthwise" not in str(first)
    assert "depthwise, tiles" in str(second)
    assert "mean" in str(second)


def test_an_infinity_reaches_only_the_pixels_that_it_meets(mpc, target):
    model = """input x: f32[1, 2, 4, 4]
        output y = conv_transpose2d(x, 2, 3, 2, groups = 2, bias = false, weight = ones([2, 1, 3, 3]))"""
    x = np.zeros((1, 2, 4, 4), np.float32)
    x[0, 1, 1, 2] = np.inf
    expected = np.zeros((1, 2, 9, 9))
    expected[0, 1, 2:5, 4:7] = np.inf
    np.testing.assert_array_equal(mpc.run(model, {"x": x}, target=target, precision="bf16")["y"], expected)


def test_the_guard_repeats_an_overflow_in_fp32(mpc, target, rng):
    model = """input x: f32[8, 64, 14, 14]
        h = x |> a: conv2d(256, 3, 1, 1) |> relu |> d: conv2d(256, 5, 1, 2, groups = 256) |> silu
        output y = mean(h, [2, 3]) + mean(h |> b: conv2d(256, 1), [2, 3])"""
    plan = mpc.compile(model, target=target)
    assert "f16[8, 256, 14, 14]" in str(mpc.explain(plan))
    inputs = {"x": 1e5 * rng.standard_normal((8, 64, 14, 14), np.float32)}
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs)["y"], "auto")
