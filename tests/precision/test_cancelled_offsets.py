"""Inputs around an offset, after a sample without one, in models that cancel the offset."""

import numpy as np
import pytest

from guarded import compile_with, run_plan
from harness import assert_close

WATCHED = "far less contrast than the sample"
WHY = "offset is cancelled here or later"
IMAGES, ROWS = "input x: f32[2, 64, 16, 16]\n", "input r: f32[8, 256, 128]\n"

CENTRINGS = f"""{IMAGES}{ROWS}
output normed = x |> a: conv2d(32, 3) |> relu |> b: conv2d(32, 3) |> instance_norm |> c: conv2d(32, 3)
h = r |> d: linear(128)
centred = h - mean(h, 1, true)
output covariance = transpose(centred, 1, 2) @ centred / 256
g = r |> e: linear(64) |> relu |> f: linear(64)
output steps = g[:, 1:] - g[:, :-1]
output spread = var(r |> i: linear(64) |> layer_norm, 1)
"""

MOMENTS = f"""{ROWS}
h = r |> a: linear(128)
m = mean(h, 1, true)
output covariance = transpose(h, 1, 2) @ h / 256 - transpose(m, 1, 2) * m
g = r |> b: linear(128)
output variance = mean(g * g, 1) - mean(g, 1) * mean(g, 1)
"""

FILTERS = f"""{IMAGES}{ROWS}
output edges = x |> first: conv2d(64, 3, bias = false) |> relu |> a: conv2d(32, 3, bias = false)
output deep_edges = x |> b: conv2d(32, 1) |> relu |> each: conv2d(32, 3, groups = 32, bias = false)
output contrasts = r |> dense: linear(128, false)
output slopes = weight("stencil", [64, 256]) @ (r |> c: linear(128))
"""


def around(rng, offset, spread, names="xr"):
    shapes = {"x": (2, 64, 16, 16), "r": (8, 256, 128)}
    return {name: (offset + spread * rng.standard_normal(shapes[name])).astype(np.float32) for name in names}


def assert_right(mpc, model, plan, inputs, **options):
    outputs, _ = run_plan(mpc, plan, inputs)
    for name, expected in mpc.reference(model, inputs, **options).items():
        assert_close(outputs[name], expected, "auto", name)


def test_low_contrast_before_a_centring(mpc, target, rng):
    plan = compile_with(mpc, CENTRINGS, around(rng, 0, 1), target=target)
    for offset in (10, 0.1):
        assert_right(mpc, CENTRINGS, plan, around(rng, offset, offset / 1000))


def test_a_difference_of_moments(mpc, target, rng):
    plan = compile_with(mpc, MOMENTS, around(rng, 0, 1, "r"), target=target)
    assert_right(mpc, MOMENTS, plan, around(rng, 3, 0.2, "r"))


def test_filters_that_sum_to_zero(mpc, target, rng):
    def zero_sum(*shape):
        weight = rng.standard_normal(shape).reshape(shape[0], -1)
        weight = (weight - weight.mean(1, keepdims=True)) / np.sqrt(weight.shape[1])
        return weight.reshape(shape).astype(np.float32)

    weights = {
        "first.weight": zero_sum(64, 64, 3, 3),
        "each.weight": zero_sum(32, 1, 3, 3),
        "dense.weight": zero_sum(128, 128),
        "stencil": zero_sum(64, 256),
        "a.weight": (rng.standard_normal((32, 64, 3, 3)) / 24).astype(np.float32),
        "b.weight": (rng.standard_normal((32, 64, 1, 1)) / 8).astype(np.float32),
        "c.weight": (rng.standard_normal((128, 128)) / 11).astype(np.float32),
        "b.bias": np.zeros(32, np.float32),
        "c.bias": np.zeros(128, np.float32),
    }
    weights = mpc.weights(weights)
    plan = compile_with(mpc, FILTERS, around(rng, 0, 1), target=target, weights=weights)
    for offset, spread in [(10, 0.01), (1000, 1)]:  # the second falls back
        assert_right(mpc, FILTERS, plan, around(rng, offset, spread), weights=weights)


def test_other_layers_are_narrowed(mpc):
    deep = " |> relu |> ".join(f"deep{i}: linear(128)" for i in range(5))
    model = f"""{ROWS}
    h = r |> a: linear(128) |> relu |> b: linear(128)
    output across_channels = h - mean(h, 2, true), halves = h[:, :, :64] - h[:, :, 64:]
    output of_another = h - mean(r |> c: linear(128), 1, true)
    output too_deep = var(r |> {deep}, 1)
    """
    assert WHY not in mpc("explain", *mpc.arguments(model, target="host", no_variants=True)).stdout


def body(layer):
    return " |> relu |> ".join(f"deep{i}: {layer}" for i in range(6))


DEEP = f"""{IMAGES}{ROWS}
images: {{ output normed = x |> {body("conv2d(32, 1)")} |> instance_norm |> c: conv2d(32, 3) }}
h = r |> {body("linear(128)")}
output steps = h[:, 1:] - h[:, :-1], spread = var(h, 1)
"""


def assert_guarded(mpc, model, plan, inputs, falls_back, **options):
    outputs, fell_back = run_plan(mpc, plan, inputs)
    for name, expected in mpc.reference(model, inputs, **options).items():
        assert_close(outputs[name], expected, "auto", name)
    assert fell_back == falls_back


