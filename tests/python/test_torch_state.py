"""The buffers that a module writes at inference are its plan's state."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import mpc
from mpc._importer import translate
from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]

STRICT = {"precision": "fp32", "tune": "off"}


class Cached(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.layer = write, nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(2, 6, 4), persistent=False)
        self.register_buffer("length", torch.tensor(1))

    def forward(self, x):
        places = self.length + torch.arange(x.shape[1], device=x.device)
        self.write(self, places, self.layer(x))
        self.length += x.shape[1]
        mask = torch.arange(6, device=x.device) <= places[:, None]
        return nn.functional.scaled_dot_product_attention(x, self.cache, self.cache, mask)


def by_index_copy(self, places, y):
    self.cache.index_copy_(1, places, y)


def by_subscript(self, places, y):
    self.cache[:, places] = y


def by_slice(self, _, y):
    self.cache[:, self.length : self.length + y.shape[1]] = y


def by_narrow(self, _, y):
    self.cache.narrow(1, self.length.item(), y.shape[1]).copy_(y)


def by_view(self, _, y):
    start = self.length.item()
    window = self.cache[..., start : start + y.shape[1], :]
    window[1].copy_(y[0] + self.cache[0, start - 1 : start])


def by_scatter(self, places, y):
    self.cache.scatter_(1, places[None, :, None].expand_as(y), y)


def by_assignment(self, _, y):
    self.cache = torch.cat([self.cache[:, y.shape[1] :], y], 1)


def assert_same_run(plan, module, x):
    assert_same(plan(x), module(x))
    for name, buffer in module.named_buffers():
        assert_same(torch.from_numpy(plan.read_state(name)), buffer.cpu())


SLOW = [by_subscript, by_slice, by_narrow, by_view, by_scatter, by_assignment]


@pytest.mark.parametrize("write", [by_index_copy, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_a_cache_and_its_length(device, write):
    model, steps = Cached(write).to(device), torch.randn(3, 2, 2, 4, device=device)
    plan = mpc.compile(model, steps[0], **STRICT)
    assert (set(plan.states), model.length.item()) == ({"cache", "length"}, 1)
    for _ in range(2):
        twin = copy.deepcopy(model)
        for x in steps[:2]:
            assert_same_run(plan, twin, x)
        if write is not by_assignment:
            with pytest.raises(mpc.Error):
                plan(steps[2])
            assert_same(torch.from_numpy(plan.read_state("cache")), twin.cache.cpu())
            assert plan.read_state("length") == 5
        plan.reset_state()


@pytest.mark.slow
@pytest.mark.parametrize("write", [by_index_copy, by_subscript, by_slice, by_narrow, by_scatter])
def test_a_cache_is_written_in_place(write, mpc):
    with translate(Cached(write), torch.ones(2, 2, 4)).saved() as (path, weights):
        dump = mpc(path, "--weights", weights["weights"], "--target", "host", "--dump-after", "simplify")
    assert " = put(" in dump.stdout + dump.stderr


def by_number(self, _, y):
    start = self.length.item()
    self.cache[:, start : start + y.shape[1]] = y


@pytest.mark.parametrize(
    "write",
    [by_slice, *(pytest.param(x, marks=pytest.mark.slow) for x in (by_index_copy, by_narrow, by_number))],
)
def test_one_plan_takes_a_prompt_and_then_single_tokens(device, write):
    model, x = Cached(write).to(device), torch.randn(2, 5, 4, device=device)
    plan = mpc.compile(model, x[:, :2], dynamic_shapes=[{1: Dim("seq", max=4)}], **STRICT)
    for part in x.split([3, 1, 1], 1):
        assert_same_run(plan, model, part)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("row", torch.tensor([0]), persistent=False)
        self.table = nn.Embedding(3, 2)

    def forward(self, ids):
        if ids.shape[0] > 1:
            self.row.copy_(ids[-1:])
        return self.table(self.row) + self.table(ids)


@pytest.mark.slow
def test_a_buffer_that_only_some_sizes_write_is_state_at_all():
    model = Remembering()
    plan = mpc.compile(model, torch.tensor([0]), dynamic_shapes=[[Dim("seq", max=4)]], **STRICT)
    for ids in ([1], [1, 2], [1]):
        assert_same_run(plan, model, torch.tensor(ids))


@pytest.mark.slow
def test_an_exported_file_has_the_state_and_a_training_plan_cannot_evaluate_it(tmp_path):
    model, x = Cached(by_index_copy), torch.randn(2, 1, 4)
    mpc.export(model, x, path := tmp_path / "model.net")
    plan = mpc.compile(path, weights=path.with_suffix(".safetensors"), **STRICT)
    for _ in range(2):
        assert_same_run(plan, model, x)
    with pytest.raises(mpc.Error, match=r"changes '(cache|length)' in eval mode"):
        mpc.compile(model, x, optimizer="sgd(lr=0.1)", loss=torch.mean, evaluate=True)
