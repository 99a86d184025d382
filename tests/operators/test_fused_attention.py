"""Fused attention and its gradients against PyTorch's FP32, spelled out as its math backend has it."""

import re

import numpy as np
import pytest

import mpc as package_
from guarded import compile_with, run_plan
from harness import assert_close
from variants import source

torch = pytest.importorskip("torch")

LOWEST = float(np.finfo(np.float32).min)
# One for each batch entry. From 2^18 on they round the scores, and from about 2^29 on they erase them.
MASKS = np.float32([0, -1e4, -3e5, -1e6, -1e7, -(2**24), -3e7, -1e8, -5e8, -1e9, -1e12, LOWEST, 1e7, 1e9])


def attend(q, k, v, bias=0, causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[3] ** -0.5 + bias
    if causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1) @ v


def in_pytorch(function, inputs):
    return function(**{name: torch.tensor(x) for name, x in inputs.items()}).numpy()


def kinds(mpc, plan):
    return [step["kind"] for step in mpc.explain(plan, no_variants=True)["steps"] if step["kind"] != "kernel"]


@pytest.fixture
def gradients(mpc, package, target, rng):
    """Returns the result and the gradients by name: those of a fused plan, and PyTorch's."""

    def find(expression, function, inputs, names):
        model = source(inputs, f"output y = {expression}")
        path = mpc.path(".plan")
        options = {"target": target, "precision": "bf16", "gradients": names, "dump_after": "legalize"}
        dump = mpc("compile", *mpc.arguments(model, **options), "-o", path).stdout
        assert "= attention_backward(" in dump
        assert "= matmul(" not in dump
        plan = package_.load(path)
        forward, backward = plan.entries["forward"], plan.entries["backward"]
        found = {"y": forward(**inputs)}
        given = inputs | {"y.grad": rng.standard_normal(found["y"].shape, np.float32)}
        results = backward(**{info.name: given[info.name] for info in backward.inputs})
        found |= dict(zip([info.name for info in backward.outputs], results, strict=True))
        tensors = {name: torch.tensor(x, requires_grad=True) for name, x in inputs.items()}
        y = function(**tensors)
        y.backward(torch.tensor(given["y.grad"]))
        return found, {"y": y.detach().numpy()} | {f"{n}.grad": tensors[n].grad.numpy() for n in names}

    return find


@pytest.fixture
def covered(rng):
    """Every precision holds these scores exactly, so that none rounds one the other way. Some pass 32, which
    -1e9 does not erase. A few keys lie under twice the mask."""
    inputs = {name: np.float32(rng.integers(-3, 4, (len(MASKS), 2, 24, 16)) / 2) for name in "qkv"}
    inputs["q"][:, :, 0] *= 32
    twice = np.arange(24) % 7 == 3
    with np.errstate(over="ignore"):
        return inputs | {"bias": np.where(twice, 2 * MASKS[:, None], MASKS[:, None])[:, None, None]}


def assert_each_entry_is_close(found, expected, precision, what):
    for mask, entry, right in zip(MASKS, found, expected, strict=True):
        assert_close(entry, right, precision, f"{what} under {mask}")


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_an_input_mask_of_any_size(mpc, target, covered, precision):
    body = "output y = attention(q, k, v, bias)\noutput z = attention(q, k, v, bias, is_causal = true)"
    plan = mpc.compile(source(covered, body), target=target, precision=precision)
    assert kinds(mpc, plan) == ["attention", "attention"]
    found = mpc.run(plan, covered)
    for name, causal in [("y", False), ("z", True)]:
        expected = in_pytorch(lambda causal=causal, **given: attend(**given, causal=causal), covered)
        assert_each_entry_is_close(found[name], expected, precision, name)


@pytest.mark.parametrize("names", [["q", "k", "v"], ["q", "k", "v", "bias"]], ids=["plain", "bias"])
def test_gradients_under_an_input_mask_of_any_size(gradients, covered, names):
    covered["q"][:, :, 0] /= 32
    found, expected = gradients("attention(q, k, v, bias)", attend, covered, names)
    for name in expected:
        assert_each_entry_is_close(found[name], expected[name], "bf16", name)


SUMMED = "softmax(q @ transpose(k) / 4 + table + bias) @ v"


def summed(q, k, v, table, bias):
    return (q @ k.mT / 4 + table + bias).softmax(-1) @ v


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_mask_rounds_the_sum_of_the_scores_and_an_earlier_bias(mpc, target, covered, rng, precision):
    inputs = covered | {"table": np.float32(rng.integers(-9, 9, (1, 2, 24, 24)) / 8)}
    plan = mpc.compile(source(inputs, f"output y = {SUMMED}"), target=target, precision=precision)
    assert ("attention" in kinds(mpc, plan)) == (precision == "fp16")
    assert_each_entry_is_close(mpc.run(plan, inputs)["y"], in_pytorch(summed, inputs), precision, "y")


