"""torch.compile's dynamic shapes: few plans for many sizes, with and without gradients."""

import copy

import pytest
import torch
from torch import nn

from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]


class Mixer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        y = super().forward(x)
        return (y.softmax(1) * x.flip(1) + y.mean(1, True)).transpose(0, 1)


def test_lengths_share_a_plan_until_they_outgrow_it(backend, device):
    model = Mixer().to(device)
    compiled = backend(model)
    for length, plans in [(5, 1), (7, 2), (2, 2), (64, 2), (33, 2), (65, 3), (200, 3), (9, 3)]:
        x = torch.randn(2, length, 4, device=device)
        model.bias += 1
        y = compiled(x)
        assert_same(y, model(x))
        assert (len(backend.plans), y.stride()) == (plans, model(x).stride())
    assert (backend.runs, backend.warnings) == (8, [])


@pytest.mark.slow
def test_two_modules_of_one_class_at_the_default_precision(backend, device):
    models = [Mixer().to(device) for _ in range(2)]
    compiled = [torch.compile(each, backend="mpc", dynamic=True, options={"tune": "off"}) for each in models]
    for which, length in [(0, 5), (1, 9), (0, 12), (1, 3)]:
        x = torch.randn(2, length, 4, device=device)
        assert_same(compiled[which](x), models[which](x), "auto")
    assert (len(backend.plans), backend.runs, backend.warnings) == (2, 4, [])


@pytest.mark.slow
def test_a_marked_range_is_one_plan(backend):
    compiled = backend(model := Mixer())
    for length in (3, 300, 77):
        x = torch.randn(2, length, 4)
        torch._dynamo.mark_dynamic(x, 1, min=2, max=300)
        assert_same(compiled(x), model(x))
    assert (len(backend.plans), backend.runs, backend.warnings) == (1, 3, [])


@pytest.mark.slow
def test_numbers_views_and_gaps(backend):
    def function(x, count, factor):
        y = x.exp() * factor + count
        return y, y[-1], x[1:], x.shape[0] + 1

    compiled = backend(function, dynamic=True)
    for rows, count, factor in [(3, 2, 0.5), (5, 2, 0.5), (6, 7, 0.25), (9, 30, 0.5), (4, 11, 1.5)]:
        x = torch.randn(rows, 20)[:, :10]
        outputs = y, last, rest, _ = compiled(x, count, factor)
        torch.testing.assert_close(outputs, function(x, count, factor))
        assert (last.data_ptr(), rest.data_ptr()) == (y[-1].data_ptr(), x[1].data_ptr())
    assert (len(backend.plans), backend.runs, backend.warnings) == (2, 5, [])


@pytest.mark.slow
def test_a_graph_that_takes_no_range_gets_a_plan_for_each_shape(backend, monkeypatch):
    from mpc._importer._rules import RULES
    from mpc._importer._syntax import net

    monkeypatch.setitem(RULES, torch.ops.aten.expm1.default, lambda _, x: net.expm1(x[: int(x.shape[0])]))
    compiled = backend(lambda x: x.expm1(), dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in (3, 4, 3, 5):
            x = torch.randn(size)
            assert_same(compiled(x), x.expm1())
    (warning,) = backend.warnings
    assert ("more than 2 shapes" in warning, len(backend.plans), backend.runs) == (True, 2, 3)


@pytest.mark.slow
def test_the_parts_around_an_operator_that_mpc_lacks(backend):
    def function(x):
        return torch.special.zeta(x[::2].exp() + 1, 1)[::2].cos()

    compiled = backend(function, dynamic=True)
    for size in (9, 20, 31, 12):
        x = torch.rand(size)
        assert_same(compiled(x), function(x))
    assert (len(backend.plans), backend.runs) == (2, 8)


@pytest.mark.slow
def test_large_work_is_padded_to_less_than_twice_and_a_last_batch_not_at_all(backend, monkeypatch):
    monkeypatch.setattr("mpc._spans._SMALL", 0)
    for axis, sizes, largest in [(1, [20, 21, 30, 6, 5], [20, 32, 8]), (0, [6, 3, 6, 5, 7], [6, 3, 6, 8])]:
        torch.compiler.reset()
        compiled, backend.plans = backend(lambda x: x.softmax(0).softmax(1)), []
        for size in sizes:
            x = torch.randn(size, 2).transpose(0, axis).contiguous()
            assert_same(compiled(x), x.softmax(0).softmax(1))
        assert [plan().inputs[0].shape[axis] for plan in backend.plans] == largest


@pytest.mark.parametrize("dynamic", [pytest.param(None, marks=pytest.mark.slow), True])
def test_gradients(backend, device, dynamic):
    ours = Mixer().to(device)
    theirs, compiled = copy.deepcopy(ours), backend(ours, dynamic=dynamic)

    def gradients(run, model, inputs):
        inputs = [x.clone().requires_grad_() for x in inputs]
        return torch.autograd.grad(sum(run(x).sin().sum() for x in inputs), [*inputs, *model.parameters()])

    for lengths in [(5,), (9, 3), (40,), (2, 17)]:
        inputs = [torch.randn(3, length, 4, device=device) for length in lengths]
        with torch.enable_grad():
            for pair in zip(
                gradients(compiled, ours, inputs), gradients(theirs, theirs, inputs), strict=True
            ):
                assert_same(*pair)
    assert (len(backend.plans), backend.warnings) == (1 if dynamic else 2, [])
