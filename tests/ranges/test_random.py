"""Seeded random graphs with ranges, against the same graphs at fixed sizes. MPC_SEEDS=N tries more."""

import random
import re

import numpy as np
import pytest

from random_checks import seeds
from ranges import compare_sizes

# Each takes tensors of three axes, none of them empty, and gives such a tensor. `a` and `c` are two different
# axes, and `y` is an earlier tensor.
STEPS = [
    "tanh({x}) * 2", "relu({x}) - 0.5", "log(abs({x}) + 1)", "1 / ({x} * {x} + 0.5)", "exp(-abs({x}))",
    "{x} + mean({x}, {a}, true)", "{x} - amax({x}, {a}, true)", "sum({x}, {a}, true) / 2",
    "amin({x}, [{a}, {c}], true)", "softmax({x}, {a}) * 3", "log_softmax({x}, {a})", "cumsum({x}, {a}) / 2",
    "flip({x}, {a})", "roll({x}, 2, {a})", "transpose({x}, {a}, {c})", "sort({x}, {a})[0]",
    "topk({x}, min(2, {x}.shape[{a}]), {a})[0]", "layer_norm({x}, {x}.shape[1:], 0.1, false)",
    "rms_norm({x}, eps = 0.1, elementwise_affine = false)", "concat([{x}, -{x}], {a})",
    "concat([amax({x}, {a}, true), {x}], {a})", "{x}[:, -2:]", "{x}[::2]", "{x}[..., ::-2]", "{x}[-1:]",
    "narrow({x}, {a}, {x}.shape[{a}] // 2, ({x}.shape[{a}] + 1) // 2)", "pad({x}, [1, 2, 0, 1], value = 0.5)",
    "pad({x}, [2, 1], 'replicate')", "flatten({x}, 0, 1)[:, none]", "flatten({x}, 1, 2)[..., none]",
    "reshape({x}, {x}.shape[::-1])", "reshape(tanh(flatten({x}, 0)), {x}.shape)", "{x} / {x}.shape[{a}]",
    "{x} * cos(arange({x}.shape[1]))[:, none]", "tril({x})", "{x} @ transpose({x}) / {x}.shape[2]",
    "softmax({x} @ transpose({x})) @ {x}", "attention({x}, {x}, {x}, scale = 0.5)",
    "attention({x}, {x}, {x}, is_causal = true, scale = 0.5)", "max_pool1d({x}, 3, 2, 1)",
    "avg_pool1d({x}, 3, 2, 1, true, false)", "{x} + mean({y})", "{x} * ({x} > amin({y}) / 2)",
    "reshape({x}, -1, 1, {x}.shape[2]) |> {label}: conv1d(2, 3, 2, 1)",
    "index_select({x}, {a}, argsort(sum({x}, [{c}, 3 - {a} - {c}])))",
    "interpolate({x}[:, :, :6], scale_factor = 1.5, mode = 'linear')",
]  # fmt: skip
HEADER = "param b = 2, s = 3\ninput t0: f32[b, s, 3]\ninput t1: f32[2, b + 1, 2 * s]\n"


def random_model(choice):
    """Inputs are cut now and then, so that no tensor grows large."""
    lines, count = [], choice.randint(4, 9)
    for i in range(2, count + 2):
        a, c = choice.sample(range(3), 2)
        x, y = f"t{choice.choice([i - 1, i - 1, choice.randrange(i)])}", f"t{choice.randrange(i)}"
        step = choice.choice(STEPS).format(x=x, y=y, a=a, c=c, label=f"layer{i}").replace("'", '"')
        is_output = i == count + 1 or choice.random() < 0.3
        lines.append(f"{'output ' * is_output}t{i} = ({step}){'[:12, :20, :20]' * (i % 3 == 0)}")
    return "\n".join(lines) + "\n"


def compare(mpc, seed, start="t0", **options):
    choice, rng = random.Random(seed), np.random.default_rng(seed)

    def inputs(b, s):
        shapes = {"t0": (b, s, 3), "t1": (2, b + 1, 2 * s)}
        return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    model = HEADER + f"u0 = {start}\n" + re.sub(r"\bt0\b", "u0", random_model(choice))
    print(model)
    points = [(choice.randint(1, 4), choice.randint(1, 7)) for _ in range(2)]
    compare_sizes(mpc, model, {"b": "1..4", "s": "1..7"}, points, inputs, **options)


@pytest.mark.parametrize("seed", seeds(200, 12))
def test_random_masks(mpc, seed):
    compare(mpc, seed)


@pytest.mark.parametrize("seed", seeds(40, 2))
def test_random_plans(mpc, target, seed):
    compare(mpc, seed + 1000, target=target)


@pytest.mark.parametrize("seed", seeds(10, 2))
def test_random_readers_of_unpadded_rows(mpc, target, seed):
    start = "t0 |> up: linear(16) |> down: linear(3)"
    compare(mpc, seed + 2000, start, target=target, precision="fp16")
