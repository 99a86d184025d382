"""One plan for several GPUs."""

import json

import numpy as np
import pytest

from harness import assert_close, gpu_target

GATED = """
param batch = 64
input x: f32[batch, 512]
h = x |> norm: layer_norm
output y = silu(h |> gate: linear(1024)) * (h |> up: linear(1024)) |> down: linear(512)
train { loss = mse(y); optimizer = sgd(lr = 0.1) }
"""
SMALL = "input x: f32[4, 16]\noutput y = x |> fc: linear(8) |> relu"


def where(target):
    return "host" if target == "host" else None


def with_gpu(*names):
    return ",".join(sorted({*names, gpu_target() or names[0]}))


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        pytest.param({"precision": "fp16", "set": "batch=8,64"}, marks=pytest.mark.slow_on_host),
        pytest.param({"precision": "fp16", "refit": True}, marks=pytest.mark.slow_on_host),
        pytest.param({"no_libraries": True}, marks=pytest.mark.slow_on_host),
    ],
)
def test_targets_share_the_weights(mpc, target, rng, options):
    model, inputs = mpc.write(GATED), {"x": rng.standard_normal((64, 512), np.float32)}
    plan = mpc.compile(model, target=with_gpu("sm_80", "sm_90", "sm_120"), **options)
    assert plan.stat().st_size < 2 * (2 * 3 * 512 * 1024)
    assert_close(mpc.run(plan, inputs, target=where(target))["y"], mpc.reference(model, inputs)["y"], "fp16")


@pytest.mark.slow_on_host
def test_a_training_step_has_one_copy_of_its_state(mpc, target, rng):
    model = mpc.write(GATED)
    data = mpc.inputs({name: rng.standard_normal((64, 512), np.float32) for name in ("x", "target")})
    one = mpc.compile(model, target=gpu_target() or "sm_80", train=True)
    several = mpc.compile(model, target=with_gpu("sm_80", "sm_90"), train=True)
    assert several.stat().st_size < 1.3 * one.stat().st_size

    def losses(plan):
        arguments = mpc.arguments(plan, target=where(target), steps=3, save="/dev/null")
        lines = mpc("train", *arguments, *data).stdout.splitlines()
        return [float(line.split()[3]) for line in lines if line.startswith("step ")]

    expected = losses(one)
    assert expected
    np.testing.assert_allclose(losses(several), expected, rtol=1e-3)


def test_the_order_changes_nothing_and_explain_takes_any_target(mpc):
    model, plan = mpc.write(SMALL), mpc.path(".plan")
    result = mpc(*mpc.arguments(model, target="sm_90,sm_80"), "-o", plan)
    assert "one plan for sm_80, sm_90; weights" in result.stdout
    assert result.stderr.count("random") == 1
    assert plan.read_bytes() == mpc.compile(model, target="sm_80,sm_90").read_bytes()
    for name in ("sm_80", "sm_90"):
        assert f'"{name}"' in json.dumps(mpc.explain(plan, target=name))


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ("sm_80,host", "a list takes only GPUs"),
        ("sm_80,sm_90,sm_80", "names sm_80 twice"),
        ("sm_80,sm_70", "Volta"),
        ("sm_80,", "sm_120"),
    ],
)
def test_a_bad_list_writes_nothing(mpc, targets, message):
    plan = mpc.path(".plan")
    assert message in mpc.error(*mpc.arguments(SMALL, target=targets), "-o", plan)
    assert not plan.exists()


@pytest.mark.slow
def test_loss_scaling_on_one_target_alone_is_refused(mpc):
    plan = mpc.path(".plan")
    assert "loss scaling" in mpc.error(*mpc.arguments(GATED, target="sm_75,sm_80", train=True), "-o", plan)
    assert not plan.exists()
