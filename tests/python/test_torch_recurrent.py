"""PyTorch's recurrent modules, each as whole layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import mpc
from architectures import randomise
from mpc._importer import translate
from steps import Trained, assert_same_training, snapshot, train_twin
from torch_checks import assert_same, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Tagger(nn.Module):
    def __init__(self, layer, total_length=None, reads_data=False):
        super().__init__()
        self.layer, self.total_length, self.reads_data = layer, total_length, reads_data

    def forward(self, x, lengths):
        y, last = self.layer(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        if self.reads_data:
            return y.data.sum()
        y, _ = pad_packed_sequence(y, batch_first=True, padding_value=-1, total_length=self.total_length)
        return y, last[0]


@pytest.mark.parametrize(
    ("layer", "total_length"),
    [(nn.LSTM(4, 3, 2, bidirectional=True), None), (nn.GRU(4, 3), 7), (nn.RNN(4, 3, nonlinearity="relu"), 5)],
)
def test_packed_sequences_take_any_lengths(mpc, layer, total_length):
    model, x = Tagger(layer, total_length), torch.randn(3, 5, 4)
    translation = translate(model, (x, torch.tensor([5, 5, 5])))
    inputs = x, torch.tensor([2, 4 if total_length else 5, 1])
    for found, expected in zip(evaluate(mpc, translation, inputs), model(*inputs), strict=True):
        assert_same(found, expected.detach())


@pytest.mark.usefixtures("package")
def test_a_result_that_pytorch_would_make_shorter_is_an_error():
    x = torch.randn(2, 3, 4)
    plan = mpc.compile(Tagger(nn.GRU(4, 3)), (x, torch.tensor([3, 1])), device="cpu", precision="fp32")
    with pytest.raises(mpc.Error, match="give pad_packed_sequence a total_length"):
        plan(x, torch.tensor([2, 1]))


def test_the_data_of_a_packed_sequence_is_refused():
    with pytest.raises(mpc.Error, match="the data of a PackedSequence"):
        translate(Tagger(nn.GRU(4, 3), reads_data=True), (torch.randn(2, 3, 4), torch.tensor([3, 1])))


def test_the_text_does_not_depend_on_the_steps_or_the_batch():
    layer = nn.LSTM(4, 3, 2, batch_first=True)
    few, many = (translate(layer, torch.randn(2, steps, 4), batch=True) for steps in (7, 7000))
    assert many.text.replace("7000", "7") == few.text
    assert few.params


def test_an_exported_program_and_doubles(mpc):
    layer, x = nn.GRU(4, 3, batch_first=True).double(), torch.randn(2, 3, 4).double()
    translation = translate(torch.export.export(layer, (x,)), None)
    with translation.saved() as (path, weights):
        found = mpc.run(path, {"input": x.numpy()}, target="host", **weights)
    for name, expected in zip(translation.outputs, layer(x), strict=True):
        torch.testing.assert_close(torch.from_numpy(found[name]), expected.detach(), rtol=1e-12, atol=1e-12)


class Regressor(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, width, 2, bidirectional=True), nn.Linear(2 * width, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0]).mean(0)


@pytest.mark.usefixtures("package")
@pytest.mark.parametrize("route", ["plan", pytest.param("backend", marks=pytest.mark.slow_on_host)])
def test_training(device, backend, route):
    model, x, target = Regressor(6), torch.randn(4, 3, 8), torch.randn(3, 2)
    start, twin = snapshot(model), copy.deepcopy(model).double()
    twin_optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    expected = train_twin(twin, lambda _: mse_loss(twin(x.double()), target.double()), twin_optimizer, 2)
    batch, optimizer = (x.to(device), target.to(device)), torch.optim.SGD(model.to(device).parameters(), 0.1)
    if route == "plan":
        plan = mpc.compile(model, batch, loss=mse_loss, optimizer=optimizer, precision="fp32", tune="off")
        actual = Trained([plan.step(*batch) for _ in range(2)], plan.state_dict())
    else:
        with torch._dynamo.config.patch(allow_rnn=True):
            compiled = backend(model)
            actual = train_twin(model, lambda _: mse_loss(compiled(batch[0]), batch[1]), optimizer, 2)
        assert len(backend.plans) == 1
        assert not backend.warnings
    assert_same_training(actual, expected, start, 1e-3)


@pytest.mark.slow_on_host
@pytest.mark.usefixtures("package")
def test_sequencer_matches_pytorch(device, pytestconfig):
    torch.manual_seed(0)
    model = pytest.importorskip("timm").create_model("sequencer2d_s").eval()
    randomise(model)
    x = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = model(x)
    plan = mpc.compile(model.to(device), x.to(device), tune=pytestconfig.getoption("tune"))
    assert_same(plan(x.to(device)).cpu(), expected, "auto")


@pytest.mark.slow_on_host
@pytest.mark.usefixtures("package", "inference")
def test_a_plan_takes_new_weights(device):
    first, second = (nn.LSTM(64, 96, bidirectional=True, proj_size=40).to(device) for _ in range(2))
    x = torch.randn(6, 16, 64, device=device)
    plan = mpc.compile(first, x, refit=True, tune="off")
    plan.load_state_dict(second.state_dict())
    assert_same(plan(x)[0], second(x)[0], "auto")
    assert plan.fallback_runs == 0
