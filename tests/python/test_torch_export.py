"""mpc.export: what the file says, how it runs and trains from the command line, and what it replaces."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from harness import ROOT
from mpc import Error, export
from mpc._importer import translate
from torch_checks import Function

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("inference")]


def run(mpc, path, inputs, **options):
    arrays = {name: x.numpy() for name, x in inputs.items()}
    outputs = mpc.reference(path, arrays, weights=path.with_suffix(".safetensors"), **options)
    return {name: torch.from_numpy(y).float() for name, y in outputs.items()}


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += x
        return y.relu_()


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), Unit(), nn.Flatten(), nn.Dropout(0.25), nn.Linear(16, 2))


def test_the_file_is_readable_and_serves_any_batch(mpc, tmp_path):
    model, path = network(), tmp_path / "model.net"
    model[1].bn.running_mean.normal_()
    export(model, torch.ones(1, 3, 5, 5), path)
    assert path.read_text().splitlines()[1:] == [
        "param batch = 1",
        "input input: f32[batch, 3, 5, 5]",
        "",
        "conv2d = input |> 0: conv2d(4, 3, stride = 2)",
        "1: {",
        "  bn = conv2d |> conv: conv2d(4, 3, padding = 1, bias = false) |> bn: batch_norm",
        "  relu = relu(bn + conv2d)",
        "}",
        "linear = relu |> 2: reshape(batch, 16) |> 3: dropout(0.25) |> 4: linear(2)",
        "output output = linear",
    ]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict())
    x = torch.randn(3, 3, 5, 5)
    torch.testing.assert_close(run(mpc, path, {"input": x}, set={"batch": 3})["output"], model.eval()(x))


def test_a_batch_that_the_model_treats_differently_is_right_or_refused(mpc, tmp_path):
    path = tmp_path / "model.net"
    model = Function(lambda x: x.sum(1, True).squeeze() * (x.shape[0] if x.shape[0] < 4 else 0))
    export(model, torch.ones(2, 3), path)
    for x in (torch.randn(rows, 3) for rows in (1, 3)):
        torch.testing.assert_close(run(mpc, path, {"x": x}, set={"batch": len(x)})["output"], model(x))
    assert "export it again" in mpc.error("explain", path, "--set", "batch=4", "--target", "host")
    export(Function(lambda x: x.view(6)), torch.ones(2, 3), path)
    assert "input x: f32[2, 3]" in path.read_text()


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.rates = nn.Linear(300, 64), torch.randn(64)
        self.register_buffer("places", torch.arange(300)[None], persistent=False)
        self.register_buffer("threes", torch.full((2, 300), 3), persistent=False)

    def forward(self, x):
        return self.layer(x + self.places / self.threes / 99) * self.rates


def test_the_file_takes_another_state_dict_of_its_module(mpc, tmp_path):
    model, path, x = Constant(), tmp_path / "model.net", torch.randn(2, 300)
    export(model, x, path)
    model.layer.reset_parameters()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.testing.assert_close(run(mpc, path, {"x": x})["output"], model(x))


NAMES = ['a"b\\c', "it's {x} # *", "two\nlines", "größe\u200b", "if"]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(2, 2) for name in NAMES})
        self.register_parameter('") print("x', nn.Parameter(torch.randn(2), requires_grad=False))

    def forward(self, größe, f32, batch, **rest):
        y = größe + f32 + batch + rest["not"] + getattr(self, '") print("x')
        for part in self.parts.values():
            y = part(y)
        return {"in": y, "maß": y + 1}


def test_a_models_names_stay_text(mpc, tmp_path):
    model, path = Named(), tmp_path / "model.net"
    inputs = dict(zip(("größe", "f32", "batch", "not"), torch.randn(4, 3, 2), strict=True))
    export(model, inputs, path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    renamed = {name.replace("f32", "f32_"): x for name, x in inputs.items()}
    torch.testing.assert_close(run(mpc, path, renamed), model(**inputs))


class Stepping(nn.Module):
    """Has every kind of state, and ways to hold a gradient back."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm, self.fixed, self.unused = nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval(), nn.Linear(1, 1)
        self.drop = nn.Dropout().eval()
        for name in ("mean", "variance", "average", "total"):
            self.register_buffer(name, torch.rand(4))

    def forward(self, x):
        h = self.norm(self.first(x)) + self.norm(self.drop(self.tied(x * 2)))
        h = self.fixed(self.frozen(h)) + functional.batch_norm(
            h, self.mean, self.variance, training=self.training
        )
        with torch.no_grad():
            scale = h.abs().mean()
        h = h * scale + h.detach().sin()
        h.detach()[0].mul_(2)
        if self.training:
            self.average = 0.5 * self.average + h.mean(0).detach()
            self.total[1:] += 1
        return h * self.average + self.total


