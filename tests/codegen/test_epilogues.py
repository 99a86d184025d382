"""Generated epilogues: which loop kernels join a tensor-core kernel, and what the two then compute."""

import random
import re

import numpy as np
import pytest

import harness
from guarded import compile_with, run_plan
from harness import assert_close
from random_checks import seeds
from steps import KEEP_GRADIENTS, run_training

FUSED = "the epilogue is generated"


@pytest.fixture
def fusing(mpc, target, monkeypatch):
    """Options for `run`. The host emulates a variant of each fused kernel. A GPU takes the best estimate."""
    if target == "host":
        monkeypatch.setattr(harness, "BINARY", harness.BINARY.parent / "tests/mpc_emulating")

    def options(family, variant=0, precision="fp16"):
        if family == "wgmma" and target not in ("host", "sm_90"):
            pytest.skip("only sm_90 has wgmma")
        mpc.environment |= {"MPC_ALWAYS_FUSE": "1", "MPC_FAMILIES": family, "MPC_VARIANT": str(variant)}
        alone = {"no_libraries": True} if family == "multistage" else {}  # or sm_90 is not offered it
        return {"target": target, "precision": precision, "tune": "off", **alone}

    return options


def notes_of(mpc, model, **options):
    report = mpc.explain(model, no_variants=True, seconds=0.001, **options)
    return ["\n".join(step["notes"]) for step in report["steps"]]


def count_fused(mpc, model, **options):
    return sum(FUSED in notes for notes in notes_of(mpc, model, **options))


def assert_right(mpc, model, inputs, n_fused, options):
    __tracebackhide__ = True
    plan = mpc.compile(model, **options)
    assert count_fused(mpc, plan) == n_fused, "\n\n".join(notes_of(mpc, plan))
    found = mpc.run(plan, inputs)
    for name, expected in mpc.reference(model, inputs).items():
        assert_close(found[name], expected, options["precision"], name)


def declare(inputs):
    types = {"float32": "f32", "float16": "f16", "bool": "bool", "int32": "i32"}
    return "".join(f"input {name}: {types[x.dtype.name]}{list(x.shape)}\n" for name, x in inputs.items())


UNARY = [
    "silu({})",
    "hardswish({})",
    "gelu({})",
    "tanh({})",
    "sigmoid({})",
    "leaky_relu({})",
    "({} * 0.5 + 1)",
]
BINARY = ["({} + {})", "({} * {})", "({} - {})", "maximum({}, {})", "where(mask, {}, {})"]
OPERANDS = ["tile", "half_tile", "columns", "rows", "scalar", "h"]


def random_expression(choose, depth):
    """It reads `h`, the contraction's result."""
    if depth == 0:
        return "h"
    inner = random_expression(choose, depth - 1)
    if choose.random() < 0.4:
        return choose.choice(UNARY).format(inner)
    return choose.choice(BINARY).format(*choose.sample([inner, choose.choice(OPERANDS)], 2))


RESIDUAL = "relu((half |> a: linear({})) + half)"


