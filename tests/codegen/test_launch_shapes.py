"""The launch shapes that the tuner may choose for loop kernels, and their records in a tuning file."""

import json
import re

import numpy as np
import pytest

from harness import assert_close, gpu_target

# Tuning files store these names.
SHAPES = {
    "pointwise": ["unroll 2", "unroll 4", "unroll 1", "unroll 8", "half the threads"],
    "row": [
        "half a row's threads",
        "twice a row's threads",
        "half a row's threads, unroll 8",
        "rows, unroll 2",
        "rows, unroll 8",
    ],
    "column": [
        "width 16, 2 blocks an SM",
        "width 8, 4 blocks an SM, unroll 4",
        "width 8, 3 blocks an SM, unroll 2",
        "width 8, 2 blocks an SM",
        "width 16, 4 blocks an SM, unroll 2",
        "width 4, 2 blocks an SM",
    ],
}

SIZES = {"a": [3, 1016, 88], "b": [9, 32004], "c": [2003, 132], "d": [2, 1013, 136]}
MODEL = "".join(f"input {name}: f32{size}\n" for name, size in SIZES.items()) + (
    """
    input scales: f32[3, 1, 88]
    output pointwise = a * scales + 1
    output long_rows = softmax(b)
    output short_rows = softmax(c)
    output columns = sum(d * d, 1) + amax(d, 1)
    """
)


def inputs_of(rng):
    return {
        name: rng.standard_normal(size, np.float32) for name, size in (SIZES | {"scales": [3, 1, 88]}).items()
    }


def write_records(mpc, target, choose):
    """A tuning file in which each kernel has the shape that `choose` gives for its kind of schedule."""
    arguments = mpc.arguments(MODEL, target=target, tune="off")
    log = mpc(*arguments, "-o", mpc.path(".plan"), env={"MPC_TUNE_LOG": "1"}).stderr
    kernels = re.findall(r"loop kernel: (\w+).*\n  (loop kernel .*)", log)
    assert sorted(kind for kind, _ in kernels) == ["column", "pointwise", "row", "row"]
    results = {f"{key} fast": {"record": {"shape": choose(kind)}} for kind, key in kernels}
    return mpc.write(json.dumps({"format": "mpc-tuning", "version": 1, "results": results}), "shapes.json")


def tuned_shapes(plan):
    return {note.split("tuned: ")[1] for step in plan["steps"] for note in step["notes"] if "tuned: " in note}


@pytest.mark.parametrize("number", range(6))
def test_each_shape_gives_the_right_results(mpc, target, rng, number):
    chosen = {kind: names[number % len(names)] for kind, names in SHAPES.items()}
    plan = mpc.compile(MODEL, target=target, tune="off", tuning=write_records(mpc, target, chosen.get))
    inputs = inputs_of(rng)
    outputs = mpc.run(plan, inputs)
    for name, expected in mpc.reference(MODEL, inputs).items():
        assert_close(outputs[name], expected, "fp32", name)
    assert tuned_shapes(mpc.explain(plan, seconds=0.01)) == set(chosen.values())


@pytest.mark.parametrize("shape", ["estimated", "of a later release", 7])
def test_any_other_record_leaves_the_plan_alone(mpc, shape):
    plan = mpc.compile(
        model := mpc.write(MODEL), target="host", tuning=write_records(mpc, "host", lambda _: shape)
    )
    assert plan.read_bytes() == mpc.compile(model, target="host").read_bytes()


@pytest.mark.gpu
def test_the_tuner_records_each_kernel_once(mpc, rng):
    model, records = mpc.write(MODEL), mpc.path(".json")
    plan = mpc.compile(model, target=gpu_target(), tune="full", tuning=records)
    stored = records.read_text()
    assert sum(key.startswith("loop kernel") for key in json.loads(stored)["results"]) == 4
    for level in ["fast", "off"]:
        assert (
            mpc.compile(model, target=gpu_target(), tune=level, tuning=records).read_bytes()
            == plan.read_bytes()
        )
    assert records.read_text() == stored
    inputs = inputs_of(rng)
    outputs = mpc.run(plan, inputs)
    for name, expected in mpc.reference(MODEL, inputs).items():
        assert_close(outputs[name], expected, "fp32", name)
