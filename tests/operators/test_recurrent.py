"""rnn, gru and lstm against PyTorch in float64, at the sizes where their kernels change."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from harness import assert_close
from steps import KEEP_GRADIENTS, train

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
FEATURES = 8


@dataclass
class Case:
    kind: str
    units: int
    rows: int
    steps: int = 3
    options: dict = field(default_factory=dict)
    started: bool = False
    padded: bool = False


BOTH = {"bidirectional": True}
FORMS = [
    Case("lstm", 5, 3, 4, BOTH | {"num_layers": 2, "batch_first": True}, started=True, padded=True),
    Case("lstm", 6, 2, 3, BOTH | {"proj_size": 3}, started=True, padded=True),
    Case("gru", 12, 3, 3, BOTH, started=True, padded=True),
    Case("rnn", 7, 2, 1, {"nonlinearity": "relu", "bias": False}, started=True),
]
# In 16 bits, a cluster holds the first two. In 32, blocks share each.
WIDE = [Case("lstm", 200, 2, 3, started=True), Case("gru", 263, 1, 2)]
# Part of the first's matrix is in shared memory, and no cluster holds the second's.
HUGE = [
    Case("lstm", 512, 11, 5, BOTH, started=True, padded=True),
    Case("lstm", 1002, 37, 3, BOTH),
    Case("gru", 650, 3, 4),
    Case("rnn", 48, 1100, 4, BOTH),
]


class Layer:
    """A case's text, whose names end in its number, and what PyTorch gives."""

    def __init__(self, case, number):
        torch.manual_seed(number)
        self.module = getattr(nn, case.kind.upper())(FEATURES, case.units, **case.options)
        self.case, self.number = case, number
        shape = (case.rows, case.steps) if self.module.batch_first else (case.steps, case.rows)
        self.floats = {"x": torch.randn(*shape, FEATURES)}
        starts = self.module(self.floats["x"])[1]
        if case.started:
            starts = starts if case.kind == "lstm" else [starts]
            self.floats |= {name: torch.randn_like(x) for name, x in zip(["h0", "c0"], starts, strict=False)}
        self.lengths = torch.randint(1, case.steps + 1, [case.rows]) if case.padded else None
        if case.padded:
            is_padding = torch.arange(case.steps)[:, None] >= self.lengths
            self.floats["x"][is_padding.T if self.module.batch_first else is_padding] = torch.nan
        self.weights = {f"layer{number}.{key}": x.clone() for key, x in self.module.state_dict().items()}
        self.floats = {name: x.double().requires_grad_() for name, x in self.floats.items()}
        self.results = {f"{name}{number}": y for name, y in zip("yhc", self._run(), strict=False)}

    def _run(self):
        x, *starts = self.floats.values()
        batch_first = self.module.batch_first
        if self.case.padded:
            x = pack_padded_sequence(x, self.lengths, batch_first, enforce_sorted=False)
        y, last = self.module.double()(x, tuple(starts) if len(starts) > 1 else next(iter(starts), None))
        if self.case.padded:
            y = pad_packed_sequence(y, batch_first, total_length=self.case.steps)[0]
        return [y, *last] if self.case.kind == "lstm" else [y, last]

    def arrays(self):
        return {f"{name}_{self.number}": np.float32(x.detach()) for name, x in self.floats.items()}

    def integers(self):
        return {f"lengths_{self.number}": self.lengths.numpy()} if self.case.padded else {}

    def text(self, declare):
        n, case = self.number, self.case
        lines = [declare(name, list(x.shape)) for name, x in self.arrays().items()]
        lines += [f"input {name}: i64[{case.rows}]" for name in self.integers()]
        options = [f"{key} = {value!r}".lower() for key, value in case.options.items()]
        options += [f"{name.rpartition('_')[0]} = {name}" for name in [*self.arrays(), *self.integers()][1:]]
        call = f"layer{n}: {case.kind}({', '.join([f'x_{n}', str(case.units), *options])})"
        return "\n".join([*lines, f"{', '.join(f'r{name}' for name in self.results)} = {call}\n"])


def merged(dictionaries):
    return {key: value for each in dictionaries for key, value in each.items()}


