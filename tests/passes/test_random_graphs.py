"""Random models, compiled in many ways, against the float64 evaluator.

MPC_SEEDS is how many models to try, or a range such as 100:500. On the host a failing model is shrunk.
"""

import random

import pytest

from harness import PRECISIONS
from random_checks import mismatch, optional_passes, seeds
from random_graphs import Builder


def fault(mpc, graph, options):
    """What goes wrong, if anything."""
    model, inputs = mpc.write(graph.text()), graph.inputs()
    expected = mpc.reference(model, inputs)
    assert len(expected) == len(graph.outputs)
    try:
        actual = mpc.run(model, inputs, **options)
    except AssertionError as error:
        return str(error)
    for name in expected:
        if problem := mismatch(actual[name], expected[name], options["precision"]):
            return f"{name} {problem}"
    return None


def shrink(mpc, graph, options):
    while smaller := next((each for each in graph.smaller() if fault(mpc, each, options)), None):
        graph = smaller
    return graph


def check(mpc, graph, **options):
    if problem := fault(mpc, graph, options):
        if options["target"] == "host":
            graph = shrink(mpc, graph, options)
            problem = fault(mpc, graph, options)
        pytest.fail(f"{options}\n{graph.text()}{problem}", pytrace=False)


@pytest.mark.parametrize("seed", seeds(36, quick=10))
def test_random_model(mpc, target, seed):
    check(mpc, Builder(seed).build(), target=target, precision=PRECISIONS[seed % len(PRECISIONS)])


@pytest.mark.parametrize("seed", seeds(36, quick=36))
def test_random_model_with_passes_off(mpc, target, seed):
    """Each switch takes its turn, eager mode among them, sometimes along with others."""
    choose = random.Random(seed)
    switches = [*optional_passes(mpc), "eager"]
    off = {switches[seed % len(switches)], *choose.sample(switches, choose.choice([0, 0, 1, 4]))}
    options = {
        "precision": choose.choice(PRECISIONS),
        "eager": "eager" in off,
        "disable": sorted(off - {"eager"}),
    }
    check(mpc, Builder(f"passes {seed}").build(), target=target, **options)