def random_contraction(choose):
    """The input's shape, the result's with its channels last, and the text that computes `h` from `x`."""
    inputs, outputs = 8 * choose.randint(1, 10), 8 * choose.randint(1, 20)
    bias = choose.choice(["true", "false"])
    if choose.random() < 0.2:
        return [*(rows := [choose.randint(2, 150)]), outputs], [*rows, outputs], RESIDUAL.format(outputs)
    if choose.random() < 0.4:
        rows = [choose.randint(1, 3), choose.randint(2, 110)]
        return [*rows, inputs], [*rows, outputs], f"x |> a: linear({outputs}, bias = {bias})"
    images, height, width = choose.randint(1, 2), choose.randint(3, 17), choose.randint(3, 19)
    size, stride = choose.choice([(1, 1), (3, 1), (3, 1), (3, 2)])
    layer = f"conv2d({outputs}, {size}, stride = {stride}, padding = {size // 2}, bias = {bias})"
    result = [images, (height - 1) // stride + 1, (width - 1) // stride + 1, outputs]
    return [images, inputs, height, width], result, f"x |> a: {layer} |> permute(0, 2, 3, 1)"


@pytest.mark.parametrize("family", ["wgmma", "mma", "multistage"])
@pytest.mark.parametrize("seed", seeds(3, quick=2))
def test_random_epilogues(mpc, fusing, family, seed):
    choose, rng = random.Random(f"{family} {seed}"), np.random.default_rng(seed)
    shape, result, contraction = random_contraction(choose)
    inputs = {
        "x": rng.standard_normal(shape, np.float32),
        "tile": rng.standard_normal(result, np.float32),
        "half_tile": rng.standard_normal(result).astype(np.float16),
        "mask": rng.random(result) < 0.5,
        "columns": rng.standard_normal(result[-1:], np.float32),
        "rows": rng.standard_normal([*result[:-1], 1], np.float32),
        "scalar": rng.standard_normal([1], np.float32),
    }
    model = (
        f"{declare(inputs)}half = x * 0.5\nh = {contraction}\nfirst = silu({random_expression(choose, 3)})\n"
    )
    model += f"output y = first\noutput z = first * {random_expression(choose, 2)}\n"
    if choose.random() < 0.4:
        model += "output peaks = amax(h[..., :4], -1)\n"
    options = fusing(
        family, choose.randrange(48), choose.choice(["fp16", "bf16", "fp16" if family == "wgmma" else "tf32"])
    )
    assert_right(mpc, model, inputs, 1, options)


@pytest.mark.parametrize(("family", "gpu"), [("wgmma", "sm_90"), ("mma", "sm_80"), ("multistage", "sm_89")])
def test_nvrtc_takes_an_epilogue_that_reads_a_tile(mpc, family, gpu):
    """Emulation defines every primitive, so it misses one that a kernel does not include."""
    mpc.environment |= {"MPC_ALWAYS_FUSE": "1", "MPC_FAMILIES": family}
    model = "input x: f32[200, 64]\ninput tile: f32[200, 64]\noutput y = silu(linear(x, 64) * tile)"
    plan = mpc.compile(model, target=gpu, precision="fp16", no_libraries=True)
    assert count_fused(mpc, plan) == 1


OPERAND_FORMS = [
    "pad(tile[:, :16], [8, 8], value = 2) + pad(tile[1:], [0, 0, 1, 0])",
    "concat([tile[:, 16:], -tile[:, :16]], 1) + wide[:, 2:34] + wide[0, 0:64:2]",
    "cast(whole, f32) + cast(arange(75)[:, none] > arange(32), f32)",
]


@pytest.mark.parametrize("family", ["wgmma", pytest.param("mma", marks=pytest.mark.slow_on_host)])
def test_operands_behind_views_and_of_other_types(mpc, fusing, rng, family):
    inputs = {name: rng.standard_normal([75, n], np.float32) for name, n in [("tile", 32), ("wide", 72)]}
    inputs["whole"] = rng.integers(-3, 4, [75, 32], np.int32)
    model = declare(inputs)
    for i, operand in enumerate(OPERAND_FORMS):
        model += f"output y{i} = silu(wide[:, : 8 * {i + 4}] |> a{i}: linear(32)) * ({operand})\n"
    assert_right(mpc, model, inputs, len(OPERAND_FORMS), fusing(family, 3))


@pytest.mark.parametrize(
    ("gated", "variant"),
    [
        ("silu(x |> gate: linear(104, bias = false)) * (x |> up: linear(104, bias = false))", 0),
        ("x |> both: linear(48) |> glu", 1),
    ],
    ids=["swiglu", "glu"],
)
def test_a_gated_mlp_stores_only_its_product(mpc, fusing, rng, gated, variant):
    inputs = {"x": rng.standard_normal([3, 67, 40], np.float32)}
    model, options = f"{declare(inputs)}output y = {gated}", fusing("wgmma", variant)
    assert notes_of(mpc, model, **options)[-1].count("writes") == 1
    assert_right(mpc, model, inputs, 1, options)


@pytest.mark.parametrize(
    ("pool", "shape", "variant"),
    [
        ("relu |> max_pool2d(2)", [2, 8, 12, 44], 0),
        ("silu |> avg_pool2d([1, 2])", [1, 16, 7, 31], 1),
        pytest.param("max_pool2d(2) |> silu", [3, 8, 11, 171], 2, marks=pytest.mark.slow_on_host),
    ],
    ids=["max", "average", "odd"],
)
def test_a_pool_stores_only_its_windows(mpc, fusing, rng, pool, shape, variant):
    inputs = {"x": rng.standard_normal(shape, np.float32)}
    model = f"{declare(inputs)}output y = x |> a: conv2d(72, 3, padding = 1) |> {pool} |> permute(0, 2, 3, 1)"
    assert_right(mpc, model, inputs, 1, fusing("wgmma", variant))


def test_a_gate_for_each_image_moves_into_the_weights(mpc, target, rng):
    inputs = {"x": rng.standard_normal([3, 16, 47, 53], np.float32)}
    model = f"""{declare(inputs)}
    skip = x |> a: conv2d(24, 1)
    h = skip |> b: conv2d(88, 1) |> silu
    gated = h * sigmoid(h |> mean([2, 3], keepdim = true) |> c: conv2d(88, 1))
    output y = relu((gated |> d: conv2d(24, 1)) + skip)
    """
    plan = mpc.compile(model, target=target, precision="fp16")
    assert "each image has its own weights" in "".join(notes_of(mpc, plan))
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs)["y"], "fp16")


