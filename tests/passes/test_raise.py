"""The raise pass: each spelling becomes its node and keeps its value, and each near miss stays as it is."""

import re

import numpy as np
import pytest

import mpc as package_
from harness import assert_close

PROLOGUE = """
input q: f32[2, 3, 8, 16]
input k: f32[2, 3, 8, 16]
input v: f32[2, 3, 8, 16]
input x: f32[4, 16, 16]
input bias: f32[2, 1, 8, 8]
input keep: bool[2, 1, 1, 8]
s = q @ transpose(k, 2, 3)
unit = (q / maximum(sqrt(sum(q * q, -1, true)), 1e-12)) @ transpose(k, 2, 3)
lowest = -3.4028234663852886e38
seen = tril(ones([8, 8], bool))
c = x - mean(x, -1, true)
block guard(p) { return where(isnan(p), 0, p) }
block safe(t) { return where(amax(t, -1, true) == -inf, 0, softmax(t)) }
block joined(t) { return reshape(t, 6, t.shape[2:]) }
block shifted(t) { return t - amax(t, -1, true) }
block turned(t) { return reshape(transpose(unsqueeze(t, -1), -1, -2), t.shape) }
"""
ERF_GATE = "(1 + erf(x / 1.4142135381698608))"
PLAIN, BIASED = r"attention\([^,]+, [^,]+, [^,]+\)", r"attention\([^,]+, [^,]+, [^,]+, [^,]+\)"

