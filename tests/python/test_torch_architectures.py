"""Public architectures, compiled from their modules at the defaults, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss

import mpc
from architectures import ARCHITECTURES, built
from harness import assert_close
from steps import F32_EPSILON, Trained, snapshot, train_twin

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package")]


@pytest.mark.slow_on_host
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_inference_matches_pytorch(name, device, pytestconfig):
    model, inputs = built(name)
    with torch.no_grad():
        expected = model(*inputs)
    inputs = tuple(x.to(device) for x in inputs)
    plan = mpc.compile(model.to(device), inputs, tune=pytestconfig.getoption("tune"))
    assert_close(plan(*inputs).cpu().numpy(), expected.numpy(), "auto")


TRAINED = [
    *("regnet", "densenet", "mobilenet_v3", "convnext", "vit", "swin", "swin_v2", "mlp_mixer", "poolformer"),
    *("segformer", "bert", "distilbert", "deberta_v2", "t5_encoder", "gpt2", "llama"),
]
STEPS = 2


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def as_one_plan(model, inputs, target, backend):
    batch = (*inputs, target)
    plan = mpc.compile(model, batch, loss=mse_loss, optimizer=sgd(model), precision="fp32", tune="off")
    return Trained([plan.step(*batch) for _ in range(STEPS)], plan.state_dict())


def through_the_backend(model, inputs, target, backend):
    torch.compiler.reset()
    compiled = backend(model)
    trained = train_twin(model, lambda _: mse_loss(compiled(*inputs), target), sgd(model), STEPS)
    assert backend.plans
    assert not backend.warnings
    return trained


@pytest.mark.slow_on_host
@pytest.mark.parametrize("route", [as_one_plan, through_the_backend])
@pytest.mark.parametrize("name", TRAINED)
def test_training_matches_pytorch(name, route, device, backend):
    """Batch norms use the batch. Dropout stays off, since its masks would differ."""
    model, inputs = built(name)
    target, start = torch.randn_like(model(*inputs)), snapshot(model)
    for part in model.modules():
        part.training = isinstance(part, torch.nn.BatchNorm2d)
    twin, wide = copy.deepcopy(model).double(), [x.double() if x.is_floating_point() else x for x in inputs]
    expected = train_twin(twin, lambda _: mse_loss(twin(*wide), target.double()), sgd(twin), STEPS)
    actual = route(model.to(device), [x.to(device) for x in inputs], target.to(device), backend)
    assert_close(np.array(actual.losses), expected.losses, "fp32")
    for key, value in expected.weights.items():
        # Some gradients, such as that of the keys' bias, are zero but for rounding.
        rounding = STEPS * F32_EPSILON * (np.linalg.norm(value) + 1)
        error, moved = (np.linalg.norm(each[key] - value) for each in (actual.weights, start))
        assert error <= 1e-3 * moved + rounding, key
