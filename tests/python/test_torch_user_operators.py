"""PyTorch operators that a user defines as blocks."""

import pytest
import torch
from torch import nn

import mpc as package

BLOCKS = """
block `tests.snake`(x: tensor, weight: tensor, eps: number, halves = false) {
  y = x + sin(weight * x) ** 2 / (weight + eps)
  return y / 2 if halves else y, sum(y, -1)
}
block `tests.shorter`(x) { return x }
"""


@torch.library.custom_op("tests::snake", mutates_args=())
def snake(x: torch.Tensor, w: torch.Tensor, eps: float = 0.5, *, halves: bool = False) -> list[torch.Tensor]:
    return plain_snake(x, w, eps, halves=halves)


@snake.register_fake
def plain_snake(x, w, eps=0.5, *, halves=False):
    y = x + (w * x).sin() ** 2 / (w + eps)
    return [y / 2 if halves else y, y.sum(-1)]


@torch.library.custom_op("tests::shorter", mutates_args=())
def shorter(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


shorter.register_fake(lambda x: x[1:].clone())


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.linspace(1, 2, 5)), function

    def forward(self, x):
        return self.function(x, self.weight)


def both(x, weight, operator=snake):
    y, total = operator(x, weight, halves=True)
    return y + total[:, None]


def test_a_custom_operator_as_a_block(tmp_path):
    x, model, path = torch.randn(3, 5), Model(both), tmp_path / "ops.net"
    with pytest.raises(package.Error, match=r"(?s)tests\.snake.*mpc\.define_operators"):
        package.compile(model, x, target="host")
    path.write_text(BLOCKS)
    package.define_operators(path)
    torch.testing.assert_close(package.compile(model, x, target="host", precision="fp32")(x), model(x))

    step = package.compile(
        Model(lambda *a: both(*a).sum()), x, target="host", optimizer="sgd(lr=1)", precision="fp32"
    )
    step.step(x)
    both(x, model.weight, plain_snake).sum().backward()
    torch.testing.assert_close(torch.as_tensor(step.state_dict()["weight"]), model.weight - model.weight.grad)

    with pytest.raises(
        package.Error, match=r"tests.shorter gives f32\[3, 5\], but PyTorch the shape \[2, 5\]"
    ):
        package.compile(Model(lambda x, _: shorter(x)), x, target="host")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("block f(x) { return x }", "defines no operator"),
        ("block `tests.absent`(x)", "no operator tests::absent"),
    ],
)
def test_a_file_that_names_no_operator(tmp_path, text, message):
    (tmp_path / "ops.net").write_text(text)
    with pytest.raises(package.Error, match=message):
        package.define_operators(tmp_path / "ops.net")


def test_torch_compile_takes_the_blocks(tmp_path, backend, inference):
    (tmp_path / "ops.net").write_text(BLOCKS)
    package.define_operators(tmp_path / "ops.net")
    x, model = torch.randn(3, 5), Model(both)
    torch.testing.assert_close(backend(model)(x), model(x))
    assert (backend.runs > 0, backend.warnings) == (True, [])
