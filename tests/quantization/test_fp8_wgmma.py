"""What the wgmma kernels do for FP8 alone: they write E4M3 themselves, and add long sums in FP32."""

import re

import numpy as np
import pytest

import harness
from guarded import compile_with, run_plan
from quantized import normal
from random_checks import seeds

C = 144
# `h` is narrowed for the last layer, whose weights are the identity. So the output shows its codes.
SHOWN = {"conv": f"conv2d({C}, 1)", "linear": f"linear({C}, bias = false)"}
CASES = {
    "narrow residual, patches": (
        (2, C, 7, 11),
        f"r = x |> a: conv2d({C}, 1) |> relu\nh = relu(r + (r |> b: conv2d({C}, 3, padding = 1)))",
    ),
    "narrow residual, 16-bit factors": (
        (3, C, 5, 7),
        f"r = x |> a: conv2d({C}, 1)\nh = relu(r + (r |> b: conv2d(32, 1) |> relu |> c: conv2d({C}, 1)))",
    ),
    "wide residual, strides": (
        (2, C, 9, 13),
        f"h = relu((x |> a: conv2d({C}, 1, stride = 2)) + (x |> b: conv2d({C}, 3, stride = 2, padding = 1)))",
    ),
    "gelu": ((3, 67, 80), f"h = x |> a: linear({C}) |> gelu"),
}


@pytest.fixture
def options(mpc, target, monkeypatch):
    if target == "host":
        monkeypatch.setattr(harness, "BINARY", harness.BINARY.parent / "tests/mpc_emulating")
    elif target != "sm_90":
        pytest.skip("only sm_90 has wgmma")
    mpc.environment |= {"MPC_ALWAYS_FUSE": "1", "MPC_FAMILIES": "wgmma"}
    return {"target": target, "precision": "fp8", "tune": "off"}


def shown(shape, body):
    is_conv = len(shape) == 4
    model = (
        f"input x: f32{list(shape)}\n{body}\noutput y = h |> last: {SHOWN['conv' if is_conv else 'linear']}"
    )
    return model, {"last.weight": np.eye(C, dtype=np.float32).reshape((C, C, 1, 1)[: 2 + 2 * is_conv])}


def layers(body, rng, shape):
    """Weights for the body's layers, which keep its values near 1."""
    weights, channels = {}, shape[1] if len(shape) == 4 else shape[-1]
    for name, kind, outputs, size in re.findall(r"(\w): (conv2d|linear)\((\d+)(?:, (\d))?", body):
        inputs = 32 if name == "c" else channels
        window = (int(size),) * 2 if kind == "conv2d" else ()
        weight = rng.standard_normal((int(outputs), inputs, *window), np.float32)
        weights[f"{name}.weight"] = weight / np.float32(np.sqrt(weight[0].size))
        weights[f"{name}.bias"] = rng.standard_normal(int(outputs), np.float32)
    return weights | ({"last.bias": rng.standard_normal(C, np.float32)} if len(shape) == 4 else {})


@pytest.mark.slow_on_host
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("variant", seeds(3, quick=1))
def test_codes_are_those_of_two_launches(mpc, options, case, variant):
    if variant and options["target"] != "host":
        pytest.skip("a GPU takes the best estimate")
    shape, body = CASES[case]
    (model, weights), sample = shown(shape, body), {"x": normal(*shape)}
    options["weights"] = weights | layers(body, np.random.default_rng(0), shape)
    mpc.environment["MPC_VARIANT"] = str(variant)
    plan = compile_with(mpc, model, sample, **options)
    assert b"#define NARROWS 1" in plan.read_bytes()
    assert (b"#define HAS_NARROW_RESIDUAL 1" in plan.read_bytes()) == case.startswith("narrow")
    assert (b"#define HAS_NARROW_CENTRES 1" in plan.read_bytes()) == (len(shape) == 4)
    found, fell_back = run_plan(mpc, plan, sample)
    apart = mpc.run(model, sample, disable="fuse-epilogue", **options)["y"]
    assert not fell_back
    np.testing.assert_allclose(found["y"], apart, rtol=0.13, atol=0.26)  # a neighbouring code, of h or of r
    assert harness.relative_error(found["y"], apart) < 0.02


@pytest.mark.slow_on_host
def test_the_guard_sees_each_stored_code_and_no_other(mpc, options):
    """The bias cancels the inputs' mean. So it is far out of range alone, as in the rows past the last."""
    shape = (37, 64)
    model, weights = shown(shape, f"h = x |> a: linear({C})")
    weights |= {"a.weight": np.full((C, 64), 0.875 / 16, np.float32), "a.bias": np.full(C, -3.5, np.float32)}
    x = np.ones(shape, np.float32)
    x[::2, 0] = 1.5
    plan = compile_with(mpc, model, {"x": x}, weights=weights, **options)
    assert b"#define NARROWS 1" in plan.read_bytes()
    for row, value in (None, 0), (0, 1.5), (36, 0.5):
        changed = x.copy()
        if row is not None:
            changed[row] = value
        found, fell_back = run_plan(mpc, plan, {"x": changed})
        assert fell_back == (row is not None)
        np.testing.assert_allclose(found["y"][:, 5], 0.875 / 16 * changed.sum(1) - 3.5, rtol=1e-3)


@pytest.mark.slow_on_host
def test_a_long_sum_of_one_sign_keeps_its_small_terms(mpc, options):
    """Left to wgmma's accumulators alone, it would come out a tenth too small."""
    rng = np.random.default_rng(0)
    x, w = (np.float32(rng.integers(8, 15, (rows, 8192)) / 16) for rows in (16, 64))
    model = "input x: f32[16, 8192]\noutput y = x |> fc: linear(64, bias = false) |> abs"
    assert (
        harness.relative_error(mpc.run(model, {"x": x}, weights={"fc.weight": w}, **options)["y"], x @ w.T)
        < 4e-3
    )
