"""The training guide's recipes, against the same steps in PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from harness import assert_close
from manual import blocks, page
from steps import run_training

GROUPS, ACCUMULATION, AVERAGE, LORA = blocks(page("guide/training.md"), "net")
MODEL = "input x: f32[4, 6]\noutput y = x |> body: {layer}(8) |> tanh |> head: linear(3)\n"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.x, self.target = torch.randn(32, 6), torch.randn(32, 3)

    def loss(self, start, count=4):
        rows = slice(start, start + count)
        return F.mse_loss(self.head(self.body(self.x[rows]).tanh()), self.target[rows])

    def train_in_mpc(self, mpc, recipe, layer="linear", **options):
        options = {"target": "host", "precision": "fp32", "loss": "mse", "steps": 8} | options
        inputs = {"x": self.x.numpy(), "target": self.target.numpy()}
        return run_training(
            mpc, MODEL.format(layer=layer) + recipe, inputs, weights=self.state_dict(), **options
        )

    def step(self, loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def assert_weights(actual, expected):
    for name, value in expected.items():
        assert_close(actual[name], value.numpy(), "fp32", name)


def test_parameter_groups(mpc):
    model = Model()
    run = model.train_in_mpc(mpc, GROUPS)
    groups = [
        {"params": [p], "lr": 1e-3 if "head" in name else 1e-4, "weight_decay": 0.05 * (p.ndim > 1)}
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    for start in range(0, 32, 4):
        model.step(model.loss(start), optimizer)
    assert_weights(run.weights, model.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_accumulation(mpc, precision):
    model = Model()
    run = model.train_in_mpc(mpc, ACCUMULATION, precision=precision, steps=11)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for start in (0, 16):
        model.step(model.loss(start, 16), optimizer)
    assert run.optimizer["update_count"] == 2
    for name, value in model.state_dict().items():
        assert_close(run.weights[name] - before[name].numpy(), (value - before[name]).numpy(), "bf16", name)


def test_a_moving_average(mpc):
    model = Model()
    run = model.train_in_mpc(mpc, AVERAGE.replace("0.999", "0.7"), save=mpc.folder / "trained.safetensors")
    optimizer, average = torch.optim.AdamW(model.parameters(), 1e-3), {}
    for start in range(0, 32, 4):
        model.step(model.loss(start), optimizer)
        average = {name: 0.7 * average.get(name, p) + 0.3 * p for name, p in model.state_dict().items()}
    (script,) = blocks(page("guide/training.md"), "python")
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(mpc.folder)
        exec(script, names)
    assert_weights(names["load_file"](mpc.folder / "averaged.safetensors"), average)
    assert_weights(run.weights, model.state_dict())


def test_lora(mpc):
    model = Model()
    run = model.train_in_mpc(mpc, LORA, "lora_linear", fresh="*.lora_*")
    assert_close(run.losses[0], model.loss(0).item(), "fp32")
    assert all((run.weights[name] == value.numpy()).all() for name, value in model.state_dict().items())
    assert run.weights["body.lora_B.weight"].all()
    assert {name.split(".")[1] for name in run.optimizer if "exp_avg" in name} == {"lora_A", "lora_B"}