def test_gradients_under_such_a_sum(gradients, covered, rng):
    covered["q"][:, :, 0] /= 32
    inputs = covered | {"table": np.float32(rng.integers(-9, 9, (1, 2, 24, 24)) / 8)}
    found, expected = gradients(SUMMED, summed, inputs, ["q", "k", "table"])
    assert_each_entry_is_close(found["k.grad"], expected["k.grad"], "bf16", "k.grad")
    assert_close(found["table.grad"], expected["table.grad"], "bf16")


def test_a_mask_of_integers(mpc, target, covered):
    inputs = covered | {"bias": np.int64(np.clip(covered["bias"], -1e15, None))}
    model = source(inputs, "output y = attention(q, k, v, cast(bias, f32))")
    found = mpc.run(model, inputs, target=target, precision="fp16")["y"]
    expected = in_pytorch(attend, inputs | {"bias": np.float32(inputs["bias"])})
    assert_each_entry_is_close(found, expected, "fp16", "y")


def windows(q, k, v, table, shifts):
    return attend(q, k, v, (table + shifts).repeat(len(q) // len(shifts), 1, 1, 1))


def causal(**given):
    return attend(**given, causal=True)


def channels_first(q, k, v, heat):
    """A factor for each head is fused where the queries are normalised, as in XCiT."""
    return v @ (torch.nn.functional.normalize(q.mT, dim=-1) @ k * (heat / 2)).softmax(-1).mT


GROUPED = "attention(q, k, v, is_causal = true, enable_gqa = true)"
REPEATED = "q @ transpose(repeat_interleave(k, 2, 1)) / sqrt(24) |> softmax"
WINDOWS = "unflatten(q @ transpose(k) / sqrt(32) + table, 0, [-1, 3]) + shifts |> flatten(0, 1) |> softmax"
CASES = {
    "grouped": (GROUPED, causal, {"q": (2, 6, 150, 64), "k": (2, 2, 150, 64), "v": (2, 2, 150, 64)}),
    "repeated": (
        f"({REPEATED}) @ repeat_interleave(v, 2, 1)",
        attend,
        {"q": (2, 4, 9, 24), "k": (2, 2, 31, 24), "v": (2, 2, 31, 8)},
    ),
    "odd": (GROUPED, causal, {"q": (2, 3, 19, 20), "k": (2, 1, 19, 20), "v": (2, 1, 19, 3)}),
    "wide": (GROUPED, causal, {"q": (1, 2, 70, 250), "k": (1, 1, 70, 250), "v": (1, 1, 70, 256)}),
    "windows": (
        f"({WINDOWS}) @ v",
        windows,
        dict.fromkeys("qkv", (6, 2, 49, 32)) | {"table": (1, 2, 49, 49), "shifts": (3, 1, 49, 49)},
    ),
    "turned": (
        "v @ transpose(softmax(normalize(transpose(q), dim = -1) @ k * (heat / 2)))",
        channels_first,
        {"q": (2, 3, 16, 40), "k": (2, 3, 16, 24), "v": (2, 3, 32, 24), "heat": (3, 1, 1)},
    ),
}


def draw(shapes, rng):
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("case", [*CASES, "grouped by cuDNN", "wide by cuDNN"])
def test_shapes_in_training(gradients, target, rng, monkeypatch, case):
    if case.startswith("wide") and target not in ("host", "sm_90"):
        pytest.skip("only Hopper fuses the gradients of heads over 128 wide")
    if case.endswith(" by cuDNN"):
        monkeypatch.setenv("MPC_FAMILIES", "")
    expression, function, shapes = CASES[case.split()[0]]
    found, expected = gradients(expression, function, draw(shapes, rng), list(shapes))
    for name in expected:
        assert_close(found[name], expected[name], "bf16", name)


def all_cases(rng):
    """The inputs, the lines and the right outputs of one model."""
    inputs, lines, expected = {}, "", {}
    for case, (expression, function, shapes) in CASES.items():
        given = draw(shapes, rng)
        inputs |= {f"{case}_{name}": x for name, x in given.items()}
        lines += f"output {case} = " + re.sub(rf"\b({'|'.join(shapes)})\b", rf"{case}_\1", expression) + "\n"
        expected[case] = in_pytorch(function, given)
    return inputs, lines, expected


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_shapes_in_inference(mpc, target, rng, precision):
    inputs, lines, expected = all_cases(rng)
    plan = mpc.compile(source(inputs, lines), target=target, precision=precision)
    assert kinds(mpc, plan).count("attention") == (len(CASES) if precision == "fp16" else 0)
    found = mpc.run(plan, inputs)
    for case in CASES:
        assert_close(found[case], expected[case], precision, case)


def test_auto_repeats_in_fp32_only_a_run_whose_mask_magnifies_errors(mpc, target, rng):
    others, lines, expected = all_cases(rng)
    inputs = draw(dict.fromkeys("qkv", (2, 8, 256, 64)), rng) | {"bias": np.zeros((2, 1, 1, 256), np.float32)}
    model = source(inputs | others, f"{lines}output y = attention(q, k, v, bias)")
    plan = compile_with(mpc, model, inputs | others, target=target)
    assert kinds(mpc, plan).count("attention") == 1 + len(CASES)
    for mask, magnifies in [(-1e4, False), (-1e7, True), (-1e8, True), (-1e9, False), (LOWEST, False)]:
        inputs["bias"][1] = mask
        found, fell_back = run_plan(mpc, plan, inputs | others)
        assert fell_back == magnifies
        assert_close(found["y"][1], in_pytorch(attend, inputs)[1], "auto", f"under {mask}")
        for case in CASES:
            assert_close(found[case], expected[case], "auto", case)


@pytest.mark.parametrize("case", ["grouped", "repeated"])
def test_grouped_heads_are_not_copied(mpc, rng, case):
    expression, _, shapes = CASES[case]
    model = source(draw(shapes, rng), f"output y = {expression}")
    dump = mpc(*mpc.arguments(model, target="host", precision="fp16", dump_after="legalize")).stdout
    assert "= broadcast(" not in dump


def test_a_constant_bias_for_each_window_needs_no_launch(mpc):
    model = "".join(f"input {name}: f16[96, 2, 49, 32]\n" for name in "qkv") + (
        'table = weight("table", [1, 2, 49, 49])\nshifts = weight("shifts", [3, 1, 49, 49])\n'
        f"output y = ({WINDOWS}) @ v |> merge_heads"
    )
    steps = mpc.explain(model, target="host", precision="fp16", no_variants=True)["steps"]
    assert steps[0]["kind"] == "attention"


@pytest.mark.parametrize(
    ("mask", "operands", "is_causal"),
    [
        ("keys <= queries", 3, True),
        ("where(queries < keys, -1e30, 0.0)", 3, True),
        ("keys <= queries and m > 0", 4, True),
        ("keys <= queries + 1", 4, False),
        ("keys <= queries or m > 0", 4, False),
        ("where(keys <= queries and m > 0, 0.0, -1e30)", 4, False),
    ],
)
def test_a_long_causal_mask_becomes_the_flag(mpc, mask, operands, is_causal):
    model = f"""input q: f16[2, 1, 8192, 8]
        input m: f32[2, 1, 1, 8192]
        keys, queries = [arange(8192)[none, none, none], arange(8192)[none, none, :, none]]
        output y = attention(q, q, q, {mask})"""
    dump = mpc(*mpc.arguments(model, target="host", precision="fp16", dump_after="raise")).stdout
    found = re.search(r"= attention\((.*)\)(.*)", dump)
    assert (len(found[1].split()), " causal" in found[2]) == (operands, is_causal)


def test_spelled_out_dropout_is_fused_and_drops_the_same_keys(mpc, package, target, rng):
    inputs = draw(dict.fromkeys("qkv", (2, 2, 16, 16)), rng)
    model = source(inputs, "output y = dropout(softmax(q @ transpose(k) / 4), 0.25) @ v")
    given = inputs | {"random.key": np.array(7), "y.grad": inputs["q"] + 1}
    results = {}
    for precision, disable in [("bf16", None), ("fp32", "raise")]:
        options = {"target": target, "precision": precision, "disable": disable, "gradients": list("qkv")}
        path = mpc.path(".plan")
        dump = mpc("compile", *mpc.arguments(model, dump_after="legalize", **options), "-o", path).stdout
        assert ("= attention_backward(" in dump) == (not disable)
        plan = package_.load(path)
        forward, backward = plan.entries["forward"], plan.entries["backward"]
        y = forward(*[given[info.name] for info in forward.inputs])
        results[precision] = [y, *backward(*[given[info.name] for info in backward.inputs])]
    for found, expected in zip(results["bf16"], results["fp32"], strict=True):
        assert_close(found, expected, "bf16")
