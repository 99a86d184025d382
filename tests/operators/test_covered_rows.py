"""A finite mask over a whole row of attention scores gives the answer of FP32, where it rounds them."""

import re

import numpy as np
import pytest

import mpc as package_
from guarded import compile_with
from harness import assert_close
from steps import KEEP_GRADIENTS, train

SHAPE = [2, 2, 16, 16]
PROLOGUE = "".join(f"input {name}: f32{SHAPE}\n" for name in "qkv") + (
    "input m: f32[2, 1, 1, 16]\ninput bias: f32[2, 1, 1, 16]\n"
)


@pytest.fixture
def inputs(rng):
    """The second of the batch keeps no key. Every precision holds the queries, keys and scores exactly, so
    that none rounds a score the other way."""
    arrays = {name: np.float32(rng.integers(-3, 4, SHAPE) / 2) for name in "qkv"}
    m = np.float32(np.arange(16) < np.array([[11], [0]])).reshape(2, 1, 1, 16)
    return arrays | {"m": m, "bias": (1 - m) * np.float32(-1e9)}


def in_fp32(inputs, constant):
    scores = inputs["q"] @ inputs["k"].swapaxes(2, 3) / 4 + (1 - inputs["m"]) * np.float32(constant)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ inputs["v"]


@pytest.mark.parametrize("constant", [-1e4, -1e7, -1e8, -1e9, -1e12, 1e9])
@pytest.mark.parametrize(
    "expression",
    ["attention(q, k, v, {})", "softmax(q @ transpose(k) / 4 + {}) @ v"],
    ids=["layer", "spelled"],
)
def test_any_constant(mpc, target, inputs, expression, constant):
    model = f"{PROLOGUE}output y = {expression.format(f'(1 - m) * {constant}')}"
    expected = in_fp32(inputs, constant)
    assert_close(mpc.reference(model, inputs)["y"], expected, "fp32")
    assert_close(mpc.run(model, inputs, target=target, precision="fp16")["y"], expected, "fp16")


@pytest.mark.parametrize("disable", [None, "raise"])
def test_every_precision_and_spelling(mpc, target, precision, inputs, disable):
    model = f"""{PROLOGUE}
        output given = attention(q, k, v, bias)
        output factors = attention(q, k, v, (1 - m) * 1e4 * -1e5)
        output integers = attention(q, k, v, cast(cast(1 - m, i64) * -1_000_000_000, f32))
        output spelled = softmax(q @ transpose(k) / 4 + where(m > 0, 0.0, -1e9)) @ v"""
    outputs = mpc.run(model, inputs, target=target, precision=precision, disable=disable)
    for name in ["given", "factors", "integers", "spelled"]:
        assert_close(outputs[name], in_fp32(inputs, -1e9), precision, name)


def test_onnx(mpc, target, precision, inputs):
    onnx_text = pytest.importorskip("onnx_text")
    body = """y = Attention(q, k, v, bias)
        t = Transpose <perm = [0, 1, 3, 2]> (k)
        s = MatMul(q, t)
        scaled = Div(s, four)
        masked = Add(scaled, bias)
        p = Softmax(masked)
        z = MatMul(p, v)"""
    path = onnx_text.save(mpc, body, inputs, "y, z", 23, four=4.0)
    outputs = mpc.run(path, inputs, target=target, precision=precision)
    for name in "yz":
        assert_close(outputs[name], in_fp32(inputs, -1e9), precision, name)


@pytest.mark.parametrize(
    "mask",
    ["m > 0", "where(m > 0, 0.0, -1e4)", "triu(full([16, 16], -1e9), 2)", "triu(full([16, 16], -1e7), 2)"],
)
def test_a_mask_that_cannot_erase_a_row_leaves_the_attention_fused_and_its_queries_alone(mpc, mask):
    model = f"{PROLOGUE}output y = attention(q, k, v, {mask})"
    dump = mpc(*mpc.arguments(model, target="host", precision="fp16", dump_after="legalize")).stdout
    queries = re.search(r"= attention\((\S+),", dump)[1]
    assert f"{queries} = copy(q)" in dump


LOWEST = float(np.finfo(np.float32).min)
FILLED = {
    "where": f"where(m > 0, s, {LOWEST})",
    "a small filler": "where(m > 0, s, -1e9)",
    "a tie": f"where(tril(ones([16, 16], bool)), s, {LOWEST}) + (1 - m) * {LOWEST}",
    "a small tie": "where(tril(ones([16, 16], bool)), s + (1 - m) * -1e9, -1e9)",
    "a floor": f"maximum(s + where(m > 0, 0.0, -inf), {LOWEST})",
}


