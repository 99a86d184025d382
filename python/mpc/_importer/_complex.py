"""Complex numbers inside of a model, as in rotary embeddings and spectra, computed as their two parts.

A complex tensor itself stays a "missing" expression, so any operator that is not handled here refuses it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import _schemas
from ._fourier import TRANSFORMS
from ._memory import Cell
from ._rules import Unsupported, aten
from ._syntax import Expression, Value, Weight, net, stored
from ._translator import Translator, cells_in, tensors_in

_SHARED = "a write to memory that a complex tensor shares"
# Each takes a complex operand as the pair of its parts, and gives such a pair or a real tensor.
_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: x.unbind(-1),
    aten.complex: lambda real, imaginary: (real.clone(), imaginary.clone()),
    aten.polar: lambda length, angle: (length * angle.cos(), length * angle.sin()),
    aten.add: lambda a, b, alpha=1: [x + alpha * y for x, y in zip(_pair(a), _pair(b), strict=True)],
    aten.sub: lambda a, b, alpha=1: [x - alpha * y for x, y in zip(_pair(a), _pair(b), strict=True)],
    aten.mul: lambda a, b: _product(*_pair(a), *_pair(b)),
    aten.square: lambda z: _product(*z, *z),
    aten.pow: lambda z, exponent: _power(z, exponent),
    aten.matmul: lambda *both: _multilinear(torch.matmul, both),
    aten.mm: lambda *both: _multilinear(torch.mm, both),
    aten.bmm: lambda *both: _multilinear(torch.bmm, both),
    aten.einsum: lambda equation, factors, path=None: _multilinear(partial(torch.einsum, equation), factors),
    aten.cat: lambda pieces, dim=0: _joined(torch.cat, pieces, dim),
    aten.stack: lambda pieces, dim=0: _joined(torch.stack, pieces, dim),
    aten.div: lambda a, b: _quotient(_pair(a), b),
    aten.exp: lambda z: (z[0].exp() * z[1].cos(), z[0].exp() * z[1].sin()),
    aten.angle: lambda z: torch.atan2(*reversed(_flat_at_origin(*z))),
    aten._conj: lambda z: (z[0].clone(), -z[1]),
    aten.abs: lambda z: torch.hypot(*_flat_at_origin(*z)),
    aten.view_as_real: lambda z: torch.stack(z, -1),
    aten.real: lambda z: z[0].clone(),
    aten.imag: lambda z: z[1].clone(),
}
_VIEWS = {aten.view_as_real, aten.real, aten.imag}
# These treat both parts of their first argument alike.
_MOVES = {aten.view, aten.reshape, aten.flatten, aten.unsqueeze, aten.squeeze, aten.expand, aten.transpose}
_MOVES |= {aten.permute, aten.slice, aten.select, aten.index, aten.index_select, aten.clone, aten.contiguous}
_MOVES |= {aten.alias, aten.detach, aten.to, aten.neg, aten.flip, aten.roll, aten.sum, aten.mean}
_MOVES |= {aten.fft_fftshift, aten.fft_ifftshift, aten.unflatten, aten.narrow}
_MOVES |= {aten.t, aten.mT, aten.movedim, aten.repeat}


def _pair(x: Any) -> Any:
    return x if isinstance(x, tuple) else (x, 0) if isinstance(x, torch.Tensor) else (x.real, x.imag)


def _product(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
    return a * c - b * d, a * d + b * c


def _power(z: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent < 1 or exponent % 1:
        raise Unsupported("a complex power must be a positive whole number")
    if exponent == 1:
        return [part.clone() for part in z]
    half = _power(z, exponent // 2)
    square = _product(*half, *half)
    return _product(*square, *z) if exponent % 2 else square


def _multilinear(function: Callable[..., Any], factors: Sequence[Any]) -> tuple[Any, Any]:
    """Of a function that is linear in each of its complex factors."""
    first, *rest = factors
    if not rest:
        return function(first[0]), function(first[1])
    (a, b), (c, d) = (_multilinear(partial(function, part), rest) for part in first)
    return a - d, b + c


def _joined(join: Callable[..., Any], pieces: Sequence[Any], dim: int) -> list[Any]:
    pairs = [x if isinstance(x, tuple) else (x, torch.zeros_like(x)) for x in pieces]
    return [join(parts, dim) for parts in zip(*pairs, strict=True)]


def _quotient(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    a, b = dividend
    if not isinstance(divisor, tuple | complex):
        return a / divisor, b / divisor
    c, d = _pair(divisor)
    real, imaginary = _product(a, b, c, -d)
    return real / (c * c + d * d), imaginary / (c * c + d * d)


def _flat_at_origin(real: Any, imaginary: Any) -> list[Any]:
    """At 0, as in the spectrum of silence, the length and the angle have no gradient."""
    is_zero = (real == 0) & (imaginary == 0)
    return [torch.where(is_zero, part.detach(), part) for part in (real, imaginary)]


class _Complex(Cell):
    def __init__(self, like: Any, parts: Sequence[Cell], reason: str) -> None:
        super().__init__(Value(Expression("missing", reason), like))
        self.parts = tuple(parts)


class _Copy:
    """What is a view in PyTorch. It is right only while neither it nor its base is written to."""

    def shares_memory(self) -> bool:
        return True

    def take(self, base: Value) -> Value:
        return Value(Expression("missing", _SHARED), base.meta)

    def put(self, base: Value, part: Value) -> Value:
        raise Unsupported(_SHARED)


def constant(tensor: Any, like: Any, reason: str) -> Cell:
    """`reason` is the error for a use that needs the tensor as a whole."""
    whole = tensor.detach().resolve_conj()
    parts = [each.clone() for each in (whole.real, whole.imag)]
    return _Complex(like, [Cell(Value(stored(Weight("", x, "constant")), x)) for x in parts], reason)


def was_refused(cell: Cell) -> bool:
    return cell.value.dtype.is_complex and not isinstance(cell, _Complex)


def real_parts(cell: Cell) -> Sequence[Cell]:
    return cell.parts if isinstance(cell, _Complex) else [cell]


def _real_form(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return argument.to_real()
    return argument.parts if isinstance(argument, _Complex) else argument


def _transformed(translator: Translator, operator: Any, named: Mapping[str, Any], result: Any) -> Cell:
    given, *options = named.values()
    parts = real_parts(given)
    dtype = result.dtype.to_real()
    x = translator.record(lambda *parts: torch.stack(parts, -1).to(dtype), parts, {}).read()
    y = TRANSFORMS[operator.overloadpacket](x, *pytree.tree_map_only(Cell, Cell.read, options))
    if not result.is_complex():
        whole: Cell = translator.cells(result, [net.reshape(y, list(result.shape))])
        return whole
    with translator.faking():
        likes = [torch.empty(result.shape, dtype=dtype) for _ in range(2)]
    reason = f"{operator.overloadpacket}: mpc has no {result.dtype}"
    return _Complex(result, translator.cells(likes, [y[..., 0], y[..., 1]]), reason)


def translate(
    translator: Translator, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any
) -> Cell | None:
    """None for an operator that is not one of these, or that has nothing to do with complex numbers."""
    packet = getattr(operator, "overloadpacket", None)
    given = [each for each in cells_in((arguments, keywords)) if each.value.dtype.is_complex]
    if not any(packet in table for table in (_FORMULAS, _MOVES, TRANSFORMS)) or "out" in keywords:
        if given and any(each.is_complex() for each in tensors_in(result)):
            raise Unsupported("mpc has it only for real numbers, and not for complex ones")
        return None
    if any(map(was_refused, given)):
        raise Unsupported("mpc cannot compute its complex operand")
    if packet in TRANSFORMS:
        return _transformed(translator, operator, _schemas.by_name(operator, arguments, keywords), result)
    if not given and not (packet in _FORMULAS and result.is_complex()):
        return None
    if packet in _MOVES and (
        given != [arguments[0]] or not result.is_complex() or operator is aten.view.dtype
    ):
        return None

    def compute(*operands: Any, **options: Any) -> Any:
        if packet in _MOVES:
            parts = [operator(part, *operands[1:], **options) for part in operands[0]]
        else:
            parts = _FORMULAS[packet](*operands, **options)
        if not result.is_complex():
            return parts
        return [part.to(result.dtype.to_real()).expand(result.shape) for part in parts]

    cells = translator.record(compute, *pytree.tree_map(_real_form, (tuple(arguments), dict(keywords))))
    if packet is aten._conj:
        cells = [Cell(each.read(), arguments[0].parts[0], _Copy()) for each in cells]
    if result.is_complex():
        return _Complex(result, cells, f"{packet}: mpc has no {result.dtype}")
    value = Value(cells.read(), result)
    return Cell(value, arguments[0].parts[0], _Copy()) if packet in _VIEWS else Cell(value)
