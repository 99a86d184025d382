"""The unpad pass: kernels skip the rows that are not live, and nothing reads what those hold.

On the host they hold NaN. Each model is compared with the reference at fixed sizes.
"""

import numpy as np
import pytest

import harness
from guarded import compile_with, run_plan
from harness import assert_close
from ranges import compare_sizes

UNPADDED = "unpadded: mpc's own kernels stop"
HEADER = "param b = 2, s = 3\ninput x: f32[b, s, 16]\nh = x |> fc: linear(16)\n"
# With this, `auto` narrows every layer, and a large input overflows FP16.
NARROW_HEADER = HEADER.replace("x |> fc: linear(16)", "(layer_norm(x) |> fc: linear(16)) + x")
RANGES = {"b": "1..4", "s": "1..24"}
HEADS = 'q, k, v = [h |> {name}: linear(16) |> split_heads(2) for name in ["q", "k", "v"]]\n'
ENCODER = f"""{HEADS}a = attention(q, k, v) |> merge_heads |> out: linear(16)
output y = a + h |> norm: layer_norm
"""
# What follows `h`, and how many contractions are then unpadded.
MODELS = {
    "encoder": (ENCODER, 4),
    "mean over tokens": ("output y = mean(relu(h), 1) |> head: linear(8)\noutput z = h", 2),
    "first token": ("output y = tanh(h)[:, 0]\noutput z = amax(h, 0)", 1),
    "softmax over tokens": (
        "p = softmax(h, 1)\noutput y = transpose(p * 1) @ h\noutput z = p |> g: linear(8)", None),
    "positions": ("output y = (h * cos(arange(s))[:, none] + mean(x, 1, true)) |> g: linear(8)", 2),
    "flattened": ("output y = reshape(flatten(h, 0, 1) |> g: linear(8), b, s, 8) |> flip(1)", 2),
    "tokens first": ("output y = transpose(h, 0, 1) |> g: linear(8)", 2),
    "convolution": ("output y = transpose(h) |> c: conv1d(8, 3, 1, 1) |> transpose |> g: linear(8)", 2),
    "rotated causal heads": (
        HEADS + "c = cos(arange(s))[:, none]\noutput y = attention(q * c, k * c, v, is_causal = true)", 3),
    "cross attention": (HEADS + "output y = attention(q, k[:, :, ::2], v[:, :, ::2])", None),
}  # fmt: skip
CHEAP = ("encoder", "mean over tokens")


def count_unpadded(mpc, model, ranges, **options):
    options = {"set": ranges, "buckets": 1, "target": "host", "precision": "fp16"} | options
    steps = mpc.explain(model, no_variants=True, **options)["steps"]
    return sum(UNPADDED in "".join(step["notes"]) for step in steps)


def tokens(rng):
    return lambda b, s: {"x": rng.standard_normal((b, s, 16), np.float32)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in CHEAP else pytest.mark.slow) for name in MODELS]
)
def test_readers_of_unpadded_tokens(mpc, target, rng, name):
    text, count = MODELS[name]
    found = count_unpadded(mpc, HEADER + text, RANGES)
    assert found == count if count else found > 0
    compare_sizes(mpc, HEADER + text, RANGES, [(1, 1), (3, 10)], tokens(rng), target=target, precision="fp16")


@pytest.mark.parametrize("options", [{"precision": "fp32"}, {"disable": "unpad"}])
def test_plans_that_stay_padded(mpc, options):
    assert count_unpadded(mpc, HEADER + ENCODER, RANGES, **options) == 0


@pytest.mark.slow_on_host
def test_images_of_a_batch(mpc, target, rng):
    model = """param b = 2
    input x: f32[b, 8, 12, 12]
    h = x |> c1: conv2d(16, 3, 1, 1) |> relu |> max_pool2d(2)
    h = h + (h |> dw: conv2d(16, 3, 1, 1, groups = 16) |> c2: conv2d(16, 1) |> silu)
    output y = mean(h, [2, 3]) |> fc: linear(8)
    output z = h - mean(h, 0, true)
    """
    assert count_unpadded(mpc, model, {"b": "1..24"}) == 3

    def images(b):
        return {"x": rng.standard_normal((b, 8, 12, 12), np.float32)}

    compare_sizes(mpc, model, {"b": "1..24"}, [(1,), (13,)], images, target=target, precision="fp16")


@pytest.mark.slow_on_host
def test_an_entry_does_not_see_the_next_ones_nan(mpc, target, rng):
    def poisoned(b, s):
        inputs = tokens(rng)(b, s)
        inputs["x"][1, 0, 0] = np.nan
        return inputs

    compare_sizes(mpc, HEADER + ENCODER, RANGES, [(3, 5)], poisoned, target=target, precision="fp16")


@pytest.mark.slow_on_host
def test_the_guard_watches_just_the_live_rows(mpc, target, rng):
    model, ranged = NARROW_HEADER + ENCODER, {"set": RANGES, "buckets": 1, "target": target}
    plan = compile_with(mpc, model, tokens(rng)(4, 24), **ranged)
    assert str(mpc.explain(plan, no_variants=True)).count(UNPADDED) == 4
    for scale in (1, 1e6):
        inputs = tokens(rng)(3, 7)
        inputs["x"][-1, -1] *= scale
        outputs, fell_back = run_plan(mpc, plan, inputs)
        assert fell_back == (scale > 1)
        assert_close(outputs["y"], mpc.reference(model, inputs, set={"b": 3, "s": 7})["y"], "auto")


@pytest.mark.slow_on_host
@pytest.mark.usefixtures("package")
def test_only_live_indices_are_checked(mpc, target):
    from mpc import Error, load

    model = (
        "param b = 2, s = 3\ninput ids: i64[b, s]\noutput y = ids |> e: embedding(9, 16) |> fc: linear(16)"
    )
    plan = load(mpc.compile(model, set=RANGES, buckets=1, target=target, precision="fp16"))
    ids = np.ones((3, 5), np.int64)
    expected = plan(ids)[:2, :4]
    ids[-1, -1] = 9
    with pytest.raises(Error, match="ids"):
        plan(ids)
    assert_close(plan(ids[:2, :4].copy()), expected, "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["wgmma", "mma"])
def test_a_generated_epilogue_stops_with_its_kernel(mpc, rng, monkeypatch, family):
    monkeypatch.setattr(harness, "BINARY", harness.BINARY.parent / "tests/mpc_emulating")
    mpc.environment |= {"MPC_ALWAYS_FUSE": "1", "MPC_FAMILIES": family}
    model = (
        NARROW_HEADER + "output y = (x |> n: layer_norm |> up: linear(64) |> silu) * 3 |> down: linear(16)"
    )
    ranged = {"set": {"b": "1..8", "s": "1..64"}, "buckets": 1, "target": "host"}
    plan = compile_with(mpc, model, tokens(rng)(8, 64), **ranged)
    assert "the epilogue is generated" in str(mpc.explain(plan, no_variants=True))
    inputs = tokens(rng)(3, 47)
    outputs, fell_back = run_plan(mpc, plan, inputs)
    assert not fell_back
    assert_close(outputs["y"], mpc.reference(model, inputs, set={"b": 3, "s": 47})["y"], "auto")