def assert_inference(mpc, cases, tolerance, **options):
    layers = [Layer(case, number) for number, case in enumerate(cases)]
    expected = merged(each.results for each in layers)
    model = "".join(each.text(lambda name, shape: f"input {name}: f32{shape}") for each in layers)
    model += "".join(f"output {name} = r{name}\n" for name in expected)
    inputs = merged(each.arrays() | each.integers() for each in layers)
    found = mpc.run(model, inputs, weights=merged(each.weights for each in layers), **options)
    for name, value in expected.items():
        assert_close(found[name], value.detach().numpy(), tolerance, name)


def assert_gradients(mpc, cases, tolerance, **options):
    layers = [Layer(case, number) for number, case in enumerate(cases)]
    results = merged(each.results for each in layers)
    slopes = {f"slope_{name}": torch.randn(y.shape) for name, y in results.items()}
    sum((y * slopes[f"slope_{name}"]).sum() for name, y in results.items()).backward()
    model = "".join(each.text(lambda name, shape: f'{name} = weight("{name}", {shape})') for each in layers)
    model += "".join(f"input {name}: f32{list(slope.shape)}\n" for name, slope in slopes.items())
    model += f"output loss = {' + '.join(f'sum(r{name} * slope_{name})' for name in results)}\n"
    weights = merged({k: x.numpy() for k, x in each.weights.items()} | each.arrays() for each in layers)
    inputs = slopes | merged(each.integers() for each in layers)
    found = train(mpc, model + KEEP_GRADIENTS, inputs, 1, weights=weights, **options).weights
    for each in layers:
        leaves = {f"layer{each.number}.{key}": x for key, x in each.module.named_parameters()}
        for name, leaf in (leaves | dict(zip(each.arrays(), each.floats.values(), strict=True))).items():
            assert_close(found[name], leaf.grad.numpy(), tolerance, name)


SIZES = pytest.mark.parametrize(
    "cases", [FORMS, WIDE, pytest.param(HUGE, marks=pytest.mark.slow_on_host)], ids=["forms", "wide", "huge"]
)


def test_the_reference_matches_pytorch(mpc):
    assert_inference(mpc, FORMS, "fp32", reference=True)
    assert_gradients(mpc, FORMS, "fp32", reference=True)


@SIZES
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_inference(mpc, target, cases, precision):
    assert_inference(mpc, cases, precision, target=target, precision=precision)


@pytest.mark.parametrize(
    ("cases", "precision"),
    [
        (FORMS[::2], "fp32"),
        pytest.param(FORMS[1:3] + WIDE[:1], "bf16", marks=pytest.mark.slow_on_host),
        pytest.param(HUGE[:2], "bf16", marks=pytest.mark.slow_on_host),
        pytest.param(WIDE, "fp32", marks=pytest.mark.slow_on_host),
    ],
    ids=["forms", "narrow", "huge", "wide"],
)
def test_gradients(mpc, target, cases, precision):
    assert_gradients(mpc, cases, precision, target=target, precision=precision)


def test_the_launches_do_not_depend_on_the_steps(mpc):
    model = "param steps = 2\ninput x: f32[steps, 2, 8]\noutput y = lstm(x, 8, 2, bidirectional = true)[0]"
    options = {"target": "host", "precision": "fp32"}
    few, many = (mpc.explain(model, set={"steps": steps}, **options)["launches"] for steps in (8, 20000))
    assert few == many <= 8


def test_a_length_beyond_the_steps_is_an_error(mpc):
    model = "input x: f32[3, 2, 4]\ninput n: i32[2]\noutput y = gru(x, 4, lengths = n)[0]"
    inputs = mpc.inputs({"x": np.ones((3, 2, 4), np.float32), "n": np.int32([3, 4])})
    assert "'n'" in mpc.error("run", *mpc.arguments(model, target="host", precision="fp32"), *inputs)


@pytest.mark.slow_on_host
def test_one_plan_serves_several_batches(mpc, target, rng):
    model = """param batch = 1
        input x: f32[batch, 5, 8]
        input n: i64[batch]
        output y = topk(lstm(x, 16, batch_first = true, bidirectional = true, lengths = n)[0], 3)[0]"""
    plan = mpc.compile(model, target=target, set={"batch": "2,8"})
    inputs = {"x": np.float32(rng.standard_normal((5, 5, 8))), "n": np.int64([5, 0, 3, 1, 5])}
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs, set={"batch": 5})["y"], "auto")
