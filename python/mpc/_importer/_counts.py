"""Sizes that depend on the data, as after `x[mask]`, `nonzero` or `nms`.

PyTorch traces such a size as an unbacked symbol. Here a tensor has its capacity in that place, and the
compiler keeps the count. So each operator is run again on fake tensors of the capacities' shapes.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from . import _schemas
from ._memory import Cell
from ._rules import Unsupported, aten
from ._syntax import Expression, Value, net
from ._translator import Translator, cells_in, tensors_in

_NO_END = 2**63 - 1
_FIXED_SIZE = "give it a fixed size first, by padding it or with torch.where"
# Where an operator's result lacks a size that an operand has, its translation may have used the capacity as a
# number. These do not.
_REDUCING = {aten.sum, aten.prod, aten.mean, aten.var, aten.std, aten.amax, aten.amin, aten.max, aten.min}
_REDUCING |= {
    aten.any,
    aten.all,
    aten.argmax,
    aten.argmin,
    aten.logsumexp,
    aten.linalg_vector_norm,
    aten.topk,
}
_REDUCING |= {
    aten.matmul,
    aten.mm,
    aten.bmm,
    aten.mv,
    aten.dot,
    aten.einsum,
    aten.linear,
    aten.cat,
    aten.concat,
}
_REDUCING |= {aten.index, aten.index_select, aten.gather, aten.select, aten.embedding, aten.expand_as}
_REDUCING |= {aten.index_put, aten.index_add, aten.index_copy, aten.index_fill, aten.masked_scatter}
_REDUCING |= {aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.copy, aten.to, aten.type_as}
_REDUCING |= {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.cross_entropy_loss}
_REDUCING |= {aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss}
_REDUCING |= {aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits}
_RESHAPES = {aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.view_as, aten.reshape_as}
_ARITHMETIC: dict[Any, Callable[..., Any]] = {torch.sym_min: net.minimum, torch.sym_max: net.maximum}
_ARITHMETIC |= {
    each: each for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg)
}


class Size(Cell):
    """A number that follows from counts, with its values where they are all 0 and all at their capacity."""

    def __init__(self, expression: Expression, symbol: Any, empty: Any, full: Any) -> None:
        super().__init__(Value(expression, torch.empty((), dtype=torch.int64, device="meta")))
        self.symbol, self.empty, self.full = symbol, empty, full

    @property
    def capacity(self) -> Any:
        return _roomy(torch.sym_max(self.empty, self.full))


def _roomy(capacity: Any) -> Any:
    """A capacity is never 1, which would broadcast."""
    return torch.sym_max(capacity, 2)


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(free_unbacked_symbols(size))


def _symbols(tree: Any) -> set[Any]:
    return {
        symbol
        for x in tensors_in(tree)
        for size in x.shape
        if _varies(size)
        for symbol in free_unbacked_symbols(size)
    }


def number(target: Any, arguments: Sequence[Any], result: Any) -> Size | None:
    """The size that a node reads from a tensor or computes from others, or None."""
    if target in (aten.sym_size.int, aten.sym_numel.default):
        x, dims = arguments[0].read(), arguments[1:]
        return Size(net.count_of(x, *dims), result, 0, x.shape[dims[0]] if dims else math.prod(x.shape))
    if target not in _ARITHMETIC or not all(isinstance(x, Size | int | torch.SymInt) for x in arguments):
        return None
    empty, full = (target(*(getattr(x, end, x) for x in arguments)) for end in ("empty", "full"))
    return Size(
        _ARITHMETIC[target](*(x.read() if isinstance(x, Size) else x for x in arguments)), result, empty, full
    )


def _at_run_time(bound: Any) -> Any:
    return bound.read() if isinstance(bound, Cell) else bound


@dataclass
class _Between:
    """A slice whose bounds or whose base's size depend on the data."""

    like: Any
    dim: int
    start: Any
    stop: Any
    step: int

    def shares_memory(self) -> bool:
        return True

    def take(self, base: Value) -> Value:
        return Value(
            net.between(base, self.dim, self.start, self.stop, self.step, self.like.shape[self.dim]),
            self.like,
        )

    def put(self, base: Value, part: Value) -> Value:
        places = net.counted(
            net.arange(base.shape[self.dim]), 0, net.count_of(base, self.dim) + net.tensor(0)
        )
        places = net.between(places, 0, self.start, self.stop, self.step, self.like.shape[self.dim])
        return Value(net.index_put(base, [*[None] * self.dim, places], part), base.meta)


