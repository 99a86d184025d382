"""Lets masks that are spelled twice select with one count, as in `guess[y > 0] - y[y > 0]`.

PyTorch gives each mask a size of its own, and cannot prove two of them equal. While a model is traced, a mask
that is computed just as an earlier one is replaced by that one, in subscripts only.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch._subclasses import FakeTensor

_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "invert", "getitem")
# Their results follow from their arguments alone.
_PURE = {*_OPERATORS, "isnan", "isinf", "isfinite", "abs", "bool", "any", "all", "view", "reshape", "flatten"}
_PURE |= {"squeeze", "unsqueeze", "logical_not", "logical_and", "logical_or"}
_SELECTING = {"getitem", "setitem", "masked_select"}


def _state(x: Any) -> Hashable:
    """It changes with any write to the tensor's memory."""
    return id(x), x._version


def _is_followed(x: Any) -> bool:
    return isinstance(x, FakeTensor) and not x.is_inference()


class SharedMasks(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._alive: list[Any] = []  # so that no id is used again
        self._originals: dict[Hashable, tuple[Any, Hashable]] = {}  # by a result's state, with their own
        self._results: dict[Hashable, tuple[Any, Hashable]] = {}  # the first of each call, with its state

    def _key(self, x: Any) -> Hashable:
        if _is_followed(x):
            self._alive.append(x)
            return self._originals.get(_state(x), (x, _state(x)))[1]
        if isinstance(x, slice):
            return slice, self._key((x.start, x.stop, x.step))
        if isinstance(x, tuple | list):
            return type(x), *map(self._key, x)
        return (type(x), x) if x is None or x is ... or isinstance(x, int | float | str) else object()

    def _first_equal(self, x: Any) -> Any:
        if not _is_followed(x) or x.dtype != torch.bool or _state(x) not in self._originals:
            return x
        original, state = self._originals[_state(x)]
        return original if _state(original) == state else x

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        name = name.strip("_") if name.startswith("__") else name
        if (name not in _PURE and name not in _SELECTING) or torch.compiler.is_dynamo_compiling():
            return function(*arguments, **keywords)
        if name in _SELECTING and len(arguments) > 1:
            x, index, *rest = arguments
            index = tuple(map(self._first_equal, index)) if type(index) is tuple else self._first_equal(index)
            arguments = (x, index, *rest)
        result = function(*arguments, **keywords)
        if name in _PURE and "out" not in keywords and _is_followed(result):
            call = function, self._key(arguments), self._key(tuple(keywords.items()))
            self._alive.append(result)
            self._originals[_state(result)] = self._results.setdefault(call, (result, _state(result)))
        return result
