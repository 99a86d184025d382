"""The importer follows writes in place through views, and finds what a module remembers between calls."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from mpc import Error
from mpc._importer import translate
from torch_checks import evaluate

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("inference")]


def through_dropout(x):
    h = x * 2
    y = functional.dropout(h, training=False)
    y += 0.1 * x
    z = functional.dropout1d(h, training=False)
    z.relu_()
    return h + y, z


def through_slices(x):
    y = x + 1
    row, column = y[1], y[:, 2]
    y[..., 1:3] *= 2
    row -= x[0]
    y[0, 0] = 5
    y[-1:] = x[:1]
    return y, row, column


def through_other_views(x):
    y = x + 1
    flat, turned = y.view(-1), y.T
    first, second = y.chunk(2, 1)
    turned[1].mul_(3)
    second.add_(first)
    y.unbind(0)[2].neg_()
    y[None].detach().permute(2, 0, 1).sub_(1)
    return y, flat, turned, second


def only_where_memory_is_shared(x):
    y = x + 1
    copies = y.T.reshape(-1), y.T.contiguous(), y.double(), y.clone()
    views = y.reshape(-1), y.contiguous(), y.float(), y.flatten(), y.type_as(x)
    for each in (*copies, *views):
        each += 1
    return y, *copies, *views


def through_data(x):
    y, z = x + 1, x + 2
    y.data.mul_(2)
    y.data[0] = 1
    z.data.copy_(z.data.clamp(max=2))
    return y, z


def other_forms(x):
    y, whole, out = x + 1, (x * 9).int(), torch.empty(0)
    alias = y[:]
    y.unsqueeze_(0).transpose_(0, 1).add_(x.double()[:, None])
    whole.gt_(0)
    torch.mul(x, 2, out=out)
    torch.add(x[0], 1, out=out[1])
    mask = x > 0
    mask |= x < -1
    return y, alias, whole, out, mask, x.clone().masked_fill_(mask, 2), x.clone().zero_()


@pytest.mark.parametrize(
    "function",
    [
        through_dropout,
        through_slices,
        through_other_views,
        through_data,
        only_where_memory_is_shared,
        other_forms,
    ],
)
def test_a_write_is_seen_by_all_that_share_the_memory(mpc, function):
    x = torch.randn(3, 4)
    torch.testing.assert_close(evaluate(mpc, translate(function, x)), list(function(x)))


def test_a_write_to_an_input_is_an_output_or_an_error(mpc):
    def function(x, mean, variance):
        x[0] += 1
        return functional.batch_norm(x, mean, variance, training=True)

    inputs = torch.randn(3, 4), torch.randn(4), torch.rand(4)
    with pytest.raises(Error, match="its input 'x' in place"):
        translate(function, inputs)
    translation = translate(function, inputs, writes=True)
    assert translation.written == {name: (f"new_{name}", None) for name in ("x", "mean", "variance")}
    torch.testing.assert_close(evaluate(mpc, translation), [function(*inputs), *inputs])


def test_new_memory_for_a_tensor_is_refused():
    with pytest.raises(Error, match=r"use \.data\.copy_"):
        translate(lambda x: setattr(y := x + 1, "data", x * 2) or y, torch.ones(2))


class Remembering(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.history, self.calls, self.seen = step, None, 0, []
        self.total = torch.zeros(2)

    def forward(self, x):
        return self.step(self, x)


def history(self, x):
    self.history = x * 2 if self.history is None else self.history + x * 2
    return self.history


def first_input(self, x):
    if self.history is None:
        self.history = x.mean()
    return x - self.history


def counter(self, x):
    self.calls += 1
    return x * self.calls


def tensor_attribute(self, x):
    self.total = self.total + 1
    return x * self.total


def growing_list(self, x):
    self.seen.append(x)
    return sum(self.seen)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (history, "history"),
        (first_input, "history"),
        (counter, "calls"),
        (tensor_attribute, "total"),
        (growing_list, "seen"),
    ],
)
def test_what_a_module_remembers_is_refused_by_name(step, name):
    model = nn.Sequential(Remembering(step))
    with pytest.raises(Error, match=f"'0.{name}'.*keep that state in a buffer"):
        translate(model, torch.ones(2))
    assert (model[0].history, model[0].calls, model[0].seen) == (None, 0, [])


def test_a_cache_and_an_attribute_that_is_only_written_are_no_memory(mpc):
    def step(self, x):
        if self.history is None:
            self.history = torch.arange(2.0)
        self.calls, self.total = self.calls + 1, x + self.history
        return self.total * 2

    (y,) = evaluate(mpc, translate(Remembering(step), torch.ones(2)))
    assert y.tolist() == [2, 4]