@dataclass
class Counting:
    """One node of the graph. `traced` has its arguments as PyTorch saw them, and `result` its results."""

    translator: Translator
    target: Any
    traced: tuple[Sequence[Any], Mapping[str, Any]]
    result: Any
    places: dict[Expression, Cell]  # of each mask's true elements, so that all that it selects has one count

    def applies(self, given: Any) -> bool:
        return bool(_symbols(self.result)) or self._has_counts(given)

    def _has_counts(self, given: Any) -> bool:
        return bool(_symbols(self.traced)) or any(isinstance(x, Size) for x in cells_in(given))

    def _like(self, shape: Sequence[Any], dtype: Any) -> Any:
        with self.translator.faking():
            return torch.empty(shape, dtype=dtype)

    def _cell(self, expression: Expression, shape: Sequence[Any], dtype: Any = torch.int64) -> Cell:
        cell: Cell = self.translator.cells(self._like(shape, dtype), [expression])
        return cell

    def _capacity(self, most: Any, size: Any) -> Any:
        """`torch._check(n <= limit)` lowers it."""
        if isinstance(size, torch.SymInt):
            limit = size.node.shape_env.bound_sympy(size.node.expr).upper
            most = torch.sym_min(most, int(limit)) if limit < 2**31 else most
        return most

    def _nonzero(self, x: Cell, size: Any = None) -> Cell:
        mask = x.read()
        capacity = self._capacity(math.prod(mask.shape), size)
        if mask.source not in self.places:
            self.places[mask.source] = self._cell(net.nonzero(mask, capacity), [_roomy(capacity), mask.ndim])
        return Cell(self.places[mask.source].value)

    def _columns(self, x: Cell, size: Any = None) -> list[Cell]:
        return list(self.translator.record(lambda places: places.unbind(1), [self._nonzero(x, size)], {}))

    def _index(self, x: Cell, indices: Sequence[Cell | None]) -> Any:
        sizes = [
            size
            for size in self.result.shape
            if _varies(size) and not free_unbacked_symbols(size) <= _symbols(self.traced)
        ]
        places: list[Cell | None] = []
        for each in indices:
            is_mask = each is not None and each.value.dtype in (torch.bool, torch.uint8)
            places += self._columns(each, *sizes[:1]) if each and is_mask else [each]
        return self.translator.record(aten.index.Tensor, [x, places], {})

    def _nms(self, boxes: Cell, scores: Cell, threshold: float, groups: Cell | None = None) -> Cell:
        kept = net.nms(boxes.read(), scores.read(), threshold, groups and groups.read())
        return self._cell(kept, [_roomy(scores.value.shape[0])])

    def _slice(self, x: Cell, dim: int, start: Any, stop: Any, step: int) -> Cell:
        shape, dim = list(x.value.shape), dim % x.value.ndim
        start, stop = 0 if start is None else start, shape[dim] if stop is None else stop
        if isinstance(start, int) and start < 0:
            shape[dim] = torch.sym_min(shape[dim], -start)
        if stop.empty >= 0 if isinstance(stop, Size) else isinstance(stop, int) and stop >= 0:
            shape[dim] = torch.sym_min(shape[dim], stop.capacity if isinstance(stop, Size) else stop)
        shape[dim] = _roomy((shape[dim] + step - 1) // step)
        view = _Between(self._like(shape, x.value.dtype), dim, _at_run_time(start), _at_run_time(stop), step)
        return Cell(self._cell(view.take(x.read()), shape, x.value.dtype).value, x, view)

    def _pad(self, x: Cell, amounts: Sequence[Any], value: Any) -> Cell:
        """Behind the entries, up to a fixed size."""
        padded, shape = x.read(), list(x.value.shape)
        expression: Expression = padded
        for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            if isinstance(before, Cell) or (isinstance(after, Cell) and _varies(self.result.shape[-back])):
                raise Unsupported("an amount that depends on the data must fill the end up to a fixed size")
            if isinstance(after, Cell):
                expression = net.uncounted(expression, value or 0, -back)
                after = int(self.result.shape[-back]) - shape[-back] - before
            expression = net.pad(expression, [0, 0] * (back - 1) + [before, after], value=value or 0)
            shape[-back] += before + after
        return self._cell(expression, shape, padded.dtype)

    def _selection(self, named: Mapping[str, Any]) -> Any:
        """None for an operator that makes no new count."""
        packet, given = self.target.overloadpacket, list(named.values())
        if packet in (aten.nonzero, aten.argwhere):
            return self._nonzero(given[0], self.result.shape[0])
        if packet is aten.nonzero_numpy or self.target is aten.where.default:
            return self._columns(given[0], self.result[0].shape[0])
        if packet is aten.masked_select:
            x, mask = self.translator.record(
                lambda *both: [each.flatten() for each in torch.broadcast_tensors(*both)], given, {}
            )
            # PyTorch's bound is the operand's size, which is too low if that is broadcast.
            is_whole = statically_known_true(x.value.shape[0] == math.prod(given[0].value.shape))
            places = self._columns(mask, self.result.shape[0] if is_whole else None)
            return self.translator.record(aten.index.Tensor, [x, places], {})
        if self.target is aten.index.Tensor:
            return self._index(*given)
        if str(packet) in ("torchvision.nms", "mpc_importer.nms"):
            return self._nms(*given)
        if self.target is aten.slice.Tensor and (
            _varies(self.traced[0][0].shape[named["dim"]]) or cells_in(given[1:])
        ):
            return self._slice(*given)
        if self.target is aten.narrow.default and (
            _varies(self.traced[0][0].shape[named["dim"]]) or cells_in(given[1:])
        ):
            if named["start"] != 0:
                raise Unsupported("with a size that depends on the data it must start at 0; use a slice")
            return self._slice(given[0], named["dim"], 0, named["length"], 1)
        if (
            packet in (aten.pad, aten.constant_pad_nd)
            and cells_in(given[1])
            and named.get("mode", "constant") == "constant"
        ):
            return self._pad(given[0], given[1], named["value"])
        return None

    def _check(self) -> None:
        target = _schemas.functional_form(self.target) if _schemas.written(self.target) else self.target
        packet = (target or self.target).overloadpacket
        if packet in _RESHAPES:
            before, after = (
                [math.prod(x.shape[:axis]) for axis, size in enumerate(x.shape) if _varies(size)]
                for x in (self.traced[0][0], self.result)
            )
            if not all(statically_known_true(a == b) for a, b in zip(before[:1], after, strict=False)):
                raise Unsupported(
                    f"it moves a size that depends on the data behind another axis; {_FIXED_SIZE}"
                )
        elif packet not in _REDUCING and not _symbols(self.traced) <= _symbols(self.result):
            raise Unsupported(f"it works along an axis whose size depends on the data; {_FIXED_SIZE}")

    def _count_results(self, cells: Any, sizes: Sequence[Size]) -> None:
        for cell, like in zip(cells_in(cells), tensors_in(self.result), strict=True):
            for axis, traced in enumerate(like.shape):
                size = next(
                    (x for x in sizes if _varies(traced) and statically_known_true(x.symbol == traced)), None
                )
                if size:
                    counted = net.counted(cell.read(), axis, size.read())
                    cell.value = self.translator.cells(cell.value.meta, [counted]).value
                elif _varies(traced) and not _symbols(self.traced):
                    raise Unsupported(f"the shape of its result depends on the data; {_FIXED_SIZE}")

    def translate(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        named, packet = _schemas.by_name(self.target, arguments, keywords), self.target.overloadpacket
        if (cells := self._selection(named)) is not None:
            return cells
        if torch.Tag.dynamic_output_shape in self.target.tags or (
            _symbols(self.result) and not self._has_counts((arguments, keywords))
        ):
            raise Unsupported(f"the shape of its result depends on the data; {_FIXED_SIZE}")
        self._check()
        arguments = list(arguments)
        if packet is aten.select and _varies(self.traced[0][0].shape[named["dim"]]) and named["index"] < 0:
            arguments[0], arguments[2] = self._slice(arguments[0], named["dim"], named["index"], None, 1), 0
        if packet in (aten.index_put, aten.index_put_, aten.masked_scatter, aten.masked_scatter_):
            arguments[2] = Cell(Value(net.uncounted(arguments[2].read()), arguments[2].value.meta))
        sizes = [
            x for each in arguments if isinstance(each, list | tuple) for x in each if isinstance(x, Size)
        ]
        if packet in (aten.arange, aten.topk):
            sizes = [x for x in arguments if isinstance(x, Size)]
        arguments = pytree.tree_map_only(Size, lambda x: x.capacity if x in sizes else x, arguments)
        cells = self.translator.record(self.target, arguments, keywords)
        if not _schemas.written(self.target):
            self._count_results(cells, sizes)
        return cells
