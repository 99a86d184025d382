"""--precision fp8: its roundings, its tolerance and its guard."""

import json

import numpy as np
import pytest

import harness
from guarded import compile_with, run_plan
from harness import relative_error
from quantized import ml_dtypes, normal

MLP = """input x: f32[48, 72]
h = x |> a: linear(256) |> gelu |> b: linear(256) |> relu
output y = h |> c: linear(40)"""
CONVOLUTIONS = """input x: f32[2, 136, 5, 5]
h = x |> a: conv2d(128, 3, padding = 1) |> relu
h = relu(h + (h |> b: conv2d(128, 3, padding = 1) |> n: batch_norm))
output y = h |> c: conv2d(128, 3, groups = 2) |> d: conv2d(112, 2) |> e: conv2d(256, 2)"""
SAMPLES = {MLP: {"x": normal(48, 72)}, CONVOLUTIONS: {"x": normal(2, 136, 5, 5)}}


@pytest.fixture
def fp8(target):
    if target != "host" and int(target[3:]) < 89:
        pytest.skip("the GPU has no FP8")
    return {"target": target, "precision": "fp8"}


def steps(mpc, plan):
    return mpc.explain(plan, no_variants=True, seconds=0.001)["steps"]


def maths(mpc, plan):
    return [step["math"] for step in steps(mpc, plan) if step["kind"] != "kernel"]


def e4m3(values, scale):
    return np.float64(np.float32(values / np.float32(scale)).astype(ml_dtypes.float8_e4m3fn)) * scale


def test_a_layer_rounds_as_documented(mpc, fp8):
    x, w, bias = normal(33, 40), normal(24, 40) / 6, normal(24)
    model = "input x: f32[33, 40]\noutput y = x |> fc: linear(24)"
    y = mpc.run(model, {"x": x}, weights={"fc.weight": w, "fc.bias": bias}, **fp8)["y"]
    scale = 2.0 ** np.ceil(np.log2(4 * np.abs(x).max() / 448))
    rounded = e4m3(w, np.abs(w).max() / 448)
    expected = e4m3(np.float16(x), scale) @ rounded.T + bias + (w - rounded) @ x.mean(0)
    assert relative_error(y, expected) < 5e-3 < 0.02 < relative_error(y, x @ w.T + bias)


@pytest.mark.parametrize(
    ("layer", "shape", "filters"),
    [("linear(24)", (64, 40), (24, 40)), ("conv2d(24, 2)", (2, 136, 9, 9), (24, 136, 2, 2))],
    ids=["linear", "conv"],
)
def test_the_bias_takes_back_the_mean_error_of_the_weights(mpc, fp8, layer, shape, filters):
    """The inputs are exact in E4M3, and each channel has its own mean."""
    means = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2)) % 13
    sample = {"x": np.float32(means + (normal(*shape) > 0))}
    model = f"input x: f32{list(shape)}\noutput y = x |> fc: {layer}"
    weights = {"fc.weight": normal(*filters) / 20, "fc.bias": normal(24)}
    exact = mpc.reference(model, sample, weights=weights)["y"]
    assert 1e-3 < relative_error(mpc.run(model, sample, weights=weights, **fp8)["y"], exact) < 4e-3


@pytest.mark.parametrize(
    ("layer", "shape", "filters", "level"),
    [("linear(24)", (64, 40), (24, 40), 1e-3), ("conv2d(24, 1)", (2, 136, 5, 5), (24, 136, 1, 1), 0)],
    ids=["linear", "conv"],
)
def test_the_sample_leaves_no_offset_that_drowns_faint_inputs(mpc, fp8, layer, shape, filters, level):
    model, x = f"input x: f32{list(shape)}\noutput y = x |> fc: {layer}", 2 + normal(*shape)
    weights = {"fc.weight": normal(*filters) / 20, "fc.bias": level * normal(24)}
    plan, faint = compile_with(mpc, model, {"x": x}, weights=weights, **fp8), {"x": x / 10000}
    assert relative_error(mpc.run(plan, faint)["y"], mpc.reference(model, faint, weights=weights)["y"]) < 0.04


