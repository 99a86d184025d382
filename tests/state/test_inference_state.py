"""State in inference: slices that are written in place, failed runs, and the guard's fallback."""

import numpy as np
import pytest

import mpc as package_api
from harness import assert_close

pytestmark = [pytest.mark.usefixtures("package"), pytest.mark.filterwarnings("ignore:mpc")]

APPEND = """
input x: f32[2, 3, 4], count: i64[2]
cache, length = state("cache", [2, 5, 4], -1), state("length", [2], 0, i64)
output total = sum(update_slice(cache, x, length, 1, count), [1, 2])
update(length, length + count)
"""

# The matmuls are large enough for `auto` to use FP16. `x` reaches the states without a norm.
PRODUCTS = """
input x: f32[512, 256], at: i64[]
h = x |> a: linear(256) |> relu |> b: linear(256, precision = fp16)
cache, total = state("cache", [4, 256]), state("total", [256], 1)
update(total, total + h[1])
"""


@pytest.fixture
def load(mpc, target):
    def compiled(model, **options):
        return package_api.load(mpc.compile(model, target=target, **options))

    return compiled


def states_of(plan):
    return {name: plan.read_state(name) for name in plan.states}


def assert_fails_harmlessly(plan, message, *inputs):
    before = states_of(plan)
    with pytest.raises(package_api.Error, match=message):
        plan(*inputs)
    np.testing.assert_equal(states_of(plan), before)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"disable": ["fuse", "simplify"]}, marks=pytest.mark.slow_on_host)]
)
def test_each_row_appends_at_its_own_place(load, rng, options):
    plan = load(APPEND, **options)
    expected, lengths = np.full((2, 5, 4), -1, np.float32), np.zeros(2, np.int64)
    for counts in [[1, 3], [3, 0], [1, 2]]:
        x = rng.standard_normal((2, 3, 4), np.float32)
        assert_fails_harmlessly(plan, "its count be from 0", x, np.array([1, 4]))
        for row, count in enumerate(counts):
            expected[row, lengths[row] : lengths[row] + count] = x[row, :count]
        lengths += counts
        assert_close(plan(x, np.array(counts)), expected.sum((1, 2)), "fp32")
        np.testing.assert_equal(states_of(plan), {"cache": expected, "length": lengths})
    assert_fails_harmlessly(plan, "the state 'cache' is full: it holds 5 positions", x, np.array([0, 1]))

    plan.write_state("length", [5, 4])
    plan(x, np.array([0, 1]))
    np.testing.assert_array_equal(plan.read_state("cache")[1, 4], x[1, 0])
    plan.reset_state("length")
    assert not plan.read_state("length").any()
    assert (plan.read_state("cache") != -1).all()
    plan.reset_state()
    assert (plan.read_state("cache") == -1).all()
    with pytest.raises(ValueError, match="no state 'cash'"):
        plan.reset_state("cash")
    with pytest.raises(ValueError, match=r"must have shape \(2,\)"):
        plan.write_state("length", [1, 2, 3])


def test_only_the_slice_is_touched(mpc):
    model = """input x: f32[8, 1, 64], at: i64[8]
               cache = state("cache", [8, 4096, 64])
               update(cache, scatter(cache, 1, expand(at[:, none, none], x.shape), x))"""
    steps = mpc.explain(model, target="host", no_variants=True)["steps"]
    assert sum(step["bytes"] for step in steps) < 8 * 4096


def test_old_and_new_values_are_both_right(load, rng):
    plan = load("""
        input x: f32[1, 4], at: i64[1]
        ring = state("ring", [3, 4], 2)
        early = ring * 3
        first = update_slice(ring, x + ring[0], at, 0)
        second = update_slice(ring, first[1:2] * 2, 0, 0)
        output old = early + ring, first, second, other = index_copy(ring, 0, at, x)""")
    ring = np.full((3, 4), 2, np.float32)
    for at in [1, 2, 0]:
        x = rng.standard_normal((1, 4), np.float32)
        first, other = ring.copy(), ring.copy()
        first[at], other[at] = x + ring[0], x
        second = np.concatenate([first[1:2] * 2, first[1:]])
        for actual, expected in zip(plan(x, np.array([at])), [ring * 4, first, second, other], strict=True):
            assert_close(actual, expected, "fp32")
        ring = second
    assert_close(plan.read_state("ring"), ring, "fp32")


def test_a_check_that_reads_the_new_value_undoes_it(load):
    plan = load("""
        input x: f32[2], at: i64[]
        cache, runs = state("cache", [6]), state("runs", [], 0, i32)
        update(runs, runs + 1)
        first = update_slice(cache, x, at, 0)
        total = sum(update_slice(cache, x + 1, at + 1, 0))
        output y = require(total, total < 20, "too much")""")
    assert plan(np.float32([1, 2]), np.array(0)) == 6
    assert_fails_harmlessly(plan, "too much", np.float32([9, 9]), np.array(1))
    assert_fails_harmlessly(plan, "is full", np.float32([1, 1]), np.array(4))
    assert plan(np.float32([0, 0]), np.array(3)) == 8
    assert plan.read_state("runs") == 2


