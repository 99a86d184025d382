"""Graphs with several outputs give autograd what PyTorch would, whichever of them the loss uses."""

import copy

import pytest
import torch
from torch import nn

from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "training")]


class TwoLayers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self, x)


def plain(self, x):
    features = self.a(x).tanh()
    return features, self.b(features)


def written(self, x):
    features = self.a(x)
    early = features * 2
    features.sin_()
    features[0] = 1
    return features, self.b(features.view(-1, 4)) + early


def one_of_a_tuple(self, x):
    features, rest = self.a(x.repeat(2, 1)).chunk(2)
    with torch.autocast(x.device.type, enabled=False):
        return features, self.b(features) * rest


def a_view(self, x):
    features = self.a(x)
    return features, features.view(3, 4)


@pytest.mark.parametrize(("function", "plans"), [(plain, 2), (written, 2), (one_of_a_tuple, 2), (a_view, 1)])
def test_an_output_that_feeds_another_sees_its_gradient(backend, device, function, plans):
    theirs = TwoLayers(function).to(device)
    ours, x = copy.deepcopy(theirs), torch.randn(3, 4, device=device)

    def exercise(model):
        features, logits = model(x)
        (through_logits,) = torch.autograd.grad(logits.square().sum(), features, retain_graph=True)
        features.retain_grad()
        features.register_hook(lambda gradient: gradient * -3)
        (logits.square().sum() + features.sum()).backward()
        return through_logits, features.grad, model.a.weight.grad

    for actual, expected in zip(exercise(backend(ours)), exercise(theirs), strict=True):
        assert_same(actual, expected)
    assert (len(backend.plans), backend.warnings) == (plans, [])


def test_an_unused_output_with_an_infinite_derivative(backend, device):
    def heads(self, x):
        h = self.a(x).relu()
        roots = (h * self.a.bias.square()).sqrt()
        return self.b(h), roots + 1, roots.log()

    theirs = TwoLayers(heads).to(device)
    ours, x = copy.deepcopy(theirs), torch.randn(8, 4, device=device)
    compiled = backend(ours)
    for used, is_finite in [([0], True), ([0, 1], False), ([2], False), ([0], True)]:
        found = []
        for model in (compiled, theirs):
            outputs = model(x)
            found.append(torch.autograd.grad(sum(outputs[i].sum() for i in used), model.a.bias)[0])
        assert [bool(each.isfinite().all()) for each in found] == [is_finite] * 2
        assert_same(*(each.nan_to_num(0, 0, 0) for each in found))
    assert (len(backend.plans), backend.warnings) == (1, [])


def test_forward_reads_the_weights_as_they_are_now(backend):
    def function(self, x):
        y = self.a(x.to(self.a.weight.dtype))
        return y * 2 if self.b.weight.requires_grad else y

    model, x = TwoLayers(function), torch.randn(3, 4)
    compiled = backend(model)
    for change in (id, lambda each: each.b.requires_grad_(False), lambda each: each.double()):
        change(model)
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                assert_same(compiled(x).detach(), model(x).detach())
    assert backend.warnings == []


def test_data_is_read_as_detach_and_written_by_pytorch(backend):
    def clamps(self, x):
        self.b.weight.data.clamp_(-0.1, 0.1)
        return self.b(x)

    for function, warned in [(lambda self, x: self.b(x) * self.b(x).data, []), (clamps, ["through .data"])]:
        theirs = TwoLayers(function)
        ours, x = copy.deepcopy(theirs), torch.randn(3, 4)
        for model in (theirs, backend(ours)):
            model(x).square().sum().backward()
        assert_same(ours.b.weight.grad, theirs.b.weight.grad)
        assert_same(ours.b.weight.data, theirs.b.weight.data)
        assert [each[-13:] for each in backend.warnings] == warned
