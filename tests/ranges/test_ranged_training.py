"""A step at any size of its ranges changes the weights and statistics as a step for that size does."""

import numpy as np
import pytest

from harness import assert_close
from steps import run_training

TEXT = """
param batch = 4, seq = 5
input ids: i64[batch, seq]
x = (ids |> words: embedding(11, 16)) + weight("positions", [12, 16])[:seq] |> dropout(0.25)
x = x + (x |> attention: multihead_attention(2, dropout = 0.25)) |> norm: layer_norm
x = x + (x |> rnn: gru(8, batch_first = true, bidirectional = true))[0]
x = concat([flip(x, 1), softmax(x, 1)], 1)[:, -seq:] + amax(x, 1, true) + x[:, -1:] / seq
output logits = reshape(x, -1, 16) |> head: linear(7) |> reshape(batch, seq, 7)
train { loss = cross_entropy(logits); optimizer = sgd(lr = 0.5) }
"""
IMAGES = """
param batch = 4, size = 8
input x: f32[batch, 3, size, size]
h = x |> first: conv2d(4, 3, padding = 1) |> norm: batch_norm |> relu |> max_pool2d(3, 2, 1)
h = h |> second: conv2d(4, 3, 2, 1) |> group: group_norm(2) |> gelu
output logits = adaptive_max_pool2d(h, 1) + adaptive_avg_pool2d(h, 1) |> flatten |> head: linear(5)
train { loss = cross_entropy(logits); optimizer = sgd(lr = 0.5, momentum = 0.9) }
"""


def text_batch(rng, batch, seq):
    return {"ids": rng.integers(0, 11, (batch, seq)), "target": rng.integers(0, 7, (batch, seq))}


def image_batch(rng, batch, size):
    return {"x": rng.standard_normal((batch, 3, size, size), np.float32), "target": rng.integers(0, 5, batch)}


CASES = {
    "text": (TEXT, {"batch": "1..4", "seq": "1..9"}, text_batch),
    "images": (IMAGES, {"batch": "1..4", "size": "5..12"}, image_batch),
}


def assert_same_step(loss, weights, expected):
    __tracebackhide__ = True
    assert_close(np.float32(loss), expected.losses[0], "fp32", "the loss")
    for name, value in expected.weights.items():
        assert_close(weights[name], value, "fp32", name)


@pytest.mark.parametrize("case", [pytest.param("text", marks=pytest.mark.slow_on_host), "images"])
def test_a_step_at_each_size(mpc, package, rng, target, case):
    from mpc import load

    model, ranges, make_batch = CASES[case]
    path = mpc.compile(model, set=ranges, buckets=1, train=True, target=target, precision="fp32")
    for point in [(3, 7), (1, 5)]:
        batch, plan = make_batch(rng, *point), load(path)
        loss = plan.step(**batch)
        expected = run_training(
            mpc, model, batch, set=dict(zip(ranges, point, strict=True)), steps=1, reference=True
        )
        assert_same_step(loss, plan.state_dict(), expected)


@pytest.mark.slow_on_host
def test_the_command_trains_at_the_files_sizes_and_the_largest_batch(mpc, rng, target):
    ranges, batch = CASES["images"][1], image_batch(rng, 4, 7)
    options = {"set": ranges, "target": target, "precision": "fp32"}
    expected = run_training(mpc, IMAGES, batch, set={"size": 7}, steps=1, reference=True)
    plan = mpc.compile(IMAGES, buckets=2, train=True, evaluate=True, **options)
    for run in [
        run_training(mpc, IMAGES, batch, steps=1, **options),
        run_training(mpc, plan, batch, steps=1),
    ]:
        assert_same_step(run.losses[0], run.weights, expected)
    assert "expected x[1..4, 3, 5..12, 5..12]" in mpc.error(
        "train", plan, "--steps=1", *mpc.inputs(image_batch(rng, 4, 13))
    )
    assert "FAILED" not in mpc("check", *mpc.arguments(IMAGES, buckets=1, train=True, **options)).stdout
