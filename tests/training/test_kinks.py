"""Gradients at the very points where a function has a kink, a tie or an infinite slope are PyTorch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F  # noqa: N812

from steps import run_training

POINTS = np.float32([[[0, 0, 0, 0], [-3, 3, 6, 6], [-1, 1, 100, -100]]])
WEIGHTS = np.float32(np.arange(1, 13).reshape(POINTS.shape))

LAYERS = {
    "relu(w)": F.relu,
    "relu6(w)": F.relu6,
    "leaky_relu(w, 0.2)": lambda w: F.leaky_relu(w, 0.2),
    "elu(w, 2)": lambda w: F.elu(w, 2),
    "celu(w, 2)": lambda w: F.celu(w, 2),
    "selu(w)": F.selu,
    "softplus(w)": F.softplus,
    "mish(w)": F.mish,
    "softsign(w)": F.softsign,
    "logsigmoid(w)": F.logsigmoid,
    "hardsigmoid(w)": F.hardsigmoid,
    "hardswish(w)": F.hardswish,
    "hardtanh(w)": F.hardtanh,
    "clamp(w, 0, 6)": lambda w: w.clamp(0, 6),
    "std(w, 2, true)": lambda w: w.std(2, keepdim=True),
    "normalize(w, 3, 2, 0.5)": lambda w: F.normalize(w, 3, 2, 0.5),
}
OPERATORS = {
    "Softplus(w)": F.softplus,
    "Mish(w)": F.mish,
    "LeakyRelu <alpha = 0.2> (w)": lambda w: F.leaky_relu(w, 0.2),
    "PRelu(w, quarter)": lambda w: F.prelu(w, torch.tensor([0.25])),
    "Selu(w)": F.selu,
    "Elu <alpha = 2.0> (w)": lambda w: F.elu(w, 2),
    "Celu <alpha = 2.0> (w)": lambda w: F.celu(w, 2),
    "HardSigmoid <alpha = 0.16666667> (w)": F.hardsigmoid,
    "HardSwish(w)": F.hardswish,
    "Clip(w, zero, six)": F.relu6,
    "Clip(w, zero, quarter)": lambda w: w.clamp(0, 0.25),
    "Clip(w, zero)": lambda w: w.clamp(0),
    "ReduceL2(w, last)": lambda w: w.norm(dim=2, keepdim=True),
    "GlobalLpPool(w)": lambda w: w.norm(dim=2, keepdim=True),
    "GlobalMaxPool(w)": lambda w: F.adaptive_max_pool1d(w, 1),
    "LpNormalization(w)": lambda w: torch.cat([w[:, :1], F.normalize(w[:, 1:], dim=2)], 1),
}


def assert_gradients(mpc, target, model, functions, **options):
    """The model has a weight `wN.weight` for each function, and adds their results times `x`."""
    start = {f"w{number}.weight": POINTS for number in range(len(functions))}
    options |= {"weights": start, "target": target, "precision": "fp32", "optimizer": "sgd(lr=1)"}
    moved = run_training(mpc, model, {"x": WEIGHTS}, steps=1, loss="sum", **options).weights
    for (text, function), name in zip(functions.items(), start, strict=True):
        w = torch.tensor(POINTS, requires_grad=True)
        (function(w) * torch.from_numpy(WEIGHTS)).sum().backward()
        np.testing.assert_allclose(POINTS - moved[name], w.grad, rtol=1e-4, atol=2e-5, err_msg=text)


def test_standard_layers(mpc, target):
    model = "input x: f32[1, 3, 4]\ntotal = 0\n"
    for number, text in enumerate(LAYERS):
        model += f'w = weight("w{number}.weight", x.shape); total = total + x * {text}\n'
    assert_gradients(mpc, target, model + "output total", LAYERS)


def test_onnx_operators(mpc, target):
    onnx_text = pytest.importorskip("onnx_text")
    body = "".join(
        f"{name} = Constant <value_float = {value}> ()\n"
        for name, value in [("zero", 0.0), ("six", 6.0), ("quarter", 0.25)]
    )
    for number, text in enumerate(OPERATORS):
        operator = text.replace("(w", f'("w{number}.weight"')
        body += f"y{number} = {operator}\n"
    body += f"total = Sum({', '.join(f'y{number}' for number in range(len(OPERATORS)))})\ny = Mul(total, x)"
    weights = {f"w{number}.weight": POINTS for number in range(len(OPERATORS))}
    path = onnx_text.save(mpc, body, {"x": WEIGHTS}, last=[2], **weights)
    assert_gradients(mpc, target, path, OPERATORS)
