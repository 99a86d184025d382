"""sort and topk, at the lengths where their kernels change."""

import numpy as np
import pytest

from steps import KEEP_GRADIENTS, train

DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "f64": np.float64,
    "i64": np.int64,
    "i16": np.int16,
    "i8": np.int8,
}

# (type, shape, axis, k, largest)
SHORT = [
    ("f32", (300, 1), 1, 1, True),
    ("f32", (300, 3), 1, 3, False),
    ("f16", (5, 70, 3), 1, 6, True),
    ("i8", (3, 1000), 1, 1000, True),
    ("f64", (2, 600), 1, 33, False),
    ("f32", (2, 4096), 1, 4096, True),
]
LONG = [
    ("f32", (2, 9001), 1, 9001, False),
    ("i64", (5000,), 0, 5000, True),
    ("f32", (2, 9001), 1, 5, True),
    ("f32", (13000,), 0, 4000, True),
    ("f32", (2, 20011), 1, 100, False),
    ("i8", (70000,), 0, 900, True),
    ("i8", (2, 17001), 1, 16500, True),
]
HUGE = [
    ("f32", (1 << 18,), 0, 1 << 18, True),
    ("f16", (3, 200001), 1, 100, True),
    ("f64", (2, 150000), 1, 700, False),
    ("f32", (5000, 64), 1, 8, True),
    ("f32", (300, 1500), 1, 40, False),
    ("f32", (2, 300000), 1, 5000, True),
    ("f32", (2100001,), 0, 2100000, False),
    ("f16", (3, 600001), 1, 600001, True),
    ("i16", (6, 200000), 1, 200000, False),
]


def values_with_ties(rng, dtype, shape):
    x = np.round(30 * rng.standard_normal(shape)).clip(-127, 127).astype(dtype)
    if x.dtype.kind == "f":
        special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0], shape)
        return np.where(rng.random(shape) < 0.003, special, x + rng.integers(0, 2, shape) / 3).astype(dtype)
    return x * (np.iinfo(dtype).max // 127) if dtype != np.int64 else x * 3**33 + 1


def stable_order(x, axis, largest):
    """NumPy also puts NaN last."""
    if not largest:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def check_cases(run, rng, cases):
    model, inputs = "", {}
    for i, (dtype, shape, axis, k, largest) in enumerate(cases):
        model += f"input x{i}: {dtype}{list(shape)}\n"
        model += f"v{i}, p{i} = topk(x{i}, {k}, {axis}, {str(largest).lower()})\n"
        model += f"output values{i} = v{i}\noutput places{i} = p{i}\n"
        inputs[f"x{i}"] = values_with_ties(rng, DTYPES[dtype], shape)
    found = run(model, inputs)
    for i, (_, _, axis, k, largest) in enumerate(cases):
        order = stable_order(inputs[f"x{i}"], axis, largest).take(range(k), axis)
        np.testing.assert_array_equal(found[f"places{i}"], order, err_msg=str(cases[i]))
        np.testing.assert_array_equal(found[f"values{i}"], np.take_along_axis(inputs[f"x{i}"], order, axis))


@pytest.mark.parametrize(
    "cases", [SHORT, LONG, pytest.param(HUGE, marks=pytest.mark.slow_on_host)], ids=["short", "long", "huge"]
)
def test_the_order_is_stable_with_nan_largest(mpc, target, rng, cases):
    check_cases(lambda model, inputs: mpc.run(model, inputs, target=target), rng, cases)


@pytest.mark.gpu
def test_a_radix_sort_of_wide_keys(mpc, rng):
    check_cases(lambda model, inputs: mpc.run(model, inputs), rng, [("f64", (9000000,), 0, 9000000, True)])


def test_the_reference_orders_alike(mpc, rng):
    check_cases(mpc.reference, rng, SHORT + LONG)


def test_gradients_reach_the_chosen_elements(mpc, target, rng):
    model = """input slope: f32[3, 700]
        output loss = sum(topk(weight("x", [3, 5000]), 700)[0] * slope)"""
    x, slope = (np.float32(rng.standard_normal((3, length))) for length in (5000, 700))
    options = {"weights": {"x": x}, "target": target, "precision": "fp32"}
    found = train(mpc, model + KEEP_GRADIENTS, {"slope": slope}, 1, **options).weights["x"]
    expected = np.zeros_like(x)
    np.put_along_axis(expected, stable_order(x, 1, True)[:, :700], slope, 1)
    np.testing.assert_array_equal(found, expected)
