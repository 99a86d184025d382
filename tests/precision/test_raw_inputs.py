"""Inputs whose scale or offset 16 bits cannot carry. `auto` must be right on them, sampled or not."""

import numpy as np
import pytest

from guarded import compile_with
from harness import assert_close
from steps import run_training


def f32(values):
    return np.asarray(values, np.float32)


def coordinates(rng, rows, features=2, centre=(40.75, -73.98), spread=0.05):
    return f32(np.resize(centre, features) + spread * rng.standard_normal((rows, features)))


def places(rng, rows, width=64, features=2, **where):
    """A first layer and a batch norm that were fitted to coordinates."""
    x, weight = coordinates(rng, rows, features, **where), f32(rng.uniform(-0.7, 0.7, (width, features)))
    hidden = x.astype(np.float64) @ weight.T
    model = f"""
    input x: f32[{rows}, {features}]
    output y = x |> first: linear({width}, false) |> norm: batch_norm(affine = false) |> relu
                 |> second: linear({width}, false)
    """
    weights = {
        "first.weight": weight,
        "norm.running_mean": f32(hidden.mean(0)),
        "norm.running_var": f32(hidden.var(0)),
        "second.weight": f32(rng.standard_normal((width, width)) / np.sqrt(width)),
    }
    return model, weights, {"x": x}


