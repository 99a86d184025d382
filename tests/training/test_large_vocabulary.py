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


ODD_HEAD = f"""
    input x: f32[2, 50, 112]
    input labels: i64[100]
    logits = x |> head: linear({CLASSES}) |> reshape(100, -1)
    output y = cross_entropy(logits, labels, label_smoothing = 0.1)
    train {{ loss = y; optimizer = sgd(1) }}
"""


@pytest.mark.parametrize("train", [False, True], ids=["inference", "training"])
def test_the_padding_of_an_odd_vocabulary_does_not_count(mpc, target, rng, train):
    """The padding's zeros would be by far the largest logits."""
    weights = {
        "head.weight": rng.standard_normal((CLASSES, 112), np.float32) / 10,
        "head.bias": np.full(CLASSES, -8, np.float32),
    }
    options = {"precision": "tf32", "train": train, "weights": weights}
    inputs = {
        "x": rng.standard_normal((2, 50, 112), np.float32),
        "labels": np.append(rng.integers(0, CLASSES, 98), [CLASSES - 1, -100]),
    }
    if train:
        assert (
            "ok"
            in mpc("check", *mpc.arguments(ODD_HEAD, target=target, **options), *mpc.inputs(inputs)).stdout
        )
    else:
        expected = mpc.reference(ODD_HEAD, inputs, weights=weights)["y"]
        assert_close(mpc.run(ODD_HEAD, inputs, target=target, **options)["y"], expected, "tf32")
    steps = mpc.explain(ODD_HEAD, target="host", **options)["steps"]
    assert any("held in registers, 4 elements" in note for step in steps for note in step["notes"])


@pytest.mark.parametrize("classes", [50304, 50257])
def test_one_launch_gives_the_loss_and_a_narrow_gradient(mpc, classes):
    rows = 64
    steps = mpc.explain(language_model(rows, classes), target="host", precision="bf16", train=True)["steps"]
    logit_bytes = 2 * rows * classes * 2
    walks = [
        step["bytes"] for step in steps if "cross_entropy" in step["label"] and step["bytes"] > logit_bytes
    ]
    assert len(walks) == 1
    assert walks[0] < 2.01 * logit_bytes
