"""The gradients of random models, compiled in many ways, against the float64 evaluator.

MPC_SEEDS is as in test_random_graphs.py. The optimizer overwrites each parameter with its gradient, so an
update that comes before a parameter's last reader shows too.
"""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from random_checks import mismatch, optional_passes, seeds
from random_graphs import Builder
from steps import KEEP_GRADIENTS, train


def for_training(value):
    """A batch norm over few values would magnify rounding, and over one it cannot train."""
    if "batch_norm" not in (value.expression or ""):
        return value
    training = str(math.prod(value.shape) > value.shape[1]).lower()
    options = f"eps = 0.5, training = {training})"
    piped = value.expression.endswith("batch_norm")
    return replace(
        value, expression=f"{value.expression}({options}" if piped else f"{value.expression[:-1]}, {options}"
    )


def training_text(graph):
    """A parameter is added to each float input, to have its gradient. The loss weighs every output."""
    lines = []
    for value in map(for_training, graph.live_values()):
        if value.expression:
            lines.append(f"{value} = {value.expression}  # {list(value.shape)}")
            continue
        lines.append(f"input {value}: {value.dtype}{list(value.shape)}")
        if value.dtype == "f32":
            lines.append(f'{value} = {value} + weight("{value}", {value}.shape, 0, 0.1)')
    terms = [f'sum({name} * buffer("slope.{name}", {name}.shape, 0, 1))' for name in graph.outputs]
    return "\n".join([*lines, f"output loss = {' + '.join(terms)}", KEEP_GRADIENTS])


def fault(mpc, graph, options):
    model, inputs = mpc.write(training_text(graph)), graph.inputs()
    expected = train(mpc, model, inputs, 1, reference=True).weights
    try:
        actual = train(mpc, model, inputs, 1, **options).weights
    except AssertionError as error:
        return str(error)
    for name, wanted in expected.items():
        found, wanted = (np.atleast_1d(x).astype(np.float32) for x in (actual[name], wanted))
        if options["precision"] != "fp32":  # rounding moves values across kinks, where gradients jump
            problem = None if np.isfinite(found).all() else "is not finite"
        else:
            problem = mismatch(found, wanted, "fp32")
        if problem:
            return f"{name} {problem}"
    return None


@pytest.mark.parametrize("seed", seeds(16, quick=6))
def test_random_gradients(mpc, target, seed):
    choose = random.Random(seed)
    options = {"target": target, "precision": choose.choice(["fp32", "fp32", "fp32", "bf16", "fp16"])}
    if choose.random() < 0.3:
        off = choose.choice([*optional_passes(mpc), "eager"])
        options |= {"eager": True} if off == "eager" else {"disable": off}
    graph = Builder(f"training {seed}").build()
    if not (problem := fault(mpc, graph, options)):
        return
    while target == "host" and (
        smaller := next((g for g in graph.smaller() if fault(mpc, g, options)), None)
    ):
        graph, problem = smaller, fault(mpc, smaller, options)
    pytest.fail(f"{options}\n{training_text(graph).removesuffix(KEEP_GRADIENTS)}{problem}", pytrace=False)
