"""A module's random draws at inference."""

import torch
from torch import nn

import mpc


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
