"""An inference plan takes new weights, and nothing that was decided from the old ones spoils its results."""

import ctypes
import json

import numpy as np
import pytest

import mpc as package_mpc
from harness import MODELS, assert_close, save_weights
from mpc import _refit
from mpc._context import Context
from mpc._entry import Entry

pytestmark = pytest.mark.usefixtures("package")

MLP = """
input x: f32[8, 64]
output y = x |> a: linear(64, bias = false) |> relu |> b: linear(64, bias = false) |> relu
             |> c: linear(64, bias = false) |> relu |> d: linear(5, bias = false)
"""
MLP_SHAPES = {"a.weight": (64, 64), "b.weight": (64, 64), "c.weight": (64, 64), "d.weight": (5, 64)}
CNN = """
input x: f32[2, 3, 8, 8]
x = x |> conv: conv2d(10, 3, stride = 2) |> bn: batch_norm |> relu
x = concat([x, x |> pre: batch_norm |> relu |> grow: conv2d(6, 1)], dim = 1)
output y = x |> flatten |> fc: linear(7)
"""
ENCODER = """
input ids: i64[2, 8]
tie("head.weight", "table.weight")
x = ids |> table: embedding(50, 64) |> norm: layer_norm
q, k, v = [split_heads(x |> {name}: linear(64), 2) for name in ["q", "k", "v"]]
output y = attention(q, k, v) |> merge_heads |> head: linear(50)
"""
GATED = """
input x: f32[8, 64]
output y = silu(x |> gate: linear(48)) * (x |> up: linear(48)) |> down: linear(8)
"""
# What a compiler would simplify if it trusted the first values, which are all ones or all zeros.
SPECIAL = """
input x: f32[4, 8]
gain, shift, power = weight("gain", [1]), weight("shift", [1]), weight("power", [1])
twins = x * weight("one", [8]) - x * weight("other", [8]) * 3
product = x @ (weight("left", [8, 2]) @ weight("right", [2, 8]))
picked = weight("rows", [4, 8])[buffer("order", [4], dtype = "i64")]
output y = (x * gain + shift + abs(x) ** power + twins + product + picked) |> fc: linear(1)
"""
MASKED = """
input x: f32[1, 1, 8, 32]
output y = softmax(x @ transpose(x, 2, 3) / 8 + buffer("mask", [1, 1, 8, 8])) @ x
"""


class Bench:
    """Compiles a model for new weights, and asks the reference what they should give."""

    def __init__(self, command, target, rng):
        self.command, self.target, self.rng = command, target, rng

    def compile(self, text, weights=None, **options):
        self.model = self.command.write(text)
        if weights is not None:
            options["weights"] = save_weights(weights, self.command.path(".safetensors"))
        device = "cpu" if self.target == "host" else "cuda"
        options = {"refit": True, "tune": "off", "precision": "fp16"} | options
        self.plan = package_mpc.compile(self.model, device=device, **options)
        self.inputs = {
            info.name: self.rng.integers(0, 50, info.shape)
            if info.dtype.kind == "i"
            else self.normal(info.shape)
            for info in self.plan.inputs
        }
        return self.plan

    def normal(self, shape):
        return self.rng.standard_normal(shape, np.float32)

    def draw(self, shapes=None):
        infos = _refit.replaceable_weights(self.plan._context) if shapes is None else {}
        weights = {name: np.zeros(info.shape, info.dtype) for name, info in infos.items()}
        floats = {name: info.shape for name, info in infos.items() if info.dtype.kind == "f"}
        for name, shape in (shapes or floats).items():
            values = self.normal(shape) * np.float32(np.prod(shape[1:]) ** -0.5)
            weights[name] = np.abs(values) + np.float32(0.5) if name.endswith(("var", "power")) else values
        return weights

    def check(self, weights, precision="fp16", plan=None):
        expected = self.command.run(self.model, self.inputs, weights=weights, reference=True)["y"]
        assert_close((plan or self.plan)(**self.inputs), expected, precision)


@pytest.fixture
def bench(mpc, target, rng):
    return Bench(mpc, target, rng)