@pytest.mark.parametrize(
    "sample", ["normal", *(pytest.param(each, marks=pytest.mark.slow_on_host) for each in ("ones", "none"))]
)
def test_low_contrast_before_a_deep_centring(mpc, target, rng, sample):
    samples = {"normal": around(rng, 0, 1), "ones": around(rng, 1, 0), "none": {}}
    plan = compile_with(mpc, DEEP, samples[sample], target=target)
    usual, faint = around(rng, 0.5, 0.5), around(rng, 10, 0.01)
    one_row = usual["r"].copy()
    one_row[5] = 3 * rng.standard_normal(128) + 0.01 * one_row[5]  # each channel has its own offset
    assert_guarded(mpc, DEEP, plan, usual | {"x": faint["x"]}, True)
    assert_guarded(mpc, DEEP, plan, usual | {"r": faint["r"]}, True)
    assert_guarded(mpc, DEEP, plan, usual | {"r": np.clip(one_row, -9, 9)}, True)
    if sample != "ones":
        assert "fp16: " in mpc("explain", plan, "--no-variants").stdout
        assert_guarded(mpc, DEEP, plan, usual, False)


@pytest.mark.slow_on_host
def test_a_deep_filter_of_bytes(mpc, target, rng):
    model = f"""input x: u8[2, 32, 16, 16]
        h = cast(x, f32) / 64 |> {body("conv2d(32, 1, bias = false)")}
        output edges = conv2d(h, 32, 3, groups = 32, bias = false)"""
    weights = {f"deep{i}.weight": rng.standard_normal((32, 32, 1, 1), np.float32) / 4 for i in range(6)}
    edges = rng.standard_normal((32, 1, 3, 3), np.float32)
    weights = mpc.weights(weights | {"weight": edges - edges.mean((2, 3), keepdims=True)})
    usual, faint = ({"x": rng.integers(low, 256, (2, 32, 16, 16), np.uint8)} for low in (0, 254))
    plan = compile_with(mpc, model, usual, target=target, weights=weights)
    assert_guarded(mpc, model, plan, usual, False, weights=weights)
    assert_guarded(mpc, model, plan, faint, True, weights=weights)


@pytest.mark.slow_on_host
def test_a_deep_centring_of_the_batch(mpc, target, rng):
    model = f"input x: f32[512, 128]\nh = x |> {body('linear(128)')}\noutput y = h - mean(h, 0)"
    x = rng.standard_normal((512, 128), np.float32)
    plan = compile_with(mpc, model, {"x": x}, target=target)
    assert_guarded(mpc, model, plan, {"x": x}, False)
    assert_guarded(mpc, model, plan, {"x": x[:1] + x / 1000}, True)


@pytest.mark.slow_on_host
def test_an_input_of_16_bits(mpc, target, rng):
    model = "input r: f16[8, 256, 128]\nh = cast(r, f32) |> a: linear(128)\noutput y = h[:, 1:] - h[:, :-1]"
    usual, faint = ({"r": np.float16(around(rng, *each, "r")["r"])} for each in [(0, 1), (10, 0.05)])
    plan = compile_with(mpc, model, usual, target=target)
    assert_guarded(mpc, model, plan, usual, False)
    assert_guarded(mpc, model, plan, faint, True)


@pytest.mark.slow_on_host
def test_weights_that_came_in_16_bits_are_stored_once(mpc, target, rng):
    model = f"{ROWS}output y = var(r |> {body('linear(128, false)')}, 1)"
    halves = {f"deep{i}.weight": np.float16(rng.standard_normal((128, 128)) / 8) for i in range(6)}
    weights = mpc.weights(halves)
    plan = compile_with(mpc, model, around(rng, 0, 1, "r"), target=target, weights=weights)
    assert_guarded(mpc, model, plan, around(rng, 10, 0.01, "r"), True, weights=weights)
    assert mpc.explain(plan, no_variants=True)["weight_bytes"] < 2 * sum(w.nbytes for w in halves.values())


@pytest.mark.slow_on_host
def test_only_live_entries_give_contrast(mpc, target, rng):
    model = f"param n = 8, t = 256\ninput r: f32[n, t, 128]\noutput y = var(r |> {body('linear(128)')}, 1)"
    usual = around(rng, 0, 1, "r")
    plan = compile_with(mpc, model, usual, target=target, set={"n": "1..8", "t": "2..256"}, buckets=1)
    r, sizes = usual["r"][:3, :50].copy(), {"set": {"n": 3, "t": 50}}
    assert_guarded(mpc, model, plan, {"r": r}, False, **sizes)
    r[1] = r[1, 0] + r[1] / 1000
    assert_guarded(mpc, model, plan, {"r": r}, True, **sizes)


def test_other_inputs_may_have_any_contrast(mpc):
    model = f"""{ROWS}input mask: f32[8, 256, 1]
    input other: f32[8, 256, 128]
    h = r |> {body("linear(128)")}
    output residual = h + 0.1 * (mean(h, 1, true) - h), across_channels = h - mean(h, 2, true)
    masked: {{ output spread = var((other |> {body("linear(128)")}) * mask, 1) }}
    """
    notes = mpc("explain", *mpc.arguments(model, target="host", no_variants=True)).stdout
    assert notes.count(WATCHED) == 1
    assert f"'other' has {WATCHED}" in notes
