"""A module's assertions about its tensors' values."""

import pytest
import torch
from torch import nn

import mpc
from torch_checks import Function, assert_same

pytestmark = pytest.mark.usefixtures("package", "training")
OPTIONS = {"precision": "fp32", "tune": "off"}
MESSAGE = 'the "level" must be positive'


def root(x):
    torch._assert_async((x > 0).all(), MESSAGE)
    return x.sqrt()


def test_a_false_assertion_fails_the_run():
    x = torch.rand(3, 4) + 1
    plan = mpc.compile(Function(root), (x,), **OPTIONS)
    with pytest.raises(mpc.Error, match=MESSAGE):
        plan(-x)
    assert_same(plan(x), root(x))


def test_an_assertion_counts_only_in_the_branch_that_is_taken():
    model = Function(lambda x: torch.cond(x.sum() > 0, root, lambda x: x * 2, (x,)))
    plan = mpc.compile(model, (torch.ones(2),), **OPTIONS)
    assert_same(plan(-torch.ones(2)), torch.full((2,), -2.0))
    with pytest.raises(mpc.Error, match=MESSAGE):
        plan(torch.tensor([3.0, -1.0]))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_torch_compile_keeps_an_assertion(backend, with_gradients):
    model, x = nn.Sequential(Function(root), nn.Linear(4, 2)), torch.rand(3, 4) + 1
    compiled = backend(model)
    with torch.set_grad_enabled(with_gradients):
        assert_same(compiled(x).detach(), model(x).detach())
        with pytest.raises(mpc.Error, match=MESSAGE):
            compiled(-x)
