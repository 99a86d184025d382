"""Shows pytree the named tensors in a dataclass, a UserDict such as a tokenizer's batch, or a class that is
registered without its keys, as diffusers' outputs are. Nothing of the user's is registered for that."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class _Opened:
    fields: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]

    def _asdict(self) -> dict[Any, Any]:
        return self.fields


pytree.register_pytree_node(
    _Opened,
    lambda record: (list(record.fields.values()), record),
    lambda values, record: record.rebuild(dict(zip(record.fields, values, strict=True))),
    flatten_with_keys_fn=lambda record: (
        [(pytree.MappingKey(name), value) for name, value in record.fields.items()],
        record,
    ),
)


def _lacks_keys(value: Any) -> bool:
    node = pytree.SUPPORTED_NODES.get(type(value))
    return node is not None and node.flatten_with_keys_fn is None


def _replaced(record: Any, fields: Mapping[Any, Any], assign: Callable[[Any, Any, Any], None]) -> Any:
    record = copy.copy(record)
    for name, value in fields.items():
        assign(record, name, value)
    return record


def _open(leaf: Any) -> Any:
    if _lacks_keys(leaf):
        node = pytree.SUPPORTED_NODES[type(leaf)]
        values, context = node.flatten_fn(leaf)
        names = leaf if isinstance(leaf, Mapping) and len(leaf) == len(values) else range(len(values))
        fields = opened(dict(zip(names, values, strict=True)))
        return _Opened(fields, lambda new: node.unflatten_fn(list(new.values()), context))
    assign: Callable[[Any, Any, Any], None]
    if isinstance(leaf, UserDict):
        fields, assign = opened(dict(leaf)), UserDict.__setitem__
    elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type | torch.nn.Module):
        fields = opened({each.name: getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)})
        assign = object.__setattr__  # it may be frozen, and its __post_init__ has run already
    else:
        return leaf
    has_tensors = pytree.tree_any(torch.is_tensor, fields)
    return _Opened(fields, lambda new: _replaced(leaf, new, assign)) if has_tensors else leaf


def opened(tree: Any) -> Any:
    """Its leaves include those of such records. Unflattening them gives the user's classes again."""
    leaves, spec = pytree.tree_flatten(tree, is_leaf=_lacks_keys)
    parts = list(map(_open, leaves))
    return pytree.tree_unflatten(parts, spec) if any(isinstance(x, _Opened) for x in parts) else tree