POOLED = """
h = x |> a: conv2d({channels}, {size}, padding = {size} // 2) |> silu
gate = h |> mean([2, 3], keepdim = true) |> sigmoid
output y = h * gate |> b: conv2d(8, 1)
"""
NORMED = """
h = x |> a: conv2d({channels}, {size}, padding = {size} // 2)
output y = h |> n: group_norm(4) |> silu |> b: conv2d(8, 1)
"""
VOLUME = """
h = x |> a: conv3d({channels}, {size}, padding = {size} // 2)
output y = h |> instance_norm |> relu |> b: conv3d(8, 1)
"""


@pytest.mark.parametrize(
    ("model", "shape", "channels", "size", "variant"),
    [
        (POOLED, [2, 16, 72, 64], 24, 1, 0),
        (NORMED, [2, 8, 67, 69], 24, 3, 1),
        pytest.param(POOLED, [2, 8, 63, 131], 16, 3, 2, marks=pytest.mark.slow_on_host),
        pytest.param(NORMED, [1, 24, 69, 67], 32, 1, 3, marks=pytest.mark.slow_on_host),
        pytest.param(VOLUME, [2, 8, 5, 32, 32], 16, 3, 0, marks=pytest.mark.slow_on_host),
    ],
    ids=["pool", "group-norm", "pool-of-patches", "group-norm-of-runs", "instance-norm-of-volumes"],
)
def test_sums_for_each_image(mpc, fusing, rng, model, shape, channels, size, variant):
    inputs = {"x": rng.standard_normal(shape, np.float32)}
    model = declare(inputs) + model.format(channels=channels, size=size)
    options = fusing("wgmma", variant)
    assert any("ends its sums" in notes for notes in notes_of(mpc, model, **options))
    assert_right(mpc, model, inputs, count_fused(mpc, model, **options), options)


def assert_same_gradients(mpc, model, inputs, n_sums, options):
    __tracebackhide__ = True
    model = declare(inputs) + model + KEEP_GRADIENTS.replace("train {", "train { loss = sum(y * y) / 64;")
    notes = notes_of(mpc, model, train=True, **options)
    assert sum("ends its sums" in each for each in notes) == n_sums, "\n\n".join(notes)
    found = run_training(mpc, model, inputs, steps=1, **options).weights
    start = {name: options.get(name) for name in ["weights", "fresh"]}
    for name, expected in run_training(mpc, model, inputs, steps=1, reference=True, **start).weights.items():
        assert_close(found[name], expected, options["precision"], name)
    return notes


def test_batch_norm_statistics_and_their_gradients(mpc, fusing, rng):
    model = """
    h = x |> a: conv2d(24, 3, padding = 1, bias = false) |> n: batch_norm |> silu
    output y = h |> b: conv2d(16, 3, padding = 1) |> tanh
    """
    inputs = {"x": rng.standard_normal([3, 8, 37, 39], np.float32)}
    assert_same_gradients(mpc, model, inputs, 3, fusing("wgmma"))