def test_the_file_trains_as_the_module_does_and_runs_in_eval_mode(mpc, tmp_path):
    model, path, (x, target) = Stepping(), tmp_path / "model.net", torch.randn(2, 5, 4)
    export(model, x, path)
    inputs = mpc.inputs({"x": x.numpy(), "target": target.numpy()})
    options = {
        "loss": "mse",
        "optimizer": "sgd(lr = 0.01, weight_decay = 1)",
        "target": "host",
        "precision": "fp32",
    }
    arguments = mpc.arguments(path, weights=tmp_path / "model.safetensors", **options)
    mpc("train", *arguments, *inputs, "--set", "batch=5", "--epochs", 2, "--save", "trained")
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=1)
    with torch.enable_grad():
        for _ in range(2):
            optimizer.zero_grad()
            functional.mse_loss(model(x), target).backward()
            optimizer.step()
    torch.testing.assert_close(load_file(tmp_path / "trained"), model.state_dict(), rtol=1e-4, atol=1e-5)
    (tmp_path / "trained").replace(tmp_path / "model.safetensors")
    torch.testing.assert_close(run(mpc, path, {"x": x})["output"], model.eval()(x), rtol=1e-4, atol=1e-4)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_a_backward_pass_of_the_models_own_refuses_only_training(mpc, tmp_path):
    model, path, x = (
        nn.Sequential(nn.Linear(2, 2), Function(Reversal.apply)),
        tmp_path / "a.net",
        torch.ones(2, 2),
    )
    export(model, x, path)
    torch.testing.assert_close(run(mpc, path, {"input": x})["output"], model(x))
    training = mpc.arguments(path, train=True, loss="mse", optimizer="sgd", target="host")
    assert "of its own in Reversal" in mpc.error("explain", *training)


@pytest.mark.slow
@torch.enable_grad()
def test_only_a_branch_with_its_own_backward_pass_refuses_training():
    def model(branch):
        choose = Function(lambda h: torch.cond(h.sum() > 0, lambda y: branch(y) * 2, lambda y: y * 3, (h,)))
        return nn.Sequential(nn.Linear(2, 2), choose)

    assert "where(" in translate(model(torch.sin), torch.ones(2, 2), training=True).text
    with pytest.raises(Error, match="of its own in a branch"):
        translate(model(Reversal.apply), torch.ones(2, 2), training=True)


def test_only_its_own_files_are_replaced(tmp_path):
    model, x, text, weights = nn.Linear(2, 2), torch.ones(2), tmp_path / "a.net", tmp_path / "a.safetensors"
    program = torch.export.export(model, (x,))
    for _ in range(2):
        export(program, None, text)
    edited = text.read_text() + "output more = relu(output)\n"
    for path, write in (
        (text, lambda: text.write_text(edited)),
        (weights, lambda: save_file({"x": x}, weights)),
    ):
        write()
        before = {each: each.read_bytes() for each in tmp_path.iterdir()}
        with pytest.raises(Error, match=f"{path.name} exists"):
            export(model, x, text)
        assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before
        path.unlink()
    with pytest.raises(ValueError, match=r"must end in \.net"):
        export(model, x, weights)


def test_the_backend_is_known_by_name():
    assert torch._dynamo.lookup_backend("mpc").__module__ == "mpc._backend"


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports", ["mpc, sys; assert 'torch' not in sys.modules; import torch", "torch._dynamo, torch, mpc"]
)
def test_importing_the_package_registers_the_backend_in_either_order(imports):
    program = f"import {imports}; print(torch._dynamo.lookup_backend('mpc').__module__)"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "python", capture_output=True, text=True
    )
    assert result.stdout == "mpc._backend\n", result.stderr
