"""Cross-entropy over rows that are too long for registers."""

import numpy as np
import pytest

from harness import assert_close

CLASSES = 5003


def test_losses(mpc, target, rng):
    model = f"""
        input x: f32[2, 3, {CLASSES}]
        input labels: i64[2, 3]
        input weights: f32[{CLASSES}]
        output plain = cross_entropy(x, labels, reduction = "none")
        output capped = cross_entropy(tanh(x / 3) * 3, labels)
        output weighted = cross_entropy(x, labels, weights, reduction = "none")
        output smoothed = cross_entropy(tanh(x), labels, label_smoothing = 0.1, reduction = "sum")
        output unchecked = sum(where(unsqueeze(labels + 2, -1) == arange({CLASSES}), x, 0), -1)
    """
    x = 4 * rng.standard_normal((2, 3, CLASSES), np.float32)
    x[0, 1, 5:900] = -np.inf
    inputs = {
        "x": x,
        "labels": np.array([[0, CLASSES - 1, -100], [4096, 17, 4999]]),
        "weights": rng.uniform(0.5, 2, CLASSES).astype(np.float32),
    }
    outputs = mpc.run(model, inputs, target=target, precision="fp32")
    for name, expected in mpc.reference(model, inputs).items():
        assert_close(outputs[name], expected, "fp32", name)
    inputs["labels"][1, 1] = CLASSES
    arguments = mpc.arguments(model, target=target, precision="fp32")
    error = mpc.error("run", *arguments, *mpc.inputs(inputs), "--output-dir", mpc.path())
    assert f"input 'labels' gives an index outside [0, {CLASSES})" in error


def language_model(rows, classes):
    return f"""
        input x: f32[2, {rows}, 16]
        output y = x |> hidden: linear(16) |> head: linear({classes}, bias = false)
        train {{ loss = cross_entropy(y); optimizer = sgd(1) }}
    """


@pytest.mark.parametrize(("precision", "classes"), [("fp32", CLASSES), ("bf16", 40008)])
def test_gradients(mpc, target, precision, classes):
    labels = np.array([[0, classes - 1, -100], [4096, 17, 4999]])
    arguments = mpc.arguments(language_model(3, classes), target=target, precision=precision, train=True)
    assert "ok" in mpc("check", *arguments, *mpc.inputs({"target": labels})).stdout


def test_one_launch_gives_the_loss_and_a_narrow_gradient(mpc):
    rows, classes = 64, 50304
    steps = mpc.explain(language_model(rows, classes), target="host", precision="bf16", train=True)["steps"]
    logit_bytes = 2 * rows * classes * 2
    walks = [
        step["bytes"] for step in steps if "cross_entropy" in step["label"] and step["bytes"] > logit_bytes
    ]
    assert len(walks) == 1
    assert walks[0] < 2.01 * logit_bytes
