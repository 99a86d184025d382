"""Shows pytree the tensors in a dataclass, without registering the user's class for the whole process."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class _Opened:
    original: Any
    fields: dict[str, Any]


def _rebuilt(values: Iterable[Any], opened: _Opened) -> Any:
    """`__post_init__` has run already, and the class may be frozen."""
    instance = copy.copy(opened.original)
    for name, value in zip(opened.fields, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


pytree.register_pytree_node(
    _Opened,
    lambda opened: (list(opened.fields.values()), opened),
    _rebuilt,
    flatten_with_keys_fn=lambda opened: (
        [(pytree.GetAttrKey(name), value) for name, value in opened.fields.items()],
        opened,
    ),
)


def _open(leaf: Any) -> Any:
    if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type | torch.nn.Module):
        return leaf
    fields = opened({each.name: getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)})
    return _Opened(leaf, fields) if pytree.tree_any(torch.is_tensor, fields) else leaf


def opened(tree: Any) -> Any:
    """Its leaves include the dataclasses' fields. Unflattening them gives dataclasses again."""
    leaves, spec = pytree.tree_flatten(tree)
    parts = list(map(_open, leaves))
    return pytree.tree_unflatten(parts, spec) if any(isinstance(x, _Opened) for x in parts) else tree
