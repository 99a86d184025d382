"""Complex numbers between a module's real inputs and its real outputs."""

import pytest
import torch
from torch import nn

import mpc
from torch_checks import assert_same

pytestmark = pytest.mark.usefixtures("package")


class Rotary(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.project, self.finish = nn.Linear(4, 4), finish
        self.turns = torch.polar(torch.ones(5, 2), torch.randn(5, 2))

    def forward(self, x):
        pairs = self.project(x).unflatten(-1, (2, 2))
        turns = self.turns.to(x.device)[1:4].view(1, 3, 2)
        return self.finish(pairs, torch.view_as_complex(pairs), turns)


def rotated(pairs, z, turns):
    other = torch.polar(pairs[..., 0].abs(), pairs[..., 1]) - torch.complex(pairs[..., 1], pairs[..., 0])
    mixed = (-other.conj() * (2 + 1j) + pairs[..., 0]).transpose(0, 1)
    return torch.view_as_real(z * turns).flatten(2), mixed.real, mixed.imag, (z + 1).abs()


def test_a_rotary_embedding():
    model, x = Rotary(rotated), torch.randn(2, 3, 4)
    plan = mpc.compile(model, x, precision="fp32", tune="off", set={"batch": [2, 4]})
    for given in (x, torch.randn(4, 3, 4)):
        for actual, expected in zip(plan(given), model(given), strict=True):
            assert_same(actual, expected.detach())


def test_its_gradients():
    model, x = Rotary(rotated), torch.randn(2, 3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1)

    def loss(results):
        return sum(each.sin().mean() for each in results)

    plan = mpc.compile(model, x, optimizer=optimizer, loss=loss, precision="fp32", tune="off")
    plan.step(x)
    loss(model(x)).backward()
    optimizer.step()
    assert_same(torch.from_numpy(plan.state_dict()["project.weight"]), model.project.weight.detach())


@pytest.mark.parametrize(
    "finish",
    [
        lambda _, z, turns: z * turns,
        lambda _, z, __: z.to(torch.bool),
        lambda _, z, turns: (z.mul_(turns), z.real)[1],
        lambda _, z, __: (z.imag.zero_(), z.abs())[1],
        lambda pairs, z, _: (z.imag, pairs.mul_(2))[0],
    ],
)
def test_a_complex_result_or_a_write_is_refused(finish):
    with pytest.raises(mpc.Error, match="complex"):
        mpc.compile(Rotary(finish), torch.randn(2, 3, 4))


def test_only_the_operator_without_a_complex_form_is_named():
    model = Rotary(lambda _, z, __: torch.fft.irfft(z.sqrt() * 2))
    with pytest.raises(mpc.Error, match="only for real numbers") as refusal:
        mpc.compile(model, torch.randn(2, 3, 4))
    assert refusal.value.operators == ["aten.sqrt"]
