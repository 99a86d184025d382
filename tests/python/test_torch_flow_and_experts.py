"""Optical flow, outlook attention and mixtures of experts, at the defaults, against PyTorch."""

import pytest
import torch

import mpc
from architectures import BERT_SIZES, from_timm, text_model, with_one_output
from torch_checks import Function, assert_same

pytestmark = [pytest.mark.large, pytest.mark.slow_on_host, pytest.mark.usefixtures("package", "training")]


def assert_matches(model, inputs, device, pytestconfig):
    with torch.no_grad():
        expected = model(*inputs)
    inputs = tuple(x.to(device) for x in inputs)
    plan = mpc.compile(model.to(device), inputs, tune=pytestconfig.getoption("tune"))
    assert_same(plan(*inputs).cpu(), expected, "auto")


def test_raft(device, pytestconfig):
    from torchvision.models.optical_flow import raft_small

    model = Function(lambda pair: model.flow(pair[:1], pair[1:])[-1])
    model.flow = raft_small()
    assert_matches(model.eval(), [torch.rand(2, 3, 128, 128) * 2 - 1], device, pytestconfig)


def test_volo(device, pytestconfig):
    model, inputs = from_timm("volo_d1_224", 224)()
    assert_matches(model.eval(), [torch.from_numpy(inputs["x"][:1])], device, pytestconfig)


MIXTURES = {
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 4}),
    "qwen3": (
        "Qwen3MoeForCausalLM",
        {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    ),
    "eager": ("MixtralForCausalLM", {"num_local_experts": 4, "experts_implementation": "eager"}),
}


def mixture(name):
    kind, options = MIXTURES[name]
    model, inputs = text_model(
        kind, num_key_value_heads=1, use_cache=False, initializer_range=0.2, **BERT_SIZES, **options
    )()
    return with_one_output(model, list(inputs)), tuple(map(torch.from_numpy, inputs.values()))


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_experts(name, device, pytestconfig):
    assert_matches(*mixture(name), device, pytestconfig)


def test_a_mixture_of_experts_trains(device):
    model, inputs = mixture("mixtral")
    model, inputs = model.to(device), tuple(x.to(device) for x in inputs)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    plan = mpc.compile(
        model, inputs, loss=lambda y: y.sin().mean(), optimizer=optimizer, precision="fp32", tune="off"
    )
    plan.step(*inputs)
    model(*inputs).sin().mean().backward()
    for name, value in model.named_parameters():
        assert_same(
            value.detach().cpu() - torch.from_numpy(plan.state_dict()[name]), value.grad.cpu(), "tf32"
        )
