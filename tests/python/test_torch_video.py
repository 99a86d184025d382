"""Convolutions over three axes, from PyTorch and from ONNX, and torchvision's video networks."""

import copy

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, save
from torch import nn
from torch.nn.functional import mse_loss

import mpc as package_
from harness import assert_close

LAYERS = [
    lambda: nn.Conv3d(4, 8, 3, (2, 1, 2), 1),
    lambda: nn.Conv3d(4, 6, (3, 1, 1), (2, 1, 1), (2, 0, 0), (2, 1, 1), groups=2),
    lambda: nn.Conv3d(4, 4, (1, 3, 2), (2, 1, 1), (1, 1, 0)),
    lambda: nn.Conv3d(4, 8, (5, 3, 3), 1, (2, 1, 1), groups=4),
    lambda: nn.Conv3d(4, 8, (2, 3, 3), (2, 3, 3)),
    lambda: nn.ConvTranspose3d(4, 8, 2, 2),
    lambda: nn.ConvTranspose3d(4, 6, (3, 4, 2), (2, 2, 1), (1, 1, 0), (1, 0, 0), groups=2),
    lambda: nn.ConvTranspose3d(
        4, 4, (2, 1, 3), (4, 1, 2), (3, 0, 1), (2, 0, 1), dilation=(3, 1, 1), groups=4
    ),
]
SHAPE = [2, 4, 5, 6, 7]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv3d(4, 4, 1)
        self.layers = nn.ModuleList(make() for make in LAYERS)

    def forward(self, x):
        x = self.first(x)
        return torch.cat([layer(x).flatten(1) for layer in self.layers], 1)


@pytest.mark.slow_on_host
@pytest.mark.usefixtures("package")
def test_every_form_and_its_gradients_match_pytorch(device):
    model, x = Layers(), torch.randn(SHAPE)
    twin = copy.deepcopy(model).double()
    y = twin(x.double())
    target = torch.randn(y.shape)
    mse_loss(y, target.double()).backward()
    start, batch = copy.deepcopy(model.state_dict()), (x.to(device), target.to(device))
    options = {"precision": "fp32", "tune": "off"}
    plan = package_.compile(model.to(device), batch[:1], **options)
    assert_close(plan(batch[0]).cpu().numpy(), y.detach().numpy(), "fp32")
    optimizer = torch.optim.SGD(model.parameters(), 1000)
    plan = package_.compile(model, batch, loss=mse_loss, optimizer=optimizer, **options)
    plan.step(*batch)
    end = plan.state_dict()
    for name, parameter in twin.named_parameters():
        moved = start[name].numpy() - np.asarray(torch.as_tensor(end[name]).cpu())
        assert_close(moved / 1000, parameter.grad.numpy(), "fp32", name)


def onnx_node(layer, number):
    transposed = isinstance(layer, nn.ConvTranspose3d)
    attributes = {"strides": layer.stride, "pads": layer.padding * 2, "dilations": layer.dilation}
    attributes |= {"output_padding": layer.output_padding} if transposed else {}
    inputs = ["x", f"{number}.weight", f"{number}.bias"]
    return helper.make_node(
        "Conv" + "Transpose" * transposed, inputs, [f"y{number}"], group=layer.groups, **attributes
    )


def test_every_form_from_onnx_matches_pytorch(mpc, target):
    layers, x = Layers().layers, torch.randn(SHAPE)
    graph = helper.make_graph(
        [onnx_node(layer, number) for number, layer in enumerate(layers)],
        "volumes",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, SHAPE)],
        [
            helper.make_tensor_value_info(f"y{number}", TensorProto.FLOAT, None)
            for number in range(len(layers))
        ],
        [numpy_helper.from_array(value.numpy(), name) for name, value in layers.state_dict().items()],
    )
    path = mpc.path(".onnx")
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    outputs = mpc.run(path, {"x": x.numpy()}, target=target, precision="fp16")
    for number, layer in enumerate(layers):
        assert_close(outputs[f"y{number}"], layer(x).detach().numpy(), "fp16", str(layer))


@pytest.mark.slow_on_host
@pytest.mark.usefixtures("package")
@pytest.mark.parametrize("name", ["r3d_18", "r2plus1d_18", "s3d"])
def test_video_networks_match_pytorch_on_tensor_cores(name, mpc, target):
    """Each has its data's statistics. The large eps keeps a random network from magnifying its rounding."""
    from torchvision.models import video

    torch.manual_seed(0)
    model, x = getattr(video, name)(), torch.randn(1, 3, *((16, 64, 64) if name == "s3d" else (8, 48, 48)))
    model.avgpool = nn.AdaptiveAvgPool3d(1)  # s3d's own needs larger frames
    with torch.no_grad():
        for part in model.modules():
            if isinstance(part, nn.BatchNorm3d):
                part.momentum, part.eps = None, 0.7
                part.bias.fill_(1)
            if isinstance(part, nn.Conv3d):
                nn.init.kaiming_normal_(part.weight)
        model.train()(torch.cat([x, torch.randn_like(x)]))
        expected = model.eval()(x)
    source = mpc.path(".net")
    package_.export(model, (x,), source)
    plan = mpc.compile(source, weights=source.with_suffix(".safetensors"), target=target)
    (actual,) = mpc.run(plan, {"x": x.numpy()}).values()
    assert_close(actual, expected.numpy(), "auto")
    steps = mpc.explain(plan)["steps"]
    narrow = sum(step["flops"] for step in steps if step["tensor_cores"])
    assert narrow > 0.9 * sum(step["flops"] for step in steps)
