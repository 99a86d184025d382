"""Finds what a module remembers between calls in plain attributes, which a graph does not show."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._native import Error
from ._untraced import n_draws

# Without the hooks: a model that installs some notes that in an attribute, and both must be put back.
_OF_EVERY_MODULE = {x for x in vars(torch.nn.Module()) if not x.startswith(("_forward_", "_backward_"))}
_CONTAINERS = (list, dict, collections.OrderedDict, collections.deque)


class RemembersError(Error):
    """A call depends on what the one before has assigned."""


def _tables(model: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where the modules keep their attributes."""
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        yield from (
            (path, table) for table in (vars(module), module._buffers, module._parameters, module._modules)
        )


def _is_same(old: Any, new: Any) -> bool:
    if old is not new and isinstance(old, _CONTAINERS) and type(old) is type(new):
        pairs = zip(*(each.values() if isinstance(each, dict) else each for each in (old, new)), strict=False)
        return len(old) == len(new) and all(a is b for a, b in pairs)
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


class Snapshot:
    """Of the attributes of a model's modules."""

    def __init__(self, model: Any) -> None:
        self._tables = [(path, table, dict(table.items())) for path, table in _tables(model)]
        values = (x for *_, old in self._tables for name, x in old.items() if name not in _OF_EVERY_MODULE)
        self._contents = {id(value): value.copy() for value in values if type(value) in _CONTAINERS}
        self._buffers = set(map(id, model.buffers())) if self._tables else set()

    def _changes(self) -> list[tuple[str, dict[str, Any], dict[str, Any], str]]:
        return [
            (path, table, before, name)
            for path, table, before in self._tables
            for name, value in table.items()
            if not _is_same(self._contents.get(id(before.get(name)), before.get(name)), value)
        ]

    def numbers(self) -> dict[str, float]:
        """The new values of the numbers that have changed."""
        values = {f"{path}.{name}".lstrip("."): table[name] for path, table, _, name in self._changes()}
        return {name: value for name, value in values.items() if isinstance(value, int | float)}

    def write_buffers(self, results: list[Any]) -> list[Any]:
        """Turns `self.buffer = new` into a write, which the graph shows. Returns the results anew."""
        assigned = [
            (table, name, before[name], table[name].clone())
            for _, table, before, name in self._changes()
            if id(before.get(name)) in self._buffers
            and all(getattr(table[name], x, None) == getattr(before[name], x) for x in ("shape", "dtype"))
        ]
        results = [each.clone() for each in results] if assigned else results
        for table, name, old, new in assigned:
            table[name] = old.copy_(new.detach())
        return results

    def restore(self, only: Collection[str] | None = None) -> list[str]:
        """Returns the names of those that had changed."""
        changes = [x for x in self._changes() if only is None or f"{x[0]}.{x[-1]}".lstrip(".") in only]
        for _, table, before, name in changes:
            if id(before.get(name)) in self._contents:
                _refill(before[name], self._contents[id(before[name])])
            if name in before:
                table[name] = before[name]
            else:
                del table[name]
        return [f"{path}.{name}".lstrip(".") for path, *_, name in changes]


def _needed(program: Any) -> set[Any]:
    """The nodes that the results depend on, also through writes to their operands."""
    needed = {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        is_write = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if node in needed or (is_write and _base(node) in map(_base, needed)):
            needed.update([node, *node.all_input_nodes])
    return needed


def _base(node: Any) -> Any:
    schema = getattr(node.target, "_schema", None)
    is_alias = (
        schema and node.args and schema.arguments[0].alias_info and isinstance(node.args[0], torch.fx.Node)
    )
    return _base(node.args[0]) if is_alias else node


def _operations(nodes: set[Any]) -> collections.Counter[str]:
    calls = (node for node in nodes if node.op == "call_function" and _base(node).op != "placeholder")
    return collections.Counter(
        str((node.target, torch.fx.map_arg((node.args, node.kwargs), lambda _: None))) for node in calls
    )


def refuse_counters(once: Mapping[str, float], twice: Mapping[str, float]) -> None:
    """In training a count may end a warm-up, which no two calls show."""
    if counters := [name for name, value in twice.items() if once.get(name) != value]:
        raise Error(
            f"the model changes the number {counters[0]!r} at every call, which a plan cannot: keep it in a "
            'buffer, or use torch.compile(model, backend="mpc")'
        )


def _code(program: Any) -> list[str]:
    return [each.code for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]


def refuse_memory(
    assigned: Sequence[str], once: Any, twice: Any, forgetful: Callable[[], Any] | None, n_inputs: int
) -> None:
    """`twice` gives the second of two calls. An attribute that is a cache, or only written, leaves it like
    the first. If buffers change too, it is at least like the second call of `forgetful()`, which puts the
    attributes back between its two."""
    needed, names = _needed(twice), twice.graph_signature.user_inputs[:n_inputs]
    reads_first_call = any(node.op == "placeholder" and node.name in names for node in needed)
    keeps_draws = n_draws(twice) < 2 * n_draws(once)  # which each run of a plan would make anew
    differs = reads_first_call or keeps_draws or _operations(needed) != _operations(_needed(once))
    if differs and not (forgetful and _code(twice) == _code(forgetful())):
        raise RemembersError(
            f"the model assigns {', '.join(map(repr, assigned[:5]))} in one call and gives another result in "
            "the next, which a plan cannot: keep that state in a buffer of a fixed shape, or use "
            'torch.compile(model, backend="mpc")'
        )