@pytest.mark.parametrize("padding", [0, 1])
def test_a_convolution_without_padding_rounds_the_distance_from_the_mean(mpc, fp8, padding):
    model = f"input x: f32[2, 136, 6, 6]\noutput y = x |> fc: conv2d(136, 1, padding = {padding})"
    weights = {"fc.weight": np.eye(136, dtype=np.float32)[..., None, None], "fc.bias": normal(136) / 10}
    sample = {"x": normal(2, 136, 6, 6) + np.float32(np.arange(136) % 9)[:, None, None]}
    found, exact = (
        run(model, sample, weights=weights, **options)["y"]
        for run, options in ((mpc.run, fp8), (mpc.reference, {}))
    )
    assert relative_error(found, exact) < (0.03 if padding else 0.008)


@pytest.mark.slow_on_host
def test_a_residual_is_read_from_its_copy_and_is_wide_in_the_fallback(mpc, fp8):
    model = """input x: f32[2, 128, 5, 5]
        h = x |> a: conv2d(128, 1)
        output y = relu(h + (h |> b: conv2d(128, 1)))"""
    identity = np.eye(128, dtype=np.float32)[..., None, None]
    weights = {"a.weight": identity, "b.weight": identity / 2}
    weights |= {"a.bias": np.full(128, 0.3, np.float32), "b.bias": np.full(128, 0.1, np.float32)}
    x = np.float32(e4m3(normal(1, 128, 5, 5), 1 / 16) * np.reshape([1, -1], (2, 1, 1, 1)))  # with means of 0
    h = np.float16(x + np.float16(0.3))
    scale = 2.0 ** np.ceil(np.log2(4 * np.abs(h).max() / 448))
    centres = e4m3((x + 0.3).mean((0, 2, 3), keepdims=True), scale)
    copy = e4m3(h - centres, scale) + centres
    for options, residual in ({"disable": "fp8-residuals"}, h), ({}, copy):
        plan = compile_with(mpc, model, {"x": x}, weights=weights, **fp8, **options)
        assert relative_error(mpc.run(plan, {"x": x})["y"], np.maximum(residual + copy / 2 + 0.1, 0)) < 6e-3
    outputs, fell_back = run_plan(mpc, plan, {"x": 100 * x})
    assert fell_back
    assert relative_error(outputs["y"], np.maximum(1.5 * (100 * x + 0.3) + 0.1, 0)) < 1e-4


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (MLP, ["fp8"] * 3),
        pytest.param(CONVOLUTIONS, ["fp8", "fp8", "fp16", "fp8", "fp16"], marks=pytest.mark.slow_on_host),
    ],
    ids=["mlp", "conv"],
)
def test_the_summary_gives_the_measured_error(mpc, fp8, model, expected):
    sample, plan = SAMPLES[model], mpc.path(".plan")
    result = mpc(*mpc.arguments(model, **fp8), *mpc.inputs(sample), "-o", plan)
    said = float((result.stdout + result.stderr).split("checked    error ")[1].split()[0])
    outputs, fell_back = run_plan(mpc, plan, sample)
    error = relative_error(outputs["y"], mpc.reference(model, sample)["y"])
    assert maths(mpc, plan) == expected
    assert not fell_back
    assert 0.01 < error < 0.1
    assert said == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize("family", ["mma", pytest.param("wgmma", marks=pytest.mark.slow_on_host)])
def test_quantising_joins_the_producer(mpc, fp8, monkeypatch, family):
    if family == "wgmma" and fp8["target"] not in ("host", "sm_90"):
        pytest.skip("only sm_90 has wgmma")
    apart = mpc.run(MLP, SAMPLES[MLP], disable="fuse-epilogue", **fp8)["y"]
    if fp8["target"] == "host":
        monkeypatch.setattr(harness, "BINARY", harness.BINARY.parent / "tests/mpc_emulating")
    mpc.environment |= {"MPC_ALWAYS_FUSE": "1", "MPC_FAMILIES": family}
    plan = compile_with(mpc, MLP, SAMPLES[MLP], tune="off", **fp8)
    assert [step["kind"] for step in steps(mpc, plan)][:4] == ["kernel", "matmul", "matmul", "matmul"]
    assert relative_error(mpc.run(plan, SAMPLES[MLP])["y"], apart) < 0.02