def many_coordinates(rng, rows):
    return places(rng, rows, width=rows, features=rows // 2)


def small_offsets(rng, rows):
    """These are no larger than seeded values, so no run falls back."""
    return places(rng, rows, width=rows, features=rows // 2, centre=(0.9, -3), spread=0.005)


def steady_signal(rng, rows):
    """No larger than seeded values either, and no bias shows the offset."""
    model = f"""
    input x: f32[2, {rows // 2}, {rows}]
    output y = x |> a: conv1d({rows // 2}, 1, bias = false) |> relu |> instance_norm |> b: conv1d(64, 1)
    """
    return model, None, {"x": f32(10 + 0.01 * rng.standard_normal((2, rows // 2, rows)))}


def steady_columns(rng, rows):
    model = f"""
    input x: f32[2, {rows}, {rows // 2}]
    h = x |> a: linear({rows // 2}, false) |> transpose(1, 2) |> group_norm({rows // 2}, affine = false)
    output y = h |> b: linear({rows})
    """
    return model, None, {"x": coordinates(rng, 2 * rows, rows // 2, (9, -4, 2), 0.01).reshape(2, rows, -1)}


def distances(rng, rows):
    model = f"""
    input p: f32[{rows}, 3]
    n = sum(p * p, 1, true)
    output y = n + transpose(n) - 2 * (p @ transpose(p))
    """
    return model, None, {"p": f32(100 + 3 * rng.standard_normal((rows, 3)))}


def angles(rng, rows):
    model = f"""
    input positions: i64[{rows}, 1]
    a = cast(positions, f32) @ reshape(exp(cast(arange({rows // 2}), f32) * {-18 / rows}), 1, -1)
    output y = concat([sin(a), cos(a)], 1) |> a: linear({rows})
    """
    return model, None, {"positions": rng.integers(0, 3000, (rows, 1))}


def log_spectrum(rng, rows):
    model = f"""
    input audio: f32[1, 1, {32 * rows}]
    real = audio |> cosines: conv1d(32, 64, stride = 32, bias = false)
    imaginary = audio |> sines: conv1d(32, 64, stride = 32, bias = false)
    power = real * real + imaginary * imaginary
    output y = power |> transpose |> bands: linear(8, false) |> clamp(1e-10) |> log
    """
    phases = 2 * np.pi * np.outer(np.arange(32), np.arange(64))[:, None] / 64
    weights = {
        "cosines.weight": f32(np.cos(phases) * np.hanning(64)),
        "sines.weight": f32(np.sin(phases) * np.hanning(64)),
        "bands.weight": f32(np.kron(np.eye(8), np.full(4, 0.25))),
    }
    return model, weights, {"audio": f32(0.7 * np.sin(0.3 * np.arange(32 * rows)))[None, None]}


def local_frame(rng, rows):
    model = f"""
    input points: f32[{rows}, 4]
    input pose: f32[4, 4]
    output local = points @ transpose(pose)
    output y = points @ transpose(pose) |> a: linear(32) |> relu |> b: linear(8)
    """
    origin, pose = np.array([1500.0, -2200, 30]), np.eye(4)
    pose[:3, :3] = np.linalg.qr(rng.standard_normal((3, 3)))[0]
    pose[:3, 3] = -pose[:3, :3] @ origin
    points = np.c_[origin + 5 * rng.standard_normal((rows, 3)), np.ones(rows)]
    return model, None, {"points": f32(points), "pose": f32(pose)}


def sensor_counts(rng, rows):
    model = f"""
    input x: f32[{rows // 64}, 4, 24, 24]
    output y = x |> a: conv2d(16, 3, padding = 1) |> instance_norm |> relu |> b: conv2d(8, 3, padding = 1)
    """
    return model, None, {"x": f32(rng.uniform(0, 65535, (rows // 64, 4, 24, 24)))}


def gated_pixels(rng, rows):
    model = f"""
    input x: u8[{rows // 64}, 3, 24, 24]
    h = 4 * (cast(x, f32) |> a: conv2d(16, 3, padding = 1))
    output y = h[:, :8] * h[:, 8:] |> b: conv2d(8, 3, padding = 1)
    """
    return model, None, {"x": rng.integers(0, 256, (rows // 64, 3, 24, 24), dtype=np.uint8)}


def large_logits(rng, rows):
    model = f"""
    input x: f32[{rows // 64}, 64, 32]
    q = split_heads((x |> a: linear(32)) + weight("q_offset", [32], std = 3), 2)
    k = split_heads((x |> b: linear(32)) + weight("k_offset", [32], std = 300), 2)
    output y = attention(q, k, split_heads(x |> c: linear(32), 2)) |> merge_heads |> d: linear(32)
    """
    return model, None, {"x": f32(rng.standard_normal((rows // 64, 64, 32)))}


def outlying_token(rng, rows):
    model = f"""
    input ids: i64[{rows}]
    h = ids |> table: embedding(4000, 32)
    n = rms_norm(h, elementwise_affine = false)
    h = h + (relu(n |> up: linear(32, false)) * (n |> gate: linear(32, false)) |> down: linear(32, false))
    output y = rms_norm(h, elementwise_affine = false)
    """
    weights = {name + ".weight": f32(rng.standard_normal((32, 32)) / 6) for name in ("up", "gate", "down")}
    weights["table.weight"] = f32(rng.standard_normal((4000, 32)))
    weights["table.weight"][:, 0] = 0
    weights["table.weight"][1, 0] = 50
    weights["up.weight"][:, 0] = weights["gate.weight"][:, 0] = 80
    return model, weights, {"ids": np.r_[rng.integers(2, 4000, rows - 1), 1]}


CASES = [
    places,
    many_coordinates,
    small_offsets,
    steady_signal,
    steady_columns,
    distances,
    angles,
    log_spectrum,
    local_frame,
    sensor_counts,
    gated_pixels,
    large_logits,
    outlying_token,
]


def check_case(mpc, target, case, rows, sampled, rng):
    model, weights, inputs = case(rng, rows)
    model, weights = mpc.write(model), weights and mpc.weights(weights)
    plan = compile_with(mpc, model, inputs if sampled else {}, target=target, weights=weights)
    outputs = mpc.run(plan, inputs)
    for name, expected in mpc.reference(model, inputs, weights=weights).items():
        assert_close(outputs[name], expected, "auto", name)


@pytest.mark.parametrize("sampled", [True, False], ids=["sampled", "seeded"])
@pytest.mark.parametrize("case", CASES)
def test_within_the_bound(mpc, target, case, sampled, rng):
    wide = case in (many_coordinates, small_offsets, steady_signal, steady_columns)
    check_case(mpc, target, case, 256 if wide else 64, sampled, rng)


@pytest.mark.parametrize(
    "target",
    [pytest.param("host", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.parametrize("sampled", [True, False], ids=["sampled", "seeded"])
@pytest.mark.parametrize("case", CASES)
def test_within_the_bound_where_16_bits_pay(mpc, target, case, sampled, rng):
    check_case(mpc, target, case, 1024, sampled, rng)


def test_explain_says_why_a_layer_stays_in_fp32(mpc, rng):
    model, _, _ = places(rng, 1024, width=1024)
    text = mpc("explain", *mpc.arguments(model, target="sm_90", tune="off", no_variants=True)).stdout
    assert "fp32: it reads a raw input, and narrowing it would save little" in text
    assert "fp16: " in text


@pytest.mark.parametrize(("norm", "stays_wide"), [("group_norm(256)", True), ("group_norm(32)", False)])
def test_only_a_norm_of_single_channels_keeps_its_layer_wide(mpc, norm, stays_wide):
    model = f"input x: f32[8, 64, 64, 64]\noutput y = x |> a: conv2d(256, 3) |> n: {norm} |> b: conv2d(64, 1)"
    text = mpc("explain", *mpc.arguments(model, target="sm_90", tune="off", no_variants=True)).stdout
    assert ("offset is cancelled" in text) == stays_wide


CLASSIFIER = """
input x: f32[256, {features}]
output y = x |> a: linear({width}) |> b: batch_norm |> relu |> c: linear({width}) |> relu |> d: linear(2)
train {{ loss = cross_entropy(y); optimizer = adam(lr = 3e-3) }}
"""


@pytest.mark.parametrize(
    ("features", "compiled_ahead"),
    [(2, True), pytest.param(2, False, marks=pytest.mark.slow_on_host), (256, False)],
)
def test_learning_from_coordinates(mpc, target, features, compiled_ahead, rng):
    """With many features the first layer pays to narrow, so the check of the first step must find it."""
    x = coordinates(rng, 256, features)
    z = x - x.mean(0)
    inputs = {"x": x, "target": (z[:, 0] > z[:, 1]).astype(np.int64)}
    model = CLASSIFIER.format(features=features, width=512)
    if compiled_ahead:
        run = run_training(mpc, mpc.compile(model, train=True, target=target), inputs, steps=40)
    else:
        run = run_training(mpc, model, inputs, steps=40, target=target)
    assert run.losses[-1] < 0.05


def test_training_on_positions(mpc, target, rng):
    model, _, inputs = angles(rng, 256)
    model += "train { loss = mse(y); optimizer = sgd(lr = 0.1) }"
    inputs["target"] = mpc.reference(model, inputs)["y"].astype(np.float32)
    plan = mpc.compile(model, train=True, target=target)
    loss = run_training(mpc, plan, inputs, steps=1).losses[0]
    assert np.sqrt(loss / np.mean(inputs["target"] ** 2)) < 5e-2
