"""Group and instance norms of channels-last tensors, which are reduced channel by channel."""

import numpy as np
import pytest

from harness import assert_close

BY_CHANNEL = "each channel is reduced first"

# The shape in memory, with channels last, and what is done to its channels-first view.
NORMS = [
    ([1, 33, 35, 32], "group_norm(8)"),
    ([2, 59, 57, 20], "group_norm(2) |> silu"),
    ([2, 31, 37, 21], "group_norm(7, affine = false)"),
    ([2, 1201, 16], "group_norm(16)"),
    ([2, 7, 9, 11, 24], "group_norm(4)"),
    # As exporters write it: an instance norm over flattened groups.
    (
        [2, 23, 29, 36],
        "reshape(2, 6, -1) |> instance_norm(affine = true) |> reshape(2, 36, 23, 29)",
    ),
]


def channels_first(name, shape):
    return f"permute({name}, {[0, len(shape) - 1, *range(1, len(shape) - 1)]})"


def uneven(rng, shape):
    """Each image and channel has its own mean and spread, so that no other's statistics would do."""
    per_channel = [shape[0], *[1] * (len(shape) - 2), shape[-1]]
    values = rng.standard_normal(shape) * rng.uniform(0.5, 4, per_channel) + rng.uniform(-3, 3, per_channel)
    return values.astype(np.float32)


def count_notes(plan, text):
    return sum(any(text in note for note in step["notes"]) for step in plan["steps"])


def test_forward(mpc, target, rng):
    cases = [*NORMS, ([2, 41, 43, 12], "instance_norm(affine = true)"), ([3, 19, 17, 40], "group_norm(4)")]
    model = "".join(
        f"input x{i}: f32{shape}\noutput y{i} = {channels_first(f'x{i}', shape)} |> n{i}: layer{i}\n"
        f"block layer{i}(x) {{ return x |> {norm} }}\n"
        for i, (shape, norm) in enumerate(cases)
    )
    inputs = {f"x{i}": uneven(rng, shape) for i, (shape, _) in enumerate(cases)}
    inputs["x0"] += 20
    plan = mpc.compile(model, target=target, precision="fp32")
    outputs, again, expected = mpc.run(plan, inputs), mpc.run(plan, inputs), mpc.reference(model, inputs)
    for name, value in expected.items():
        assert_close(outputs[name], value, "fp32", name)
        np.testing.assert_array_equal(outputs[name], again[name])
    assert count_notes(mpc.explain(model, target="host", precision="fp32"), BY_CHANNEL) == len(NORMS)


@pytest.mark.parametrize(
    ("shape", "norm"), [NORMS[1], NORMS[5], ([2, 41, 43, 12], "instance_norm(affine = true)")]
)
def test_gradients(mpc, target, rng, shape, norm):
    model = f"""
        block layer(x) {{ return x |> {norm} }}
        input x: f32{shape}
        h = x * weight("gain", {shape}, 1, 0.2) + weight("shift", {shape[-1]}, 0, 1)
        output y = {channels_first("h", shape)} |> n: layer
        train {{ loss = mse(y); optimizer = sgd(1) }}
    """
    arguments = mpc.arguments(model, target=target, precision="fp32", train=True)
    assert "ok" in mpc("check", *arguments, *mpc.inputs({"x": uneven(rng, shape)})).stdout


BLOCK = """
    input x: f32[2, 8, 40, 40]
    output y = x |> a: conv2d(40, 1) |> n: group_norm(4) |> silu |> b: conv2d(8, 1)
    train { loss = mse(y); optimizer = sgd(0.1) }
"""


@pytest.mark.parametrize("train", [False, True], ids=["inference", "training"])
def test_between_convolutions(mpc, target, train):
    """Each direction walks the activations twice, and no launch only changes their layout."""
    options = {"precision": "bf16" if train else "fp16", "train": train}
    assert "ok" in mpc("check", *mpc.arguments(BLOCK, target=target, **options)).stdout
    steps = mpc.explain(BLOCK, target="host", **options)["steps"]
    walks = [
        step for step in steps if "group_norm" in step["label"] and step["bytes"] >= 2 * 40 * 40 * 40 * 2
    ]
    assert len(walks) == (4 if train else 2), [step["label"] for step in walks]
