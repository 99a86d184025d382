"""Slices of a known length that start where a tensor says, as in `cache[:, start : start + n]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ._memory import Cell
from ._syntax import Expression, Value, net
from ._translator import Translator

_SUMS = (torch.Tensor.add, torch.Tensor.__add__, torch.Tensor.__radd__, torch.add)
_SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


def _is_known(number: Any) -> bool:
    return type(number) is int or (isinstance(number, torch.SymInt) and not free_unbacked_symbols(number))


def _is_position(x: Any) -> bool:
    is_whole = isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64)
    return is_whole and not x.is_inference() and statically_known_true(x.numel() == 1)


class WindowsAsNarrow(torch.overrides.TorchFunctionMode):
    """Traces such a slice of one of the module's own tensors as `narrow`.

    A slice is cut off at the tensor's end, so PyTorch would take its length to depend on the data.
    """

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = module
        # By its id, a sum with its two terms, and the versions of the two tensors.
        self._sums: dict[int, tuple[Any, ...]] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _SUBSCRIPTS:
            arguments = (*self._narrowed(*arguments[:2]), *arguments[2:])
        result = function(*arguments, **keywords or {})
        if function in _SUMS and not keywords and _is_position(arguments[0]) and _is_known(arguments[1]):
            self._sums[id(result)] = result, *arguments[:2], (result._version, arguments[0]._version)
        return result

    def _length(self, subscript: Any) -> Any:
        """None unless it is a window."""
        if not isinstance(subscript, slice) or subscript.step is not None or _is_known(subscript.start):
            return None
        start, stop = subscript.start, subscript.stop
        if isinstance(start, torch.SymInt) and isinstance(stop, torch.SymInt):
            return stop - start if _is_known(stop - start) else None
        _, first, length, versions = self._sums.get(id(stop), (None,) * 4)
        return length if first is start is not None and versions == (stop._version, start._version) else None

    def _is_own(self, x: Any) -> bool:
        tables = (x for part in self._module.modules() for x in (vars(part), part._buffers, part._parameters))
        return any(each is (x if x._base is None else x._base) for table in tables for each in table.values())

    def _narrowed(self, x: Any, index: Any) -> tuple[Any, Any]:
        subscripts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(each, torch.Tensor | list | bool) for each in subscripts):
            return x, index
        for place, subscript in enumerate(subscripts):
            if (length := self._length(subscript)) is not None and length > 0 and self._is_own(x):
                before, after = (
                    sum(y is not None for y in z) for z in (subscripts[:place], subscripts[place:])
                )
                dim = -after if any(each is Ellipsis for each in subscripts[:place]) else before
                start = subscript.start.item() if torch.is_tensor(subscript.start) else subscript.start
                x, subscripts[place] = x.narrow(dim, start, length), slice(None)
                index = tuple(subscripts)
        return x, index


@dataclass
class _Window:
    like: Any
    dim: int
    places: Expression

    def shares_memory(self) -> bool:
        return True

    def take(self, base: Value) -> Value:
        return Value(net.index_select(base, self.dim, self.places), self.like)

    def put(self, base: Value, part: Value) -> Value:
        return Value(net.index_copy(base, self.dim, self.places, part), base.meta)


def narrow(translator: Translator, arguments: Sequence[Any], result: Any) -> Cell:
    """For a start that is known only at run time. A window that leaves the tensor is an error."""
    x, dim, start, length = arguments
    first, dim = net.reshape(net.cast(start.read(), torch.int64), []), dim % result.dim()
    first = net.where(first + length < 0, first + x.value.shape[dim], first)
    window = _Window(result, dim, net.arange(length) + first)
    return Cell(translator.cells(result, [window.take(x.read())]).value, x, window)
