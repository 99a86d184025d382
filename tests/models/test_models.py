"""The bundled models against their PyTorch twins in float64."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import pretrained
from harness import MODELS, PRECISIONS, assert_close, gpu_target
from peer.accuracy import TOLERANCE, relative_error

pytestmark = pytest.mark.large

# Settings on the host, then on a GPU.
SIZES = {
    "linear": ({"batch": 3}, {"batch": 64}),
    "resnet18": ({"batch": 3, "size": 45}, {"batch": 5, "size": 224}),
    "resnet50": ({"batch": 2, "size": 40, "classes": 10}, {"batch": 3, "size": 131, "classes": 10}),
    "resnet152": ({"batch": 2, "size": 32}, {"batch": 2, "size": 128}),
    "vgg16": ({"batch": 2, "size": 32}, {"batch": 2, "size": 96}),
    "densenet121": ({"batch": 2, "size": 40}, {"batch": 2, "size": 128}),
    "vit_base": ({"batch": 2, "size": 32}, {"batch": 2, "size": 224}),
    "xlmr_base": ({"batch": 3, "seq": 7, "vocabulary": 1000}, {"batch": 4, "seq": 75, "vocabulary": 1000}),
    "autoencoder": ({"batch": 3, "size": 12}, {"batch": 64, "size": 32}),
}


@dataclass
class Case:
    source: Path
    options: dict
    inputs: dict
    expected: object


def make_case(mpc, model, settings, checkpoint=None):
    import torch
    from safetensors.torch import load_file

    from peer import twins

    twin = twins.build(model, settings)
    if checkpoint:
        twin.module.load_state_dict(load_file(checkpoint))
    options = {"set": settings, "weights": checkpoint or mpc.weights(twin.module.state_dict())}
    expected = twins.logits(twin.module.double(), twins.converted(twin.inputs, "cpu", torch.float64))
    inputs = {name: value.numpy() for name, value in twin.inputs.items()}
    return Case(MODELS / f"{model}.net", options, inputs, expected.numpy())


def assert_accurate(mpc, case, precisions, **options):
    """One test covers several precisions because the twin costs more than a run."""
    errors = {}
    for precision in precisions:
        logits = mpc.run(case.source, case.inputs, precision=precision, **case.options, **options)["logits"]
        errors[precision] = relative_error(logits, case.expected)
    assert all(errors[precision] <= TOLERANCE[precision] for precision in errors), errors


# On the host these take seconds in each precision, so the quick set has them compiled, in two precisions.
LARGE = ["resnet50", "resnet152", "vgg16", "densenet121", "vit_base", "xlmr_base"]
QUICK_PRECISIONS = ["auto", "fp32"]
# In eager mode these use no layer that the others lack.
SLOW_EAGER = ["resnet50", "resnet152", "vgg16"]


def eager_marks(model):
    return [pytest.mark.slow] * (model in SLOW_EAGER) + [pytest.mark.slow_on_host] * (model in LARGE)


@pytest.mark.parametrize(  # ResNet-152 is ResNet-50 with more blocks, and VGG has no layer of its own
    "model",
    [
        pytest.param(model, marks=[pytest.mark.slow_on_host] * (model in ("resnet152", "vgg16")))
        for model in SIZES
    ],
)
def test_model_equals_its_twin(mpc, model, target):
    case = make_case(mpc, model, SIZES[model][target != "host"])
    quick = target == "host" and model in LARGE
    assert_accurate(mpc, case, QUICK_PRECISIONS if quick else PRECISIONS, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("model", LARGE)
def test_large_model_in_the_other_precisions_on_the_host(mpc, model):
    others = [precision for precision in PRECISIONS if precision not in QUICK_PRECISIONS]
    assert_accurate(mpc, make_case(mpc, model, SIZES[model][0]), others, target="host")


@pytest.mark.parametrize("model", [pytest.param(model, marks=eager_marks(model)) for model in SIZES])
def test_eager_model_equals_its_twin(mpc, model, target):
    case = make_case(mpc, model, SIZES[model][target != "host"])
    assert_accurate(mpc, case, PRECISIONS, target=target, eager=True)


@pytest.mark.parametrize("model", ["linear", "resnet18", pytest.param("vit_base", marks=pytest.mark.slow)])
def test_reference_equals_the_twin(mpc, model):
    case = make_case(mpc, model, SIZES[model][0])
    logits = mpc.reference(case.source, case.inputs, **case.options)["logits"]
    assert relative_error(logits, case.expected) < 1e-10


def pretrained_case(mpc, model, target):
    checkpoint = pretrained.checkpoint(model)
    if model == "vit_base":
        from safetensors.torch import load_file

        checkpoint = mpc.weights(pretrained.vit_in_timm_names(load_file(checkpoint)))
    return make_case(mpc, model, {"batch": 1 if target == "host" else 4, "size": 224}, checkpoint)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=[pytest.mark.slow_on_host] * (model != "resnet50"))
        for model in pretrained.REPOSITORIES
    ],
)
def test_pretrained_weights(mpc, model, target):
    precisions = ["auto"] if target == "host" and model in LARGE else PRECISIONS
    assert_accurate(mpc, pretrained_case(mpc, model, target), precisions, target=target)


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model in pretrained.REPOSITORIES if model in LARGE])
def test_pretrained_weights_in_the_other_precisions_on_the_host(mpc, model):
    others = [precision for precision in PRECISIONS if precision != "auto"]
    assert_accurate(mpc, pretrained_case(mpc, model, "host"), others, target="host")


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["resnet152", "vit_base"])
def test_plan_compiled_without_a_gpu_runs_on_one(mpc, model):
    case = make_case(mpc, model, SIZES[model][1])
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "MPC_CACHE_DIR": str(mpc.path())}
    plan = mpc.compile(case.source, target=gpu_target(), tune="off", env=no_gpu, **case.options)
    assert_close(mpc.run(plan, case.inputs)["logits"], case.expected, "auto")


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["resnet18", "vit_base", "xlmr_base"])
def test_tuned_plan_equals_the_twin(mpc, model):
    case = make_case(mpc, model, SIZES[model][1])
    assert_accurate(mpc, case, PRECISIONS, target=gpu_target(), tune="fast")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
@pytest.mark.parametrize("model", ["resnet18", "densenet121", "xlmr_base"])
def test_compute_sanitizer_is_clean(mpc, model):
    case = make_case(mpc, model, SIZES[model][0])
    plan = mpc.compile(case.source, target=gpu_target(), **case.options)
    sanitizer = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "99"]
    assert_close(mpc.run(plan, case.inputs, under=sanitizer)["logits"], case.expected, "auto")


@pytest.mark.slow
def test_resnet152_is_fused_and_packed(mpc):
    options = {"target": "sm_90", "tune": "off", "set": {"batch": 16}}
    plan = mpc.explain(MODELS / "resnet152.net", precision="fp16", **options)
    guarded = mpc.explain(MODELS / "resnet152.net", **options)
    assert plan["launches"] < guarded["launches"] <= 170
    # Worked out apart from the plan's own figure: a first-stage shortcut, last input and result, in FP16.
    most_live = 16 * 56 * 56 * (256 + 64 + 256) * 2
    assert plan["arena_bytes"] <= 1.2 * min(plan["live_bytes"], most_live)
    assert guarded["arena_bytes"] <= 1.2 * min(
        guarded["live_bytes"], 2 * most_live
    )  # the fallback's, in FP32