RAISED = {
    "softmax(s / 4) @ v": PLAIN + r" .* scale=0.25 ",
    "softmax((q * 0.5) @ (transpose(k, 2, 3) * 0.25)) @ v": PLAIN + r" .* scale=0.125 ",
    "softmax(q @ reshape(transpose(joined(k), 1, 2), 2, 3, 16, 8)) @ v": r"attention\(q, k, v\)",
    "softmax(joined(q) @ transpose(joined(k), 1, 2)) @ joined(v)": r"attention\(q, k, v\)",
    "softmax(q[0, 0] @ transpose(k[0, 0])) @ v[0, 0]": PLAIN,
    "softmax(unit * exp(v[:1, :, :1, :1]) + bias) @ v": BIASED,
    "softmax((rsqrt(sum(q ** 2, -1, true) + 1e-6) * q) @ transpose(k) * v[:1, :, :1, :1]) @ v": PLAIN,
    "softmax(s / tensor([2.0, -4.0, 8.0])[:, none, none]) @ v": PLAIN,
    "softmax(v[:, :, :, :1] * unit * 0.5) @ v": PLAIN + r" .* scale=0.5 ",
    "softmax(turned(q @ turned(transpose(k * 0.5, 2, 3))) + bias) @ v": r"attention\(q, k, v, .* scale=0.5 ",
    "turned(softmax(turned(joined(q * 0.25) @ joined(transpose(k))))) @ joined(v)": r"attention\(q, k, v\)",
    'einsum("bhij,bhjd->bhid", softmax(einsum("bhid,bhjd->bhij", q, k)), v)': r"attention\(q, k, v\)",
    "softmax(q[:, :, :, :1] @ transpose(k[:, :, :, :1], 2, 3)) @ v": PLAIN,
    "softmax(q @ reshape(transpose(k, 1, 2), 2, 3, 16, 8)) @ v": PLAIN,
    "transpose(v, 2, 3) @ transpose(softmax(s + bias), 2, 3)": BIASED,
    "joined(v)[:, :, :8] @ joined(turned(transpose(turned(softmax(s * 2)), 2, 3)))": PLAIN,
    "v[:, :, :4, :8] @ transpose(softmax(q[:, :, :5] @ transpose(k, 2, 3)), 2, 3)": PLAIN,
    "softmax(s - detach(amax(s, -1, true))) @ v": PLAIN,
    "softmax(shifted(where(keep, s, -1e9))) @ v": BIASED,
    "guard(softmax(shifted(s + bias))) @ v": BIASED,
    "softmax(where(keep, unit / sum(cast(keep, f32), -1, true), -1e9)) @ v": BIASED,
    "softmax(s + zeros([8, 8])) @ v": PLAIN,
    "softmax(s + where(seen, 0.0, -inf)) @ v": PLAIN + " .* causal",
    "softmax(where(seen, s, lowest)) @ v": PLAIN + " .* causal",
    "softmax(where(not transpose(seen) or seen, s, lowest) + where(transpose(seen), 0.0, -inf)) @ v": BIASED,
    "softmax((s + bias) * 0.3) @ v": BIASED,
    "guard(softmax(s + bias)) @ v": BIASED,
    "safe(s + bias) @ v": BIASED,
    "safe(where(keep, s, -inf)) @ v": BIASED,
    "safe(where(keep, s, lowest)) @ v": BIASED,
    "softmax(where(keep, s, -inf)) @ v": BIASED,
    "softmax(where(keep, s, -1e9)) @ v": BIASED,
    "softmax(where(not keep, lowest, s / 2)) @ v": BIASED,
    "guard(softmax(s + where(keep, 0.0, -inf))) @ v": BIASED,
    "softmax(s - (1 - cast(keep, f32)) * 1e4) @ v": BIASED,
    "softmax(maximum(s + where(keep, 0.0, -inf), lowest)) @ v": BIASED,
    "softmax(joined(reshape(joined(s), 2, 3, 8, 8) + where(keep, 0.0, lowest))) @ joined(v)": BIASED,
    "c / sqrt(mean(c ** 2, -1, true) + 1e-5)": r"normalize\(x\) .* axes=\[2\] centered",
    "rsqrt(mean(c * c, -1, true) + 1e-5) * c": r"normalize\(x\) .* centered",
    "x * (1 / sqrt(mean(x ** 2, [1, 2], true) + 1e-6))": r"normalize\(x\) .* axes=\[1, 2\] epsilon",
    "c / sqrt(mean(c ** 2, 1, true) + 1e-5)": r"normalize\(%\d+\) .* axes=\[1\] epsilon",
    f"x * {ERF_GATE} * 0.5": r"gelu\(x\)",
    f"(x / 2) * {ERF_GATE}": r"gelu\(x\)",
    f"x * (0.5 * {ERF_GATE})": r"gelu\(x\)",
    "0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))": r"gelu_tanh\(x\)",
    "0.5 * x * (1 + tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))": r"gelu_tanh\(x\)",
}
KEPT = [
    "softmax(s, 2) @ v",
    "softmax(s * -1) @ v",
    "where(amax(s, 2, true) == -inf, 0, softmax(s)) @ v",
    "where(amax(s, -1, true) == 0, 0, softmax(s)) @ v",
    "where(amax(bias, -1, true) == -inf, 0, softmax(s)) @ v",
    "softmax(s * abs(s)) @ v",
    "softmax((q / sqrt(sum(k * k, -1, true))) @ transpose(k) * v[:1, :, :1, :1]) @ v",
    "softmax(s - amax(s, 2, true)) @ v",
    "transpose(v, 2, 3) @ softmax(s)",
    "transpose(v, 2, 3) @ transpose(softmax(s, 2), 2, 3)",
    "joined(transpose(v, 2, 3)) @ joined(permute(softmax(s), 1, 0, 3, 2))",
    "softmax(transpose(s, 2, 3)) @ v",
    "softmax(reshape(transpose(s, 0, 1), 2, 3, 8, 8)) @ v",
    "softmax(unit * v[:, :, :1, :8]) @ v",
    "softmax(v[:, :, :, :1] / unit) @ v",
    "softmax((unit + bias) * v[:, :, :, :1]) @ v",
    "guard(softmax(where(keep, unit / v[:, :, :, :1], -inf))) @ v",
    "softmax(where(keep, s, -5)) @ v",
    "softmax(where(keep, s, -1e9) + q[:, :, :, :8]) @ v",
    "softmax(s) @ v + sum(softmax(s), 2)[:, :, :, none]",
    "softmax(s[:, :1] + q[:, :, :, :8]) @ v",
    "c / sqrt(sum(c ** 2, -1, true) / 15 + 1e-5)",
    "c / (sqrt(mean(c ** 2, -1, true)) + 1e-5)",
    "x / sqrt(mean(c ** 2, -1, true) + 1e-5)",
    "x / sqrt(mean(x ** 2, -1)[:, none] + 1e-5)",
    f"x * {ERF_GATE} * 0.6",
    f"c * {ERF_GATE} * 0.5",
    "0.5 * x * (1 + erf(x * 0.7))",
]


@pytest.fixture
def inputs(rng):
    """One row of the bias is all −inf and one has a NaN. The second of the batch keeps no key."""
    shapes = dict.fromkeys("qkv", (2, 3, 8, 16)) | {"x": (4, 16, 16), "bias": (2, 1, 8, 8)}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays["bias"][0, 0, 1], arrays["bias"][0, 0, 2, 3], arrays["bias"][1, 0, 0, :4] = (
        -np.inf,
        np.nan,
        -np.inf,
    )
    return arrays | {"keep": (np.arange(8) < np.array([[5], [0]])).reshape(2, 1, 1, 8)}


