"""Finds the masks and indices that have one value throughout, and drops the work that they make needless.

transformers, for one, joins its padding mask [B, 1, 1, T] with `arange(S)[:, None] >= 0`. Only without
that does attention see a mask that is the same for every query. Floats are left to the compiler, which
folds them exactly. A tensor with a symbolic size cannot be computed, so it is followed from its `arange`.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.utils import _pytree as pytree

from ._rules import aten
from ._syntax import Expression, Value, net, spread

_MAX_ELEMENTS = 1 << 16
# These only choose among the elements of their first argument.
_MOVES = {
    aten.expand,
    aten.expand_as,
    aten.view,
    aten.reshape,
    aten.unsqueeze,
    aten.slice,
    aten.select,
    aten.gather,
}
_RESHAPES = {aten.view, aten.reshape, aten.unsqueeze, aten.alias}
_ONES = {aten.ones, aten.new_ones, aten.ones_like}
_CONJUNCTIONS = {aten.logical_and, aten.bitwise_and, aten.__and__}
_UNDEFINED = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}


def _is_small_and_whole(tensor: Any) -> bool:
    is_static = all(isinstance(size, int) for size in tensor.shape)
    return is_static and not tensor.is_floating_point() and 0 < tensor.numel() <= _MAX_ELEMENTS


def _only_value(tensor: Any) -> int | None:
    return tensor.max().item() if tensor.min() == tensor.max() else None


def _long_axes(x: Value) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if not statically_known_true(size == 1)]


def _counts_up(packet: Any, arguments: Sequence[Any], result: Value, counting: set[Expression]) -> bool:
    """Whether the result is 0, 1, 2 and so on, along its only long axis."""
    if result.dtype != torch.int64 or len(_long_axes(result)) > 1:
        return False
    if packet is aten.arange:
        return len(arguments) == 1
    first, *rest = arguments or [None]
    if not (isinstance(first, Value) and first.source in counting):
        return False
    is_whole = packet is aten.slice and all(
        statically_known_true(a == b) for a, b in zip(first.shape, result.shape, strict=True)
    )
    return packet in _RESHAPES or is_whole or (packet is aten.add and type(rest[0]) is int and rest[0] == 0)


def _takes_all(x: Value, indices: Sequence[Value], result: Value) -> bool:
    """Whether indices that count up take every element once, in order."""
    if len(indices) != x.ndim or any(each.ndim != result.ndim for each in indices):
        return False
    axes = [axis for each in indices for axis in _long_axes(each)]
    pairs = zip(indices, x.shape, strict=True)
    return axes == sorted(set(axes)) and all(statically_known_true(i.meta.numel() == n) for i, n in pairs)


class Constants:
    def __init__(self) -> None:
        self._counting: set[Expression] = set()
        self._tensors: dict[Expression, Any] = {}
        self._uniform: dict[Expression, int | None] = {}

    def __contains__(self, expression: Expression) -> bool:
        return expression in self._tensors

    def add(self, expression: Expression, tensor: Any) -> None:
        if _is_small_and_whole(tensor):
            self._tensors[expression] = tensor.cpu()
            self._uniform[expression] = _only_value(self._tensors[expression])

    def _value_of(self, x: Any) -> int | None:
        return self._uniform.get(x.source) if isinstance(x, Value) else None

    def _are_counting(self, values: Sequence[Any]) -> bool:
        return all(isinstance(x, Value) and x.source in self._counting for x in values)

    def _evaluate(self, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        def real(x: Any) -> Any:
            return (
                self._tensors[x.source]
                if isinstance(x, Value)
                else "cpu"
                if isinstance(x, torch.device)
                else x
            )

        leaves = pytree.tree_leaves((arguments, keywords))
        if not all(
            x.source in self._tensors if isinstance(x, Value) else not hasattr(x, "node") for x in leaves
        ):
            return None
        if operator.overloadpacket in _UNDEFINED or torch.Tag.nondeterministic_seeded in operator.tags:
            return None
        with contextlib.suppress(RuntimeError, IndexError):  # the plan reports that, if it is used
            return operator(*pytree.tree_map(real, arguments), **pytree.tree_map(real, keywords))
        return None

    def simplified(
        self, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Value
    ) -> Expression | None:
        """A cheaper expression for the result of an operator that changes nothing, if there is one."""
        packet, values = operator.overloadpacket, [self._value_of(each) for each in arguments]
        tensor = self._evaluate(operator, arguments, keywords) if _is_small_and_whole(result.meta) else None
        if tensor is not None:
            self.add(result.source, tensor)
        value = values[0] if packet in _MOVES and tensor is None else self._value_of(result)
        if _counts_up(packet, arguments, result, self._counting):
            self._counting.add(result.source)
        if tensor is None and packet in _ONES and result.dtype == torch.bool:
            self._uniform[result.source] = True
        if tensor is None and packet is aten.ge and self._are_counting(arguments[:1]):
            value = True if type(arguments[1]) is int and arguments[1] <= 0 else None
        if value is not None and (tensor is None or tensor.numel() > 1):
            full = net.full(result.shape, value, result.dtype)
            self._uniform[full] = value
            self._counting.update([full] * (result.source in self._counting))
            if tensor is not None:
                self._tensors[full] = tensor
            return full
        if (
            packet in _CONJUNCTIONS
            and True in values
            and all(getattr(x, "dtype", None) == torch.bool for x in arguments)
        ):
            other = 1 - values.index(True)
            mask = spread(arguments[other], result.shape)
            self._uniform[mask] = values[other] if tensor is None else None
            return mask
        if packet is aten.index and has_free_symbols(result.meta) and self._are_counting(arguments[1]):
            return (
                net.reshape(arguments[0], *result.shape)
                if _takes_all(arguments[0], arguments[1], result)
                else None
            )
        if packet is aten.embedding and len(arguments) > 1 and (row := values[1]) is not None:
            table, _, *rest = arguments
            if 0 <= row < table.shape[0] and row != (rest or [keywords.get("padding_idx")])[0]:
                return net.expand(table[row], *result.shape)
        return None
