"""Random models whose inputs are scaled, shifted and spiked after compiling. MPC_SEEDS says how many."""

import itertools

import numpy as np
import pytest

from guarded import compile_with, run_plan
from random_checks import mismatch, seeds
from random_graphs import Builder


def narrowed_graph(seed):
    """One with a convolution behind another contraction, which `auto` narrows even at these sizes."""
    for attempt in itertools.count():
        graph = Builder(1000 * seed + attempt).build()
        if graph.text().count("conv") >= 2:
            return graph
    raise AssertionError


def disturbed(inputs, kind, size, rng):
    def disturb(x):
        if kind == "scale":
            return x * size
        if kind == "shift":
            return x + size
        return np.where(np.arange(x.size).reshape(x.shape) == rng.integers(x.size), size, x)

    return {name: disturb(x).astype(x.dtype) if x.dtype.kind == "f" else x for name, x in inputs.items()}


@pytest.mark.parametrize("seed", seeds(6, quick=3))
def test_no_run_overflows_where_fp32_does_not(mpc, target, seed):
    rng, graph = np.random.default_rng(seed), narrowed_graph(seed)
    model, inputs = mpc.write(graph.text()), graph.inputs()
    auto, fp32 = (
        compile_with(mpc, model, inputs, target=target, precision=name) for name in ("auto", "fp32")
    )
    for kind in ("scale", "shift", "spike"):
        for size in (1e8, 10 ** rng.uniform(-8, 0), 10 ** rng.uniform(0, 8)):
            changed = disturbed(inputs, kind, size, rng)
            found, expected = run_plan(mpc, auto, changed)[0], run_plan(mpc, fp32, changed)[0]
            for name in expected:
                assert np.isfinite(found[name][np.isfinite(expected[name])]).all(), (
                    f"{kind} {size}\n{graph.text()}"
                )

    # Just outside the checked range the model is still well conditioned, so values can be compared.
    changed = disturbed(inputs, "spike", 5 * max(np.abs(x).max() for x in inputs.values()), rng)
    found, expected = run_plan(mpc, auto, changed)[0], mpc.reference(model, changed)
    for name in expected:
        assert not mismatch(found[name], expected[name], "auto"), graph.text()
