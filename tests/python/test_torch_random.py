"""A module's random draws at inference."""

import pytest
import torch
from torch import nn

import mpc
from torch_checks import Function


class Sampler(nn.Module):
    def forward(self, x):
        noise = torch.randn_like(x), torch.normal(x, 2.0), torch.empty_like(x).exponential_(0.5)
        classes = torch.multinomial(x.new_tensor([0.25, 0, 0.75]).expand(len(x), 3), 1)
        return *noise, classes, torch.randint(-2, 3, x.shape), torch.randperm(len(x))


def test_draws_have_pytorch_s_distributions():
    torch.manual_seed(0)
    x = torch.ones(5000)
    plan = mpc.compile(Sampler(), x, target="host")
    first, second = [each.clone() for each in plan(x)], plan(x)
    for ours, again, theirs in zip(first, second, Sampler()(x), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert not torch.equal(ours, again)
        deviation, mean = torch.std_mean(theirs.double())
        assert abs(ours.double().mean() - mean) < 0.1 * deviation
        assert abs(ours.double().std() - deviation) < 0.15 * deviation
    assert first[4].unique().tolist() == [-2, -1, 0, 1, 2]
    assert torch.equal(first[5].sort()[0], torch.arange(5000))


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (
            lambda x: torch.multinomial(x, 1),
            [[0, 0], [2, -1], [torch.nan, 1], [torch.inf, 1]],
            "not negative",
        ),
        (lambda x: torch.multinomial(x, 3, True), [[0, 0], [2, -1]], "not negative"),
        (torch.bernoulli, [[2, 0], [0, -1], [torch.nan, 1]], "from 0 to 1"),
        (lambda x: nn.functional.one_hot(x.long(), 3), [[0, 3], [-1, 0]], "outside"),
    ],
    ids=["multinomial", "replacement", "bernoulli", "one_hot"],
)
def test_values_that_pytorch_refuses_fail_the_run(device, function, bad, message):
    good = torch.tensor([[0.0, 1], [1, 0]], device=device)
    plan = mpc.compile(Function(function), good, tune="off")
    for row in bad:
        with pytest.raises(mpc.Error, match=message):
            plan(good.new_tensor([[0, 1], row]))
    assert torch.equal(plan(good), function(good))
