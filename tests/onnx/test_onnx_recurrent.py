"""The attributes of RNN, GRU and LSTM that ONNX's node tests leave out, against ONNX Runtime."""

import numpy as np
import pytest

from harness import assert_close
from onnx_text import assert_as_onnxruntime, run_onnxruntime, save
from steps import WAYS, train, way_options

STEPS, ROWS, FEATURES, UNITS = 4, 3, 2, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = 'direction = "bidirectional"'
CASES = [
    ("LSTM", f"{BOTH}, clip = 0.4"),
    ("LSTM", 'direction = "reverse", input_forget = 1'),
    (
        "LSTM",
        f'{BOTH}, activations = ["HardSigmoid", "Softsign", "Relu", "Sigmoid", "Elu", "ScaledTanh"], '
        "activation_alpha = [0.3, 0.7, 1.5], activation_beta = [0.4, 0.6]",
    ),
    ("GRU", f"{BOTH}, clip = 0.5"),
    ("GRU", f'{BOTH}, linear_before_reset = 1, activations = ["Sigmoid", "Softplus", "Sigmoid", "Softplus"]'),
    ("RNN", 'direction = "reverse", activations = ["LeakyRelu"], activation_alpha = [0.2]'),
    (
        "RNN",
        f'{BOTH}, activations = ["Affine", "ThresholdedRelu"], activation_alpha = [0.5, 0.1], '
        "activation_beta = [0.2, 0.0]",
    ),
]


def node_of(number, operator, attributes, rng):
    """Its text, its outputs and its initialisers."""
    ways, width = 1 + (BOTH in attributes), GATES[operator] * UNITS
    shapes = {"w": (width, FEATURES), "r": (width, UNITS), "b": (2 * width,), "h0": (ROWS, UNITS)}
    if operator == "LSTM":
        shapes |= {"c0": (ROWS, UNITS), "p": (3 * UNITS,)}
    values = {f"{name}_{number}": np.float32(rng.normal(0, 0.5, (ways, *x))) for name, x in shapes.items()}
    inputs = ", ".join(["x", *list(values)[:3], "lengths", *list(values)[3:]])
    outputs = ", ".join(f"{name}{number}" for name in ("yhc" if operator == "LSTM" else "yh"))
    return f"{outputs} = {operator} <hidden_size = {UNITS}, {attributes}> ({inputs})", outputs, values


@pytest.mark.parametrize("way", WAYS)
def test_every_attribute(mpc, rng, way):
    texts, outputs, values = zip(*(node_of(i, *case, rng) for i, case in enumerate(CASES)), strict=True)
    inputs = {"x": np.float32(rng.standard_normal((STEPS, ROWS, FEATURES))), "lengths": np.int32([4, 0, 2])}
    weights = {name: value for each in values for name, value in each.items()}
    path = save(mpc, "\n".join(texts), inputs, ", ".join(outputs), **weights)
    found = mpc.run(path, inputs, **way_options(way))
    for name, expected in run_onnxruntime(path, inputs).items():
        assert_close(found[name], expected, "fp32", f"{name} of {CASES[int(name[1:])]}")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('activations = ["Swish"]', "'activations' names 'Swish'"),
        ("hidden_size = 4", "'hidden_size' must be 3"),
        (BOTH, "its input W must be f32[2, 3, 2], not f32[1, 3, 2]"),
    ],
)
def test_a_node_that_does_not_fit_is_refused(mpc, attributes, message):
    weights = {"w": np.ones((1, 3, 2), np.float32), "r": np.ones((1, 3, 3), np.float32)}
    path = save(mpc, f"y = RNN <{attributes}> (x, w, r)", "float[4, 1, 2] x", **weights)
    assert message in mpc.error(path, "--target", "host", "-o", mpc.path(".plan"))


def test_a_file_trains(mpc, rng):
    """One step of SGD moves each weight along the slope that ONNX Runtime's losses show."""
    text, _, weights = node_of(0, "GRU", BOTH, rng)
    inputs = {"x": np.float32(rng.standard_normal((STEPS, ROWS, FEATURES))), "lengths": np.int32([4, 1, 2])}
    inputs |= {"h0_0": weights.pop("h0_0")}

    def loss(values):
        y = run_onnxruntime(save(mpc, text, inputs, "y0", **values), inputs)["y0"]
        return np.mean(np.float64(y) ** 2)

    target = {"target": np.zeros((STEPS, 2, ROWS, UNITS), np.float32)}
    path = save(mpc, text, inputs, "y0", **weights)
    options = {"loss": "mse", "optimizer": "sgd(lr = 1)", "reference": True}
    found = train(mpc, path, inputs | target, 1, **options).weights
    for name, start in weights.items():
        gradient = start - found[name]
        ahead, behind = (loss(weights | {name: start + step * gradient}) for step in (0.1, -0.1))
        np.testing.assert_allclose((ahead - behind) / 0.2, np.sum(gradient**2), rtol=1e-2)
        assert gradient.any()


def test_sequences_are_reversed_up_to_their_lengths(mpc, rng, target):
    inputs = {"x": rng.standard_normal((STEPS, ROWS, FEATURES), np.float32), "lengths": np.int64([4, 0, 2])}
    body = """y = ReverseSequence(x, lengths) rows = Transpose<perm=[1, 0, 2]>(x)
        z = ReverseSequence<batch_axis=0, time_axis=1>(rows, lengths)"""
    assert_as_onnxruntime(mpc, save(mpc, body, inputs, "y, z"), inputs, target)
