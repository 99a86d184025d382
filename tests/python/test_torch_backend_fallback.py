"""The graphs that the torch.compile backend leaves to PyTorch, each with a warning."""

import pytest
import torch
from torch import nn

from torch_checks import assert_same

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package", "inference")]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.special.zeta(x.abs() + 2, 1), "special_zeta"),
        pytest.param(lambda x: torch.rand_like(x), "random numbers", marks=pytest.mark.slow),
        (lambda x: x * torch.empty_like(x).bernoulli_(0.5), "random numbers"),
    ],
    ids=["operator", "random", "filled"],
)
def test_graphs_that_are_left_to_pytorch(backend, function, reason):
    compiled, x = backend(function), torch.randn(8)
    pattern = f"(?s)^mpc leaves (part of )?a graph to PyTorch.*({reason})"
    with pytest.warns(UserWarning, match=pattern) as caught:  # noqa: PT031
        for seed in range(2):
            ours, theirs = x.clone(), x.clone()
            torch.manual_seed(seed)
            y = compiled(ours)
            torch.manual_seed(seed)
            assert torch.equal(y, function(theirs))
            assert torch.equal(ours, theirs)
    assert sum("mpc" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    "number",
    [lambda x: x.argmax().item(), lambda x: (x[0] > 2).item(), lambda x: x.long().tolist()],
    ids=["integer", "bool", "list"],
)
def test_numbers_read_from_tensors_are_never_stale(backend, number):
    compiled = backend(lambda x: (x + 1, number(x)), fullgraph=True)
    for x in torch.tensor([[1.0, 2, 3], [3, 2, 1]]):
        assert compiled(x)[1] == number(x)
    (warning,) = backend.warnings
    assert "cannot compile item" in warning


def test_an_index_in_the_branch_not_taken_is_no_error(backend, device):
    table = torch.randn(5, 4, device=device)

    def guarded(ids):
        known = ((ids >= 0) & (ids < 5)).all()
        branches = (lambda: nn.functional.embedding(ids, table), lambda: table.new_zeros(2, 4))
        return torch.cond(known, *branches)

    compiled = backend(guarded)
    for ids, expected in [([1, 2], table[1:3]), ([1, -1], 0 * table[:2]), ([1, 5], 0 * table[:2])]:
        assert torch.equal(compiled(torch.tensor(ids, device=device)), expected)
    assert (backend.runs, backend.warnings) == (3, [])


def test_a_plan_that_disagrees_with_pytorch_is_dropped(backend, monkeypatch):
    from mpc._importer._rules import RULES

    monkeypatch.setitem(RULES, torch.ops.aten.expm1.default, lambda call, x: -x)
    compiled = backend(lambda x: x.expm1())
    for x in torch.randn(2, 8):
        assert_same(compiled(x), x.expm1())
    (warning,) = backend.warnings
    assert "away from PyTorch's" in warning