def after_raise(mpc, expression, **options):
    return mpc(*mpc.arguments(f"{PROLOGUE}output y = {expression}", dump_after="raise", **options)).stdout


@pytest.mark.parametrize("expression", RAISED)
def test_a_spelling_is_raised_and_keeps_its_value(mpc, inputs, expression):
    dump = after_raise(mpc, expression, target="host")
    assert re.search(RAISED[expression], dump), dump
    model = f"{PROLOGUE}output y = {expression}"
    actual = mpc.run(model, inputs, target="host", precision="fp32")["y"]
    assert_close(actual, mpc.reference(model, inputs)["y"], "fp32")


@pytest.mark.parametrize("expression", KEPT)
def test_a_near_miss_stays(mpc, expression):
    assert not re.search(r"= (attention|normalize|gelu)\(", after_raise(mpc, expression, target="host"))


def test_rows_without_keys_in_16_bits(mpc, target, inputs):
    model = f"""{PROLOGUE}
        output bare = softmax(s / 4 + bias) @ v
        output guarded = guard(softmax(k @ transpose(q, 2, 3) / 4 + bias)) @ v
        output replaced = softmax(where(keep, v @ transpose(k, 2, 3) / 4, -1e9)) @ v"""
    expected = mpc.reference(model, inputs)
    for name, actual in mpc.run(model, inputs, target=target, precision="fp16").items():
        assert_close(actual, expected[name], "fp16", name)


@pytest.mark.filterwarnings("ignore:.*weights are random")
def test_training_with_a_mask_that_repeats_along_the_batch(mpc, package, rng):
    """As shifted windows have it. Some rows of the mask keep no key."""
    model = mpc.write("""
        input x: f32[6, 2, 4, 8]
        input keep: bool[3, 1, 4, 4]
        s = unflatten((x |> query: linear(8)) @ transpose(x), 0, [2, 3])
        output y = flatten(softmax(where(keep, s, -1e9)), 0, 1) @ x
        train { loss = sum(sin(y)); optimizer = sgd(lr = 1) }""")
    inputs = {"x": rng.standard_normal((6, 2, 4, 8), np.float32), "keep": rng.random((3, 1, 4, 4)) < 0.3}
    assert not inputs["keep"].any(-1).all()
    weights = []
    for disable in ([], ["raise"]):
        plan = package_.compile(model, train=True, target="host", precision="fp32", disable=disable)
        plan.step(**inputs)
        weights.append(plan.state_dict()["query.weight"])
    assert_close(*weights, "fp32")


def test_a_padding_mask_that_was_repeated_for_every_query_is_not(mpc):
    dump = after_raise(mpc, "softmax(s + where(keep and ones([8, 1], bool), 0.0, lowest)) @ v", target="host")
    bias = re.search(r"attention\(q, k, v, (\S+)\)", dump)[1]
    assert re.search(rf"^{bias} = \S+ f32\[2, 1, 1, 8\]", dump, re.MULTILINE), dump


def test_a_factor_that_the_queries_cannot_hold(mpc, target, inputs):
    """Small keys keep the scores finite."""
    model = f"""{PROLOGUE}
        block attend(scores) {{ return softmax(scores) @ v }}
        output given = attend((q @ transpose(k)) * (1e9 + bias[:, :, :1, :1]))
        output constant = attend((-q @ transpose(k)) * tensor([1e9, 1.0, 1e8])[:, none, none])
        output divided = attend((q @ transpose(-k)) / tensor([1e-9, 1.0, 1e-8])[:, none, none])
        output reduced = attend((abs(q) @ transpose(k)) * tensor([0.5, 1.0, 0.25])[:, none, none])"""
    inputs = inputs | {"q": inputs["q"] * np.float32(1e31), "k": inputs["k"] * np.float32(1e-31)}
    outputs = mpc.run(model, inputs, target=target)
    for name, expected in mpc.reference(model, inputs).items():
        assert_close(outputs[name], expected, "auto", name)


def test_a_learnt_factor_of_normalised_queries_is_raised_in_training(mpc):
    model = f"""{PROLOGUE}
        output y = softmax(normalize(q, dim = -1) @ transpose(k) * weight("t", [3, 1, 1])) @ v
        train {{ loss = sum(sin(y)); optimizer = sgd() }}"""
    assert "= attention(" in mpc(*mpc.arguments(model, train=True, target="host", dump_after="raise")).stdout