def test_a_tolerance_widens_the_layers_that_gain_least(mpc, fp8):
    sample, exact = SAMPLES[MLP], mpc.reference(MLP, SAMPLES[MLP])["y"]
    for tolerance, expected in (0.04, ["fp16", "fp8", "fp16"]), (5e-3, ["fp16"] * 3):
        plan = compile_with(mpc, MLP, sample, tolerance=tolerance, **fp8)
        assert relative_error(mpc.run(plan, sample)["y"], exact) < 1.1 * tolerance
        assert (
            maths(mpc, plan) == expected or fp8["target"] != "host"
        )  # a GPU keeps the mix only if it is faster
    notes = [note for step in steps(mpc, plan) for note in step["notes"]]
    assert any(note.startswith("fp16: widened by calibration") and "over 0.005" in note for note in notes)


def test_values_beyond_the_calibrated_range_go_to_the_guard(mpc, fp8):
    """The input stays as large as the sample's, but lines up with the first weights."""
    model = (
        "input x: f32[16, 1024]\noutput y = x |> a: linear(32, bias = false) |> b: linear(1024, bias = false)"
    )
    weights = {"a.weight": np.ones((32, 1024), np.float32) / 32, "b.weight": normal(1024, 32)}
    plan = compile_with(mpc, model, {"x": normal(16, 1024)}, weights=weights, **fp8)
    for x, falls_back in (
        (-normal(16, 1024), False),
        (np.full((16, 1024), 3, np.float32), True),
        (normal(16, 1024) / 50, True),
    ):
        outputs, fell_back = run_plan(mpc, plan, {"x": x})
        assert fell_back == falls_back
        assert relative_error(outputs["y"], x @ weights["a.weight"].T @ weights["b.weight"].T) < 0.07


@pytest.mark.slow
def test_a_stored_outcome_gives_the_same_plan(mpc):
    model = mpc.write(MLP)
    first, second = (
        compile_with(mpc, model, SAMPLES[MLP], target="host", precision="fp8", tolerance=0.04)
        for _ in range(2)
    )
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm_80"}, "needs sm_89 or later, and sm_80 has no FP8 tensor cores"),
        ({"target": "host", "loss": "mse", "optimizer": "sgd"}, "is for inference"),
        ({"target": "host", "refit": True}, "weights can be replaced"),
    ],
)
def test_refusals(mpc, options, message):
    assert message in mpc.error(*mpc.arguments(MLP, precision="fp8", **options), "-o", "m.plan")


@pytest.mark.slow_on_host
def test_a_sweep_sets_error_against_speed(mpc, fp8):
    arguments = mpc.arguments(
        MLP, target=fp8["target"], sweep="precision=fp32,fp16,fp8", seconds=0.01, no_eager=True
    )
    result = json.loads(mpc("bench", *arguments, "--json", "--report", "r.html").stdout)
    strict, half, narrow = (variant["output_error"] for variant in result["variants"])
    assert strict < 1e-5 < half < 1e-2 < narrow < 0.1
    assert "fp8: error 0.0" in (mpc.folder / "r.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "sm_120"])
def test_kernels_compile(mpc, architecture):
    for model, sample in SAMPLES.items():
        for libraries in True, False:
            plan = compile_with(
                mpc, model, sample, target=architecture, precision="fp8", no_libraries=not libraries
            )
            assert "fp8" in maths(mpc, plan)


@pytest.mark.slow
def test_a_model_too_large_for_the_check_of_auto_still_gets_its_scales(mpc):
    """Its one row takes over 400 GFLOP, and no part of it gives a part of the output."""
    model = "input x: f32[1, 16384, 2048]\noutput y = x |> linear(6144) |> amax([1, 2])"
    assert maths(mpc, mpc.compile(model, target="sm_90", tune="off", precision="fp8")) == ["fp8"]


def test_a_samples_padding_tokens_do_not_shift_the_others(mpc, fp8):
    """The padding's row is far from the others, so a bias that it corrected would be wrong for them."""
    model = "input ids: i64[48]\noutput y = ids |> table: embedding(2, 64) |> fc: linear(64)"
    table = np.float32(np.stack([np.full(64, 4), np.full(64, 1 / 16)]))
    weights = {"table.weight": table, "fc.weight": normal(64, 64), "fc.bias": normal(64) / 10}
    sample = {"ids": np.int64(np.arange(48) < 8)}
    found = mpc.run(model, sample, weights=weights, **fp8)["y"]
    assert relative_error(found[:8], mpc.reference(model, sample, weights=weights)["y"][:8]) < 0.05