def test_a_declared_f16_state_does_not_overflow(load):
    plan = load('input x: f32[2]; output y = sum(update_slice(state("cache", [4], 0, f16), x, 1, 0))')
    assert plan(np.float32([1, 2])) == 3
    assert_fails_harmlessly(plan, "cannot hold a value beyond 65504", np.float32([1, 1e5]))


@pytest.mark.parametrize(
    "ending",
    [
        "output y = sum(update_slice(cache, h[:1], at, 0), 0) + total + h",
        "output y = sum(update_slice(cache, h[:1] + cache[at], at, 0), 0) + total + h",
        pytest.param(
            "y = sum(update_slice(cache, h[:1], at, 0), 0) + total + h\n"
            'output y = require(y, abs(y) < 1e9, "too much")',
            marks=pytest.mark.slow_on_host,
        ),
    ],
    ids=["repeated", "accumulated", "checked"],
)
def test_the_fallback_leaves_the_right_state(mpc, load, rng, ending):
    model = PRODUCTS + ending
    plan, exact = load(model), load(model.replace(", precision = fp16", ""), precision="fp32")
    for scale, at in [(1, 0), (1e6, 1), (1, 2), (1e6, 1)]:
        inputs = scale * rng.standard_normal((512, 256), np.float32), np.array(at)
        assert_close(plan(*inputs), exact(*inputs), "auto")
        for name, value in states_of(exact).items():
            assert_close(plan.read_state(name), value, "auto", name)
        assert_fails_harmlessly(plan, "is full|outside", inputs[0], np.array(4))
    assert plan.fallback_runs >= 2
    if "too much" in ending:
        assert_fails_harmlessly(plan, "too much", inputs[0] * 1e6, np.array(0))


@pytest.mark.parametrize(
    ("source", "stored"), [("rms_norm(x, elementwise_affine = false)", "float16"), ("x", "float32")]
)
def test_auto_narrows_only_a_cache_that_cannot_overflow(load, rng, source, stored):
    plan = load(f"""
        input x: f32[1, 2, 1, 64], at: i64[]
        k = update_slice(state("keys", [1, 2, 16, 64]), linear({source}, 64, precision = fp16), at, 2)
        output y = attention(x, k, k, arange(16) <= at, precision = fp16)""")
    assert plan.states["keys"].dtype == stored
    y = plan(1e6 * rng.standard_normal((1, 2, 1, 64), np.float32), np.array(0))
    assert np.isfinite(y).all()
    assert_close(y, plan.read_state("keys")[:, :, :1].astype(np.float32), "fp16")


def test_entries_share_weights_and_state(mpc, target):
    model = """
        param n = 2
        total = buffer("total", [3], writable = true)
        entry add { input x: f32[n, 3]; update(total, total + sum(x, 0) * weight("gain", [3])) }
        entry read { output y = total * weight("gain", [3]) }"""
    weights = {"total": np.float32([1, 2, 3]), "gain": np.float32([2, 2, 2])}
    path = mpc.compile(model, target=target, weights=weights, set={"n": "1,4"})
    plan = package_api.load(path)
    for rows in [1, 4]:
        plan.entries["add"](np.ones((rows, 3), np.float32))
    np.testing.assert_array_equal(plan.entries["read"](), [22, 24, 26])
    np.testing.assert_array_equal(package_api.load(path).entries["read"](), [2, 4, 6])
    np.testing.assert_array_equal(
        mpc.run(model, {}, target=target, weights=weights, entry="read")["y"], [2, 4, 6]
    )
    assert "it declares 'add', 'read'" in mpc.error("run", *mpc.arguments(model, entry="red"))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ('b = buffer("b", [2]); update(b, x); output x', "writable = true"),
        ('output y = update_slice(state("s", [4, 3]), x[none], 0, 0)', "cannot be a slice of"),
        ('output y = update_slice(state("s", [4]), x, x, 0)', "'start' must hold integers"),
        ("entry a { output x }\nentry a { output x }", "declared twice"),
        ("if true { entry a { output x } }", "cannot be inside braces"),
    ],
)
def test_refusals(mpc, model, message):
    assert message in mpc.error("run", *mpc.arguments("input x: f32[2]\n" + model, target="host"))


@pytest.mark.slow_on_host
def test_new_weights_and_state_load_together(load):
    model = """total = buffer("total", [2], writable = true); input x: f32[2]
               update(total, total + x * weight("gain", [2])); output y = latest(total)"""
    plan = load(model, refit=True)
    plan.load_state_dict({"gain": np.float32([2, 3]), "total": np.float32([10, 20])})
    np.testing.assert_array_equal([plan(np.ones(2)), plan(np.ones(2))], [[12, 23], [14, 26]])


@pytest.mark.slow_on_host
def test_bench_does_not_fill_the_cache(mpc, target):
    model = """input x: f32[1]; at = state("at", [], 0, i64); update(at, at + 1)
               output y = sum(update_slice(state("cache", [5]), x, at, 0))"""
    assert "against eager" in mpc("bench", *mpc.arguments(model, target=target, seconds=0.05)).stdout