@pytest.mark.slow_on_host
def test_a_pool_that_saves_its_winners(mpc, fusing, rng):
    """Whole numbers make every sum exact, so that each window has the reference's winner."""
    inputs = {"x": rng.integers(-3, 4, [2, 8, 12, 28]).astype(np.float32)}
    weights = {"a.weight": rng.integers(-2, 3, [16, 8, 3, 3]).astype(np.float32) / 16}
    layers = "a: conv2d(16, 3, padding = 1, bias = false) |> relu |> max_pool2d(2) |> b: conv2d(8, 1)"
    model, options = f"output y = x |> {layers}\n", fusing("wgmma") | {"weights": weights, "fresh": "b"}
    notes = assert_same_gradients(mpc, model, inputs, 1, options)
    assert any(FUSED in each and "writes u8" in each for each in notes)


def test_a_saved_operand_dropout_and_a_bias_gradient(mpc, fusing, rng):
    model = """
    output y = x |> a: linear(136) |> gelu |> dropout(0.25) |> b: linear(24)
    """
    inputs = {"x": rng.standard_normal([3, 75, 40], np.float32)}
    assert_same_gradients(mpc, model, inputs, 2, fusing("wgmma", 1))


@pytest.mark.parametrize("family", ["wgmma", pytest.param("mma", marks=pytest.mark.slow_on_host)])
def test_the_guard_sees_an_overflow_in_an_epilogue(mpc, fusing, rng, family):
    """The tanh would hide it from every later step."""
    model = """
    input x: f32[96, 64]
    h = x |> layer_norm |> a: linear(64)
    input gain: f32[96, 64]
    output y = h * (gain * gain * gain * gain * gain) |> b: linear(16) |> tanh
    """
    sample = {
        "x": rng.standard_normal([96, 64], np.float32),
        "gain": rng.standard_normal([96, 64], np.float32),
    }
    plan = compile_with(mpc, model, sample, **fusing(family, precision="auto"))
    notes = "\n".join(notes_of(mpc, plan))
    assert notes.count(FUSED) == 2, notes
    assert float(re.search(r"input 'gain' .* to (\S+)", notes)[1]) > 12  # so the input alone raises no flag
    assert not run_plan(mpc, plan, sample)[1]
    sample["gain"][95] = 12
    found, fell_back = run_plan(mpc, plan, sample)
    assert fell_back
    assert_close(found["y"], mpc.reference(model, sample)["y"], "auto")


def test_statistics_far_from_zero_do_not_cancel(mpc, fusing, rng):
    """Every product is exact in FP16, and one channel is constant."""
    x = rng.integers(-2, 3, [2, 8, 48, 47]).astype(np.float32)
    weight = np.eye(8, dtype=np.float32)[:, :, None, None] * (np.arange(8) > 0)[:, None, None, None]
    weights = {"a.weight": weight, "a.bias": np.full(8, 2000, np.float32)}
    model = declare({"x": x}) + "output y = moments(x |> a: conv2d(8, 1), [0, 2, 3])[1] |> flatten(0)"
    plan = mpc.compile(model, weights=weights, **fusing("wgmma"))
    assert count_fused(mpc, plan) == 1
    expected = x.astype(float).var((0, 2, 3)) * (np.arange(8) > 0)
    np.testing.assert_allclose(mpc.run(plan, {"x": x})["y"], expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("softmax(h)", "it reduces along the channels"),
        ("silu(flip(h, [0]))", "it reads the result in another order"),
        ("concat([h, silu(h), h])", "it has another size than the result"),
        ("silu(h) * transpose(other)", "channels are not adjacent"),
        ("amax(h, 0)", "it has a reduction that is no sum"),
        ("cumsum(h, 0)", "it is not pointwise"),
    ],
)
def test_explain_says_why_a_loop_kernel_stays_apart(mpc, expression, reason):
    model = (
        f"input x: f32[48, 64]\ninput other: f32[32, 48]\nh = x |> fc: linear(32)\noutput y = {expression}"
    )
    notes = "\n".join(notes_of(mpc, model, target="host", precision="fp16"))
    assert FUSED not in notes
    assert re.search(f"not fused into fc: .*{reason}", notes), notes


def test_the_pass_can_be_switched_off(mpc):
    model = "input x: f32[48, 64]\noutput y = x |> fc: linear(32) |> silu"
    options = {"target": "host", "precision": "fp16"}
    fused, apart = notes_of(mpc, model, **options), notes_of(mpc, model, disable="fuse-epilogue", **options)
    assert FUSED in fused[-1]
    assert len(apart) == len(fused) + 1