def test_replaced_scores_have_no_gradient(mpc, target, inputs):
    """With the pass off, nothing turns a replacement into a bias."""
    layers = "".join(
        f"""l{i}: {{
            s = q * weight("a", [16]) @ transpose(k * weight("b", [16])) / 4
            loss = loss + sum(softmax({scores}) @ v * v)
        }}\n"""
        for i, scores in enumerate(FILLED.values())
    )
    model = f"{PROLOGUE}loss = 0\n{layers}output loss\n{KEEP_GRADIENTS}"
    start = {f"l{i}.{name}": np.ones(16, np.float32) for i in range(len(FILLED)) for name in "ab"}
    options = {"weights": start, "target": target, "precision": "fp32"}
    actual, expected = (train(mpc, model, inputs, 1, **options, disable=each) for each in (None, "raise"))
    assert_close(actual.losses, expected.losses, "fp32")
    for name in start:
        assert_close(actual.weights[name], expected.weights[name], "fp32", name)
    dump = mpc(*mpc.arguments(model, train=True, target="host", dump_after="raise")).stdout
    assert dump.count("= attention(") == 2


def projected(mask):
    """Wide enough for `auto` to train in BF16."""
    return f"""input x: f32[4, 64, 128]
        input m: f32[4, 1, 1, 64]
        input slopes: f32[4, 2, 64, 64]
        h = layer_norm(x, elementwise_affine = false)
        q, k, v = [split_heads(each, 2) for each in chunk(2 * linear(h, 384, bias = false), 3, 2)]
        output loss = sum(attention(q, k, v, {mask}) * slopes)
        {KEEP_GRADIENTS}"""


@pytest.mark.parametrize(
    ("mask", "shown"),
    [
        ("m", 1),
        ("m", 0),
        pytest.param("m", None, marks=pytest.mark.slow_on_host),
        ("where(m < 0, -3e7, 0.0)", 1),
    ],
    ids=["given", "not in the sample", "no sample", "constant"],
)
def test_auto_trains_under_a_mask_that_magnifies_errors(mpc, target, rng, mask, shown):
    x, slopes = (rng.standard_normal(shape, np.float32) for shape in [(4, 64, 128), (4, 2, 64, 64)])
    inputs = {"x": x, "m": np.full((4, 1, 1, 64), -3e7, np.float32), "slopes": slopes}
    start = {"weight": rng.standard_normal((384, 128), np.float32) / 11}
    model = projected(mask)
    expected = train(mpc, model, inputs, 1, weights=start, reference=True).weights["weight"]
    # It covers no row.
    sample = {} if shown is None else inputs | {"m": np.float32(np.arange(64) < shown) * inputs["m"]}
    plan = mpc.path(".plan")
    mpc(*mpc.arguments(model, train=True, target=target, weights=start), *mpc.inputs(sample), "-o", plan)
    assert_close(train(mpc, plan, inputs, 1).weights["weight"], expected, "bf16")


@pytest.mark.parametrize("constant", [-1e6, -1e9])
def test_other_masks_train_in_bf16(mpc, constant):
    options = {"train": True, "target": "host", "dump_after": "precision"}
    dump = mpc(*mpc.arguments(projected(f"(1 - m) * {constant}"), **options)).stdout
    assert re.search(r"= attention\(.* bf16\[", dump)


@pytest.mark.parametrize("constant", [-1e4, -np.inf])
def test_so_does_an_input_whose_sample_hides_a_key_otherwise(mpc, constant):
    sample = mpc.inputs({"m": np.float32(np.resize([0, constant], (4, 1, 1, 64)))})
    options = {"train": True, "target": "host", "dump_after": "precision"}
    assert re.search(
        r"= attention\(.* bf16\[", mpc(*mpc.arguments(projected("m"), **options), *sample).stdout
    )


@pytest.mark.parametrize(
    "mask",
    [
        "m",
        pytest.param("m, is_causal = true", marks=pytest.mark.slow_on_host),
        pytest.param("m + triu(full([64, 64], -1e9), 2)", marks=pytest.mark.slow_on_host),
    ],
)
def test_a_row_that_belies_the_sample_fails_its_step(mpc, package, target, rng, mask):
    x, slopes = (rng.standard_normal(shape, np.float32) for shape in [(4, 64, 128), (4, 2, 64, 64)])
    model, start = projected(mask), {"weight": rng.standard_normal((384, 128), np.float32) / 11}

    def hiding(keys, constant):
        m = np.zeros((4, 1, 1, 64), np.float32)
        m[1, ..., keys] = constant
        return {"x": x, "m": m, "slopes": slopes}

    path = compile_with(mpc, model, hiding(slice(9, None), -np.inf), train=True, target=target, weights=start)
    plan = package_.load(path)
    with pytest.raises(package_.Error, match="covers a whole row"):
        plan.step(**hiding(slice(None if mask == "m" else 5), -1e7))
    np.testing.assert_array_equal(plan.state_dict()["weight"], start["weight"])
    harmless = hiding(slice(9, None), -1e7)
    plan.step(**harmless)
    expected = train(mpc, model, harmless, 1, weights=start, reference=True).weights["weight"]
    assert_close(plan.state_dict()["weight"], expected, "bf16")
