"""An operator that mpc lacks costs only its own part of a torch.compile graph."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "training")]


@torch.library.custom_op("mpc_tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x / 2, x / 4


halves.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
halves.register_autograd(lambda _, first, second: first / 2 + second / 4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), middle, nn.Linear(4, 2)

    def forward(self, x):
        h = self.first(x).tanh()
        return self.last(self.middle(h) + h)


def without_gradients(h):
    with torch.no_grad():
        first, second = halves(h)
    return first * second


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (lambda h: sum(halves(h)), "halves"),
        (lambda h: Reversed.apply(h), "autograd"),
        (without_gradients, "halves"),
    ],
    ids=["operator", "function", "no_grad"],
)
def test_training(backend, middle, name):
    theirs, x = Around(middle), torch.randn(3, 4)
    ours = copy.deepcopy(theirs)
    for model in (backend(ours), theirs):
        model(x).square().sum().backward()
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(actual.grad, expected.grad)
    (warning,) = backend.warnings
    assert all(word in warning for word in ("mpc", "PyTorch", name))
    assert len(backend.plans) == 2


@pytest.mark.parametrize("is_plain", [pytest.param(True, marks=pytest.mark.slow), False])
def test_training_through_cond(backend, is_plain):
    branch = torch.sin if is_plain else Reversed.apply
    theirs = Around(lambda h: torch.cond(h.sum() < 99, lambda y: branch(y) * 2, lambda y: y * 3, (h,)))
    ours, x = copy.deepcopy(theirs), torch.randn(3, 4)
    backend(ours)(x).sum().backward()
    theirs.middle = lambda h: branch(h) * 2
    theirs(x).sum().backward()
    assert_same(ours.first.weight.grad, theirs.first.weight.grad)
    assert ["autograd" in each for each in backend.warnings] == [True] * (not is_plain)


def with_a_teacher(h):
    with torch.inference_mode():
        teacher = h.cos()
    return h + teacher


def with_a_chosen_kernel(h):
    with sdpa_kernel(SDPBackend.MATH):
        rows = h.i0()[None]
        return nn.functional.scaled_dot_product_attention(rows, rows, rows)[0]


@pytest.mark.parametrize(
    ("middle", "n_warnings"),
    [
        (with_a_teacher, 0),
        (lambda h: torch.vmap(torch.func.grad(lambda row: row.sin().prod()))(h), 1),
        pytest.param(with_a_chosen_kernel, 1, marks=pytest.mark.slow),
    ],
    ids=["inference_mode", "transforms", "sdpa_kernel"],
)
def test_blocks_end_as_they_began(backend, middle, n_warnings):
    theirs, x = Around(middle), torch.randn(3, 4)
    ours = copy.deepcopy(theirs)
    for model in (backend(ours), theirs):
        model(x).square().sum().backward()
    assert_same(ours.first.weight.grad, theirs.first.weight.grad)
    assert len(backend.warnings) == n_warnings
    assert backend.plans
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_write_that_needs_inference_mode(backend):
    @torch.inference_mode()
    def count(total):
        return total.add_(1) * 2

    with torch.inference_mode():
        total = torch.zeros(2)
    assert backend(count)(total).tolist() == [2, 2]
    assert total.tolist() == [1, 1]


def test_a_part_without_inputs(backend):
    def model(x):
        return halves(torch.arange(4.0))[0] * x

    x = torch.randn(4)
    assert_same(backend(model)(x), model(x))
    assert (len(backend.plans), len(backend.warnings)) == (2, 1)


def test_inference(backend, device):
    model, x = Around(lambda h: sum(halves(h))).to(device), torch.randn(3, 4, device=device)
    with torch.no_grad():
        assert_same(backend(model)(x), model(x))
    assert (len(backend.plans), len(backend.warnings)) == (2, 1)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(lambda y: self[0](y.repeat(1, 5)).sin()[:, :4], x, use_reentrant=False)


def test_a_checkpoint_saves_only_its_inputs(backend):
    theirs = Around(Checkpointed(nn.BatchNorm1d(20)))
    ours, x, shapes = copy.deepcopy(theirs), torch.randn(3, 4), []
    compiled = backend(ours)
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: shapes.append(y.shape) or y, lambda y: y):
        compiled(x).square().sum().backward()
    theirs(x).square().sum().backward()
    assert_same(ours.first.weight.grad, theirs.first.weight.grad)
    assert (3, 20) not in shapes


def test_a_graph_of_views_needs_no_plan(backend):
    x = torch.randn(3, 4, requires_grad=True)
    assert backend(lambda y: y.view(2, 6).t())(x)._base is x
    assert (backend.plans, backend.warnings) == ([], [])