@pytest.mark.filterwarnings("ignore:.*weights are random")
@pytest.mark.parametrize(
    ("model", "precision"),
    [(CNN, "fp16"), (CNN, "fp32"), (ENCODER, "bf16"), (GATED, "fp16")],
    ids=["cnn", "exact", "encoder", "gated"],
)
def test_new_weights_are_folded_cast_and_laid_out(bench, model, precision):
    plan = bench.compile(model, precision=precision)
    for _ in range(2):
        weights = bench.draw()
        if "head.weight" in weights:
            weights["head.weight"] = weights["table.weight"]
        plan.load_state_dict(weights)
        bench.check(weights, precision)


@pytest.mark.slow_on_host
@pytest.mark.filterwarnings("ignore:.*weights are random")
def test_a_whole_network(bench):
    blocks = (MODELS / "blocks/resnet.net").read_text()
    text = "input x: f32[1, 3, 32, 32]\noutput y = resnet(x, basic, [1, 1, 1], 10)"
    plan = bench.compile(blocks + text, precision="auto", follow_weights=True)
    weights = bench.draw()
    plan.load_state_dict(weights)
    bench.check(weights, "auto")
    assert plan.fallback_runs == 0


def test_ones_zeros_and_equal_weights_are_not_simplified_away(bench):
    shapes = {"gain": 1, "power": 1, "one": 8, "other": 8, "left": (8, 2), "right": (2, 8), "rows": (4, 8)}
    first = {name: np.ones(shape, np.float32) for name, shape in (shapes | {"fc.weight": (1, 8)}).items()}
    first |= {"shift": np.zeros(1, np.float32), "fc.bias": np.zeros(1, np.float32), "order": np.arange(4)}
    plan = bench.compile(SPECIAL, first, precision="fp32")
    weights = bench.draw() | {"order": np.array([3, 3, 0, 1])}
    plan.load_state_dict(weights)
    bench.check(weights, "fp32")
    with pytest.raises(package_mpc.Error, match="index"):
        plan.load_state_dict(bench.draw() | {"order": np.array([0, 1, 2, 4])})
    bench.check(weights, "fp32")


@pytest.mark.parametrize("hidden", [0, -np.inf], ids=["empty", "causal"])
def test_a_stored_mask_is_not_taken_for_granted(bench, hidden):
    plan = bench.compile(MASKED, {"mask": np.triu(np.full((1, 1, 8, 8), hidden, np.float32), 1)})
    weights = {"mask": np.tril(np.full((1, 1, 8, 8), -np.inf, np.float32), -1) + bench.normal((8, 8))}
    plan.load_state_dict(weights)
    bench.check(weights)


def spoiled(weights):
    """Weights that the first ones' FP16 plan would get wrong, and what the refusal says."""
    yield weights | {"b.weight": weights["b.weight"] * np.float32(1e6)}, "'b.weight' are too large"
    yield weights | {"c.weight": weights["c.weight"] * np.float32(1e-30)}, "too small"
    yield {name: value * np.float32(0.01) for name, value in weights.items()}, "results of .* too small"


def test_weights_that_fp16_cannot_serve_are_refused_and_nothing_changes(bench):
    weights = bench.draw(MLP_SHAPES)
    plan = bench.compile(MLP, weights)
    before = plan(**bench.inputs)
    for others, reason in spoiled(weights):
        with pytest.raises(package_mpc.Error, match=reason):
            plan.load_state_dict(others)
        np.testing.assert_array_equal(plan(**bench.inputs), before)
    plan.load_state_dict({name: value * 0 for name, value in weights.items()})
    assert not plan(**bench.inputs).any()


GUARDED = """
input x: f32[256, 256]
x = x |> a: linear(256) |> relu |> b: linear(256) |> relu |> c: linear(256) |> relu |> d: linear(256)
output y = x |> norm: layer_norm |> e: linear(256) |> f: linear(256)
"""


@pytest.mark.filterwarnings("ignore:.*weights are random")
def test_the_guards_proofs_are_tested_again(bench):
    plan = bench.compile(GUARDED, precision="auto")
    weights = bench.draw()
    plan.load_state_dict(weights)
    bench.check(weights, "auto")
    with pytest.raises(package_mpc.Error, match="results of 'norm' could be too large"):
        plan.load_state_dict(weights | {"norm.weight": weights["norm.weight"] * 5000})
    with pytest.raises(package_mpc.Error, match=r"in 'c.weight', an input's weights all have one sign"):
        plan.load_state_dict(weights | {"c.weight": -np.abs(weights["c.weight"])})


