"""Finds a count that a model keeps in Python and acts on, perhaps only after many calls.

A number or a length that changes in each of two calls is a counter. The model is then traced with a stand-in
for it that can only be added to. If that works, the model merely keeps the count.

The same search finds the tensors that a call leaves outside of the modules' own attributes.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import numbers
import operator
import pickle
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from .._native import Error

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_GROWING = (list, set, dict, collections.deque)
# How far below a module's attributes the search goes, and the most items of a container that it looks at.
_DEPTH, _MOST_ITEMS = 3, 256

Roots = Mapping[str, Any]  # where the search begins, by name


@dataclass
class Place:
    """Where a count or a tensor may be kept."""

    name: str
    owner: Any
    key: Any
    get: Callable[[], Any]
    set: Callable[[Any], None]

    def remove(self) -> None:
        (operator.delitem if isinstance(self.owner, dict | list) else delattr)(self.owner, self.key)


def _count_of(value: Any) -> Any:
    """None for a value that cannot count."""
    if isinstance(value, itertools.count):
        return repr(value)
    if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
        return pickle.dumps(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MOST_ITEMS else None
    if isinstance(value, numbers.Real):
        return repr(value)  # so that a NaN equals itself
    return len(value) if isinstance(value, (*_GROWING, tuple)) else None


def _is_traced(value: Any) -> bool:
    """Whether it is or holds a tensor of the trace, which has no values."""
    is_record = _is_users(type(value)) and hasattr(value, "__dict__")
    return any(isinstance(x, FakeTensor) for x in pytree.tree_leaves([value, is_record and vars(value)]))


def _item(name: str, table: Any, key: Any) -> Place:
    get = functools.partial(table.get if isinstance(table, dict) else table.__getitem__, key)
    return Place(name, table, key, get, functools.partial(operator.setitem, table, key))


def _attribute(name: str, owner: Any, key: str) -> Place:
    return Place(
        name, owner, key, functools.partial(getattr, owner, key, None), functools.partial(setattr, owner, key)
    )


def _of_class(owner: type, key: str) -> Place:
    """Reading runs no descriptor."""
    get = functools.partial(vars(owner).get, key)
    return Place(f"{owner.__name__}.{key}", owner, key, get, functools.partial(setattr, owner, key))


def _is_users(thing: Any) -> bool:
    return str(getattr(thing, "__module__", None)).partition(".")[0] not in (
        "torch",
        "builtins",
        "logging",
        "mpc",
    )


def _of_function(function: Any) -> Iterator[Place]:
    """Its closure, and the globals that it names."""
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield _attribute(key, cell, "cell_contents")
    for key in function.__globals__.keys() & function.__code__.co_names:
        yield _item(key, function.__globals__, key)


def _inside(name: str, value: Any) -> Iterator[Place]:
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in itertools.islice(keys, _MOST_ITEMS):
            yield _item(f"{name}[{key!r}]", value, key)
    elif inspect.isfunction(value):
        yield from _of_function(value) if _is_users(value) else ()
    elif isinstance(value, type):
        for base in filter(_is_users, value.__mro__):
            yield from (_of_class(base, key) for key in list(vars(base)) if not key.startswith("__"))
    elif isinstance(value, torch.nn.Module) or (_is_users(type(value)) and hasattr(value, "__dict__")):
        for key in vars(value).keys() - _OF_EVERY_MODULE:
            yield _item(f"{name}.{key}".lstrip("."), vars(value), key)
        if isinstance(buffers := vars(value).get("_buffers"), dict):
            yield from (_item(f"{name}.{key}".lstrip("."), buffers, key) for key in buffers)


def _parts(name: str, root: Any) -> Iterable[tuple[str, Any]]:
    if inspect.ismethod(root):
        return [(name, root.__self__), (name, root.__func__)]
    if not isinstance(root, torch.nn.Module):
        return [(name, root)]
    modules = list(root.named_modules(prefix=name))
    hooks = [
        (f"{path}.hook".lstrip("."), hook)
        for path, module in modules
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not isinstance(hook, torch.nn.Module)
    ]
    return [*modules, *(part for hook in hooks for part in _parts(*hook))]


def _places(roots: Roots) -> Iterator[tuple[Place, Any]]:
    """Each with its value."""
    modules = [part for name, root in roots.items() for part in _parts(name, root)]
    level = [*modules, *((path, type(module)) for path, module in modules)]
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        owners, level = level, []
        for name, owner in owners:
            if id(owner) not in seen and not isinstance(owner, torch.Tensor | torch.fx.GraphModule):
                seen[id(owner)] = owner
                for place in _inside(name, owner):
                    with contextlib.suppress(ValueError):  # an empty cell
                        level.append((place.name, value := place.get()))
                        yield place, value


def read_counts(roots: Roots) -> dict[str, tuple[Place, Any]]:
    """By name. Equal names, as of two modules' globals, are told apart by trailing spaces."""
    counts: dict[str, tuple[Place, Any]] = {}
    for place, value in _places(roots):
        if (count := _count_of(value)) is not None:
            name = place.name
            while name in counts:
                name += " "
            counts[name] = place, count
    return counts


class Counts:
    """Watches the calls of one trace."""

    def __init__(self, roots: Roots) -> None:
        self._roots, self._latest = roots, read_counts(roots)
        self._first = {(id(place.owner), place.key): (place, value) for place, value in _places(roots)}

    def note_call(self) -> list[str]:
        """Returns the names of those that it changed."""
        before, self._latest = self._latest, read_counts(self._roots)
        return [name for name, (_, now) in self._latest.items() if before.get(name, (0, None))[1] != now]

    def restore(self, only: Collection[str] | None = None) -> list[str]:
        """The numbers and the tensors, since a trace is no call. Returns the places of those tensors."""
        places = ((x, now) for x, now in _places(self._roots) if only is None or x.name in only)
        firsts = ((x, now, self._first.get((id(x.owner), x.key))) for x, now in places)
        left = [(x, first) for x, now, first in firsts if not (first and first[1] is now) and _is_traced(now)]
        for place, first in reversed(left):  # a list's items go from its end
            if first:
                place.set(first[1])
            else:
                place.remove()
        for place, value in self._first.values():
            with contextlib.suppress(IndexError):
                if isinstance(value, numbers.Real) and place.get() is not value:
                    place.set(value)
        return [place.name for place, _ in left]


class Unreadable:
    """Any other use than counting on raises, as it does for most operators by default."""

    def _count_on(self, *_: Any) -> "Unreadable":
        return self

    def _grow(self, *_: Any) -> None:
        pass

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("the value was read")

    __add__ = __radd__ = __sub__ = __next__ = _count_on
    __setitem__ = append = appendleft = extend = add = _grow
    __bool__ = __eq__ = __hash__ = __repr__ = _refuse


@contextlib.contextmanager
def hiding(roots: Roots, names: Sequence[str]) -> Iterator[None]:
    """Around a call of the model, after which these counters exist."""
    counts = read_counts(roots)
    with contextlib.ExitStack() as stack:
        for place in (counts[name][0] for name in names if name in counts):
            stack.callback(place.set, place.get())
            place.set(Unreadable())
        try:
            yield
        except Exception as error:
            raise Error(
                f"the model changes {', '.join(repr(name.strip()) for name in names[:5])} at every call and "
                "reads it, which a plan cannot: pass that state in and return it, or use "
                'torch.compile(model, backend="mpc")'
            ) from error
