"""A plan stores each of a model's tensors apart, so a change of one would not show in another view of it."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from .._native import Error


def _end(x: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(x.data_ptr() + (last + 1) * x.itemsize)


def _share_a_byte(first: Any, second: Any) -> bool:
    """Their elements may lie between each other's. `first` does not begin later."""
    marks = torch.zeros(max(_end(first), _end(second)) - first.data_ptr(), dtype=torch.bool, device="cpu")

    def marks_of(x: Any) -> Any:
        strides = [stride * x.itemsize for stride in x.stride()]
        return marks.as_strided([*x.shape, x.itemsize], [*strides, 1], x.data_ptr() - first.data_ptr())

    marks_of(first).fill_(True)
    return bool(marks_of(second).any())


def refuse_overlaps(tensors: Sequence[tuple[str, Any]], changing: Collection[str]) -> None:
    """`tensors` have their names before them, or "" for none."""
    ordered = sorted(tensors, key=lambda each: each[1].data_ptr()) if changing else []
    for index, (name, x) in enumerate(ordered):
        for other, y in itertools.islice(ordered, index + 1, None):
            if y.data_ptr() >= _end(x):
                break
            if (name in changing or other in changing) and _share_a_byte(x, y):
                changed, view = (name, other) if name in changing else (other, name)
                raise Error(
                    f"{changed!r} shares its memory with {repr(view) if view else 'another tensor'}, where a "
                    "plan would not see it change: keep one of them, and take the view of it in forward"
                )