def test_a_state_dict_that_does_not_fit_changes_nothing(bench):
    weights, others = bench.draw(MLP_SHAPES), bench.draw(MLP_SHAPES)
    plan = bench.compile(MLP, weights, precision="fp32")
    for state, error, message in [
        (others | {"e.weight": others["a.weight"]}, ValueError, "no weight .*e.weight"),
        (others | {"d.weight": others["d.weight"].T}, ValueError, "must have shape"),
        ({"a.weight": others["a.weight"]}, package_mpc.Error, r"\.weight' is missing"),
    ]:
        with pytest.raises(error, match=message):
            plan.load_state_dict(state)
    bench.check(weights, "fp32")


def test_other_contexts_keep_their_weights(bench):
    weights, others = bench.draw(MLP_SHAPES), bench.draw(MLP_SHAPES)
    plan = bench.compile(MLP, weights, precision="fp32")
    earlier, later = (Context(plan._api, plan._plan, plan._context.gpu, []) for _ in range(2))
    earlier.ready()
    plan.load_state_dict(others)
    bench.check(others, "fp32")
    for context in (earlier, later):
        bench.check(weights, "fp32", Entry(context, 0))


def test_fixed_weights_stay(bench):
    weights, others = bench.draw(MLP_SHAPES), bench.draw(MLP_SHAPES)
    plan = bench.compile(MLP, weights, precision="fp32", fixed="b")
    with pytest.raises(ValueError, match="no weight"):
        plan.load_state_dict(others)
    del others["b.weight"]
    plan.load_state_dict(others)
    bench.check(weights | others, "fp32")


def test_a_plan_without_refit_says_what_to_pass(bench):
    weights = bench.draw(MLP_SHAPES)
    plan = bench.compile(MLP, weights, refit=False)
    with pytest.raises(package_mpc.Error, match="refit=True"):
        plan.load_state_dict(weights)
    with pytest.raises(package_mpc.Error, match="--refit"):
        plan._api.mpc_load_weights(plan._ready(), None, 0)


@pytest.mark.filterwarnings("ignore:.*outside the range")
def test_followed_weights_are_never_stale_nor_wrong(mpc, rng):
    bench = Bench(mpc, "host", rng)
    first = bench.draw(MLP_SHAPES)
    plan = bench.compile(MLP, first, follow_weights=True)
    live, infos = bench.draw(MLP_SHAPES), _refit.replaceable_weights(plan._context)
    followed = _refit.as_weights({infos[name]: value.ctypes.data for name, value in live.items()})
    plan._api.mpc_follow_weights(plan._ready(), followed, ctypes.c_size_t(len(followed)))
    bench.check(live)
    for others, reason in [*spoiled(first), (first, None)]:
        for name, value in others.items():
            live[name][...] = value
        for _ in range(2):
            bench.check(live)
        if reason:
            with pytest.raises(package_mpc.Error, match=reason):
                plan._api.mpc_check_weights(plan._ready())
    plan._api.mpc_check_weights(plan._ready())
    assert plan.fallback_runs == 6


@pytest.mark.parametrize("model", [CNN, ENCODER, GUARDED], ids=["cnn", "encoder", "guarded"])
def test_the_steps_are_those_of_an_ordinary_plan(mpc, model):
    path = mpc.write(model)

    def launches(**options):
        flags = mpc.arguments(path, target="sm_90", **options)
        listed = json.loads(mpc("explain", *flags, "--json", "--no-variants").stdout)["steps"]
        return [(step["label"], step["stream"], step["bytes"], step["notes"]) for step in listed]

    assert launches(refit=True) == launches()


def test_what_cannot_be_refitted_is_refused(mpc):
    model = mpc.write("param batch = 2\ninput x: f32[batch, 4]\noutput y = x |> fc: linear(2)")
    onnx = mpc.write("", "model.onnx")
    for arguments, message in [
        ([model, "--set", "batch=1,2"], "one shape"),
        ([model, "--loss", "mse", "--optimizer", "sgd()"], "inference plan"),
        ([model, "--fixed", "fd"], "no weight in 'fd'"),
        ([onnx], "only the weights of a .net file"),
    ]:
        assert message in mpc.error(*arguments, "--refit", "--target", "host", "-o", "out.plan")
