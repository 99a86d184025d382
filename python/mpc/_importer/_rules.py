"""The tables that say how each ATen operator is translated. The files in operators/ fill them.

A rule gives .net expressions. It takes a `Call` and then all of the schema's arguments, with a `Value` for
each tensor, and must give PyTorch's type and shape. A decomposition is written in PyTorch's own terms, and
takes the arguments as they were given. Either may return NotImplemented, and PyTorch's own decomposition
is tried next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

from .._native import Error
from ._syntax import Expression, Value, Weight, net, stored

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


class Unsupported(Error):  # noqa: N818
    """From a rule, the reason why it refuses its arguments. From `translate`, all such refusals together."""

    def __init__(self, message: str = "", reasons: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.reasons = list(reasons)
        self.operators = list(dict.fromkeys(reason.partition(":")[0] for reason in reasons))


def _overloads(operators: Sequence[Any]) -> Iterator[Any]:
    """A packet stands for its overloads but the out= forms, which the translator derives from the others.
    Another library's operator is given by name, since it exists only once that library is imported."""
    for operator in operators:
        if isinstance(operator, str | torch._ops.OpOverload):
            yield operator
        else:
            overloads = (getattr(operator, name) for name in operator.overloads())
            yield from (each for each in overloads if not any(x.is_out for x in each._schema.arguments))


def _register(
    table: dict[Any, Callable[..., Any]], operators: Sequence[Any]
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        table.update(dict.fromkeys(_overloads(operators), function))
        return function

    return add


def rule(*operators: Any) -> Callable[[Function], Function]:
    return _register(RULES, operators)


def decomposition(*operators: Any) -> Callable[[Function], Function]:
    return _register(DECOMPOSITIONS, operators)


def _wrapped(number: int, dtype: Any) -> int:
    limits = torch.iinfo(dtype)
    return int((number - limits.min) % 2**limits.bits + limits.min)


@dataclass
class Call:
    """One use of an operator."""

    operator: Any
    result: Any  # fake tensors
    training: bool  # whether the text is for a training step
    weights: Mapping[str, Value]  # the model's, by name
    writes: list[tuple[Value, Expression]] = field(default_factory=list)

    @property
    def _first(self) -> Any:
        return pytree.tree_leaves(self.result)[0]

    @property
    def shape(self) -> list[Any]:
        """Of the first result."""
        return list(self._first.shape)

    @property
    def dtype(self) -> Any:
        return self._first.dtype

    def cast(self, x: Any, dtype: Any = None) -> Any:
        """By default to the result's type. A number stays one, with the value that it has in that type."""
        dtype = dtype or self.dtype
        if isinstance(x, Expression):
            return x if isinstance(x, Value) and x.dtype == dtype else net.cast(x, dtype)
        if not isinstance(x, int | float):
            return x
        if dtype.is_floating_point:
            return int(x) if isinstance(x, bool) else x
        return bool(x) if dtype == torch.bool else _wrapped(int(x), dtype)

    def tensor(self, x: Any, dtype: Any = None) -> Any:
        """As `cast`, but a number becomes a tensor."""
        x = self.cast(x, dtype)
        return x if isinstance(x, Expression) else net.tensor(x, dtype or self.dtype)

    def constant(self, values: Any) -> Value:
        """From a real tensor or an array."""
        tensor = torch.as_tensor(values)
        return Value(stored(Weight("", tensor, "constant")), tensor)

    def write(self, argument: Value, new: Expression) -> None:
        """For an operator that changes an argument although its schema does not say so."""
        self.writes.append((argument, new))

    def require_training(self) -> None:
        if not self.training:
            raise Unsupported("it draws random numbers, which only a training step can")
