"""Reads `dynamic_shapes`, in the forms that torch.export takes."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch._dynamo.exc import UserError
from torch.export.dynamic_shapes import _check_dynamic_shapes, _DimHint, _StaticDim, _tree_map_with_path
from torch.utils import _pytree as pytree

from .._native import Error
from ._symbols import symbol


@dataclass(frozen=True)
class Axis:
    """An axis of an input that is to take several sizes.

    A "named" one has its `size`. For the others that is only a proposal, since the trace may show that they
    follow from other axes. An "auto" one may also turn out to be fixed.
    """

    input: int  # among the tensors
    index: int
    size: Any  # a param, or a linear function of one
    kind: Literal["named", "dynamic", "auto"]
    low: int | None = None
    high: int | None = None


def _by_argument(shapes: Any, arguments: Mapping[str, Any], parameters: Sequence[inspect.Parameter]) -> Any:
    """torch.export has one entry for all of `*args` and one for `**kwargs`. An argument may be left out."""
    kinds = {each.name: each.kind for each in parameters}
    groups: dict[str, list[str]] = {}
    for name in arguments:
        kind = inspect.Parameter.VAR_KEYWORD if name.isidentifier() else inspect.Parameter.VAR_POSITIONAL
        group = name if name in kinds else next((x for x in kinds if kinds[x] == kind), name)
        groups.setdefault(group, []).append(name)
    if not isinstance(shapes, Mapping):
        is_grouped = len(shapes) == len(groups) and (len(groups) < len(arguments) or _is_nested(shapes[-1]))
        if not is_grouped and len(shapes) != len(arguments):
            raise ValueError(f"dynamic_shapes has {len(shapes)} entries, for {len(arguments)} example inputs")
        shapes = dict(zip(groups if is_grouped else arguments, shapes, strict=True))
    found = {}
    for key, entry in shapes.items():
        if key in arguments:
            found[key] = entry
        elif key in groups and entry is not None:
            found |= entry if isinstance(entry, Mapping) else dict(zip(groups[key], entry, strict=True))
        elif key not in groups:
            raise ValueError(f"dynamic_shapes names {key!r}, but the example inputs are {list(groups)}")
    blanks = {name: pytree.tree_map(lambda _: None, value) for name, value in arguments.items()}
    return blanks | {name: entry for name, entry in found.items() if entry is not None}


def _is_nested(entry: Any) -> bool:
    """Whether it describes several tensors, and not the axes of one."""
    parts = entry.values() if isinstance(entry, Mapping) else entry or ()
    return any(isinstance(each, Mapping | tuple | list) for each in parts)


def _by_tensor(shapes: Any, model: Any, given: Any, parameters: Sequence[inspect.Parameter]) -> list[Any]:
    tensors = [each for each in pytree.tree_leaves(tuple(given)) if isinstance(each, torch.Tensor)]
    if isinstance(shapes, torch.export.ShapesCollection):
        return list(shapes.dynamic_shapes(lambda *tensors: None, tensors)["tensors"])
    if isinstance(shapes, torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(model, *given)
    if not isinstance(shapes, Mapping | tuple | list):
        raise TypeError(f"dynamic_shapes must be a dict or a tuple, not {type(shapes).__name__}")
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    arguments = {names[i] if names[i:] else str(i): x for i, x in enumerate(given[0])} | given[1]
    entries, found = _by_argument(shapes, arguments, parameters), []

    def note(_: Any, leaf: Any, entry: Any) -> None:
        found.extend([entry] * isinstance(leaf, torch.Tensor))

    try:
        _check_dynamic_shapes(arguments, entries)
        _tree_map_with_path(note, arguments, entries, tree_name="inputs")
    except UserError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    return found


def _plain(name: str) -> Any:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return symbol(name if name[:1].isalpha() else f"n{name}")


def _axis(place: int, index: int, dim: Any, proposal: str) -> Axis:
    if isinstance(dim, _DimHint):
        kind: Any = dim.type.name.lower()
        return Axis(place, index, _plain(proposal), kind, dim.min or None, dim.max)
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
    low, high = derive(root.min) if root.min else None, derive(root.max) if root.max < 2**62 else None
    return Axis(place, index, derive(_plain(root.__name__)), "named", low, high)


def read_axes(
    shapes: Any, model: Any, given: Any, parameters: Sequence[inspect.Parameter], named: Sequence[Any]
) -> list[Axis]:
    """`given` are the arguments and keywords, and `named` has each tensor among them after its name."""
    axes = []
    for place, entry in enumerate(_by_tensor(shapes, model, given, parameters)):
        name, example = named[place]
        for index, dim in entry.items() if isinstance(entry, Mapping) else enumerate(entry or ()):
            if not (isinstance(index, int) and -example.dim() <= index < example.dim()):
                raise ValueError(f"dynamic_shapes names the axis {index!r}, which {name!r} does not have")
            size, fixed = example.shape[index], dim.value if isinstance(dim, _StaticDim) else dim
            if isinstance(fixed, int) and fixed != size:
                raise ValueError(
                    f"dynamic_shapes gives axis {index} of {name!r} the size {fixed}, not {size}"
                )
            if fixed is None or isinstance(fixed, int) or dim == torch.export.Dim.STATIC:
                continue
            axis = _axis(place, index % example.dim(), dim, f"{name}_{index % example.dim()}")
            if axis.kind == "auto" and (size == 1 or not example.numel()):  # as in torch.export
                continue
            if not example.numel():
                raise Error(f"the input {name!r} has a dynamic axis, so its example must have elements")
            if not (axis.low or 1) <= size <= (axis.high or size):
                raise ValueError(f"axis {index} of {name!r} has the size {size}, which is outside of {dim!r}")
            axes.append(axis)
    return axes
