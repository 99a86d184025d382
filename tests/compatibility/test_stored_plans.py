"""Plans that earlier releases wrote still run, and give the answers that they gave then."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import assert_close
from steps import losses_in, run_training

STORED = Path(__file__).parent


def waves(*shape):
    """Data that depends on no random generator's version."""
    return np.sin(np.arange(1, np.prod(shape) + 1) * 0.7).reshape(shape).round(3).astype(np.float32)


def loop_inputs():
    shapes = {"x": (4, 8), "wide": (2, 70001), "tall": (700, 50), "long": (40001, 12)}
    return {name: waves(*shape) for name, shape in shapes.items()} | {"ids": np.arange(-9, 23).reshape(4, 8)}


def training_inputs():
    return {"x": waves(8, 2, 6, 6), "target": np.arange(8) % 3}


def test_a_plan_that_the_first_release_compiled_runs(mpc, target):
    """On a GPU newer than sm_80 it runs from PTX."""
    if target == "sm_75":
        pytest.skip("the plan is for sm_80 and later")
    ids = np.arange(24).reshape(3, 8) % 10
    plan = STORED / "plan/version-1.plan"
    outputs = mpc.run(plan, {"ids": ids}, target="host" if target == "host" else None)
    assert_close(outputs["y"].ravel(), np.loadtxt(STORED / "plan/expected.txt"), "auto")


def test_stored_loop_kernels_find_their_functions(mpc):
    outputs = mpc.run(STORED / "loop_plan/version-1.plan", loop_inputs())
    expected = load_file(STORED / "loop_plan/expected.safetensors")
    assert outputs.keys() == expected.keys()
    for name in expected:
        assert_close(outputs[name], expected[name], "fp32", name)


def test_a_stored_training_step_trains_as_it_did(mpc):
    run = run_training(mpc, STORED / "training_plan/version-1.plan", training_inputs(), steps=5)
    expected = losses_in((STORED / "training_plan/losses.txt").read_text())
    assert run.steps == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shape", [(2, 5), (3, 11)])
def test_a_stored_plan_takes_its_ranges(mpc, shape):
    x = waves(*shape)
    outputs = mpc.run(STORED / "ranges_plan/version-1.plan", {"x": x})
    assert_close(outputs["y"], (x - x.mean(1, keepdims=True))[:, ::2], "fp32")
