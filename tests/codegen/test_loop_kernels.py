"""Loop kernels: each schedule, and the limits on their size, their indices and their shared memory."""

import re

import numpy as np
import pytest

from harness import assert_close
from variants import assert_matches_reference, floats


@pytest.mark.parametrize(
    ("shape", "expression", "schedule"),
    [
        ([3, 8200], "sum(x * x, 1)", "row reduction"),
        ([2, 70001], "amax(x, 1)", "row reduction, split over blocks"),
        ([40001, 12], "sum(x + 1, 0)", "column reduction, split over blocks"),
        ([30001, 7], "amax(x, 0) + sum(x * x, 0)", "column reduction, split over blocks"),
        ([3001, 12], "sum(x + 1, 0)", "column reduction, shared by a cluster"),
        ([700, 50], "softmax(x, 0)", "column reduction, shared by a cluster"),
        ([4099, 132], "(x + 1) / sum(x * x, 0)", "column reduction, shared by a cluster"),
        ([11, 68001], "softmax(x, 0)", "column reduction, 1 element"),
        ([3, 13, 22804], "x - amax(x, 1, true)", "column reduction, held in registers"),
        ([9, 34001], "sum(x * x, 0) + amax(x, 0)", "column reduction"),
        ([140003, 11], "softmax(x, 1)", "row reduction, held in registers, 1 element"),
        (
            [2, 53, 47, 8, 3],
            "x - mean(x * x, [1, 2, 4], true) * amax(x, [1, 2, 4], true)",
            "each channel is reduced first",
        ),
        ([33, 50], "softmax(x, 0)", "column reduction, held in registers"),
        ([37, 100], "softmax(x, 1)", "row reduction, held in registers"),
        ([40, 48], "transpose(x, 0, 1) + 1", "tiled transpose"),
        ([2, 1000], "cumsum(x + 1, 1)", "pointwise"),
        ([3, 101], "cumsum(x + 1, 1)", "row reduction"),
    ],
)
def test_each_schedule(mpc, shape, expression, schedule, rng, target):
    model = f"input x: f32{shape}\noutput y = {expression}"
    plan = mpc.explain(model, precision="fp32", target="host")
    assert any(schedule in note for step in plan["steps"] for note in step["notes"])
    assert_matches_reference(mpc, model, plan, rng, "fp32", target=target)


# The input is row-major and the convolutions are channels-last. No run of 16 bytes divides 37.
WINDOW_WALKS = {
    "strided": ("x |> max_pool2d(5, 2, 2) |> a: conv2d(8, 1)", [2, 32, 9, 12], True),
    "a prime width at the output": ("x |> a: conv2d(16, 1) |> max_pool2d(5, 1, 2)", [2, 8, 5, 37], True),
    "both lie alike": (
        "x |> a: conv2d(16, 1) |> max_pool2d(5, 1, 2) |> b: conv2d(8, 1)",
        [2, 8, 5, 37],
        False,
    ),
}


@pytest.mark.parametrize("case", WINDOW_WALKS)
def test_threads_follow_the_tensor_that_a_window_reads(mpc, case, rng, target):
    expression, shape, crosses = WINDOW_WALKS[case]
    model = f"input x: f32{shape}\noutput y = {expression}"
    plan = mpc.explain(model, precision="fp16", target="host")
    (notes,) = (step["notes"] for step in plan["steps"] if "max_pool2d" in step["label"])
    assert any("tiled transpose" in note for note in notes) == crosses
    assert_matches_reference(mpc, model, plan, rng, "fp16", target=target)


def test_wide_column_sums_fit_in_shared_memory(mpc):
    model = "input a: u8[4100, 128]\n" + "".join(f"output s{i} = sum(a > {i}, 0)\n" for i in range(5))
    assert mpc.compile(model, target="sm_75", tune="off").stat().st_size > 0


def test_a_pyramid_of_pools_is_not_one_loop(mpc, target, rng):
    model = """
        input x: f32[1, 2, 128, 128]
        output y = x |> avg_pool2d(4) |> max_pool2d(4) |> avg_pool2d(4) |> max_pool2d(2)
    """
    assert mpc.explain(model, target="host", no_variants=True)["launches"] >= 3
    inputs = {"x": rng.standard_normal((1, 2, 128, 128), np.float32)}
    assert_close(mpc.run(model, inputs, target=target)["y"], mpc.reference(model, inputs)["y"], "fp32")


def test_a_long_concatenation_is_split(mpc, target, rng):
    model = "input x: f32[97, 3]\noutput y = stack([x[i * 7 % 97] for i in range(97)])"
    assert 1 < mpc.explain(model, target="host", no_variants=True)["launches"] <= 5
    x = rng.standard_normal((97, 3), np.float32)
    np.testing.assert_array_equal(mpc.run(model, {"x": x}, target=target)["y"], x[np.arange(97) * 7 % 97])


def test_a_long_chain_is_cut_into_kernels_of_bounded_size(mpc):
    model = "input x: f32[4, 8]\nfor i in range(1000) { x = tanh(x) + 0.1 }\noutput y = x"
    assert 4 <= mpc.explain(model, target="host", no_variants=True)["launches"] <= 8


def test_positions_past_the_largest_tensor_are_unsigned(mpc):
    model = mpc.write("input x: u8[2147483647]\noutput y = sum(x)")
    assert re.search(r"BLOCK \* \d+u", mpc("explain", model, "--target", "host", "--kernel", 0).stdout)


def test_no_variable_is_named_like_a_type(mpc):
    """Names are a letter and a running number, so the 64th could be i64."""
    for layer in ("avg_pool1d(x, 200)", "sum(x, 0)"):
        model = f"input x: f32[400, 8, 4000]\noutput y = {layer}"
        source = mpc("explain", *mpc.arguments(model, target="host", kernel=0)).stdout
        loops = re.findall(r"for \(\w+ ([a-z]+)\d+ =", source)
        assert loops
        assert not {"i", "u", "f", "bf"} & set(loops)


def test_more_rows_than_a_grid_dimension_holds(variant, rng):
    body = """
      output shares = softmax(x), totals = sum(x, [1, 2]), turned = transpose(x), products = x @ transpose(x)
      output convolved = conv1d(x, 2, 2), pooled = max_pool1d(x, 2)
    """
    variant.check_against_reference({"x": floats(rng.normal(size=(70000, 2, 2)))}, body)
