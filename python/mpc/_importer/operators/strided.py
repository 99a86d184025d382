"""Views whose elements are not a box in their base: windows, diagonals and any strides."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from .._rules import Call, Unsupported, aten, decomposition, rule
from .._syntax import Expression, Value, net


def _offsets(shape: Sequence[int], strides: Sequence[int], start: int) -> Any:
    grid = np.indices(list(map(int, shape)), sparse=True)
    return np.asarray(
        sum((each * int(stride) for each, stride in zip(grid, strides, strict=True)), int(start))
    )


@rule(aten.as_strided.default)
def _as_strided(
    call: Call, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None
) -> Any:
    """The strides count in the memory that PyTorch gives `x`, of which only x's own elements are known."""
    start = 0 if offset is None else offset - x.meta.storage_offset()
    end = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if is_non_overlapping_and_dense_or_false(x.meta) and start >= 0 and end < math.prod(x.shape):
        order = sorted(range(x.ndim), key=x.meta.stride, reverse=True)
        places: Expression = net.tensor(start)
        for size, stride in zip(shape, strides, strict=True):
            places = places[..., None] + net.arange(size) * stride
        return net.reshape(net.permute(x, order) if x.ndim > 1 else x, -1)[places]
    known, wanted = _offsets(x.shape, x.meta.stride(), 0).ravel(), _offsets(shape, strides, start)
    if not np.isin(wanted, known).all():
        raise Unsupported("it reads memory outside its operand")
    by_offset = np.argsort(known, kind="stable")
    return net.reshape(x, -1)[call.constant(np.asarray(by_offset[np.searchsorted(known[by_offset], wanted)]))]


@decomposition(aten.as_strided_scatter.default)
def _as_strided_scatter(x: Any, part: Any, shape: Any, strides: Any, offset: int | None = None) -> Any:
    if not x.is_contiguous():
        raise Unsupported("its operand is not contiguous")
    places = torch.arange(x.numel()).as_strided(shape, strides, offset or 0)
    return x.flatten().index_put([places], part).view(x.shape)


@rule(aten.unfold.default)
def _unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Expression:
    if not x.ndim:
        return net.reshape(x, call.shape)
    dim %= x.ndim
    windows = net.index_select(x, dim, net.arange(call.shape[dim])[:, None] * step + net.arange(size))
    return net.permute(windows, *range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1)


@rule(aten.diagonal.default)
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Expression:
    first, second = first % x.ndim, second % x.ndim
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    flat, width = net.reshape(net.permute(x, *others, first, second), *call.shape[:-1], -1), x.shape[second]
    start = offset if offset >= 0 else -offset * width
    if not isinstance(width, int):  # a slice needs a fixed step
        return net.index_select(flat, -1, net.arange(call.shape[-1]) * (width + 1) + start)
    return flat[..., start : start + (call.shape[-1] - 1) * (width + 1) + 1 : width + 1]


@decomposition(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Any, part: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if not part.numel():
        return x.clone()
    matrices = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = matrices.shape[-2:]
    above = max(-offset, 0)
    by_row = torch.constant_pad_nd(part.to(x.dtype), (above, rows - above - part.size(-1)))
    chosen = torch.arange(columns) - torch.arange(rows)[:, None] == offset
    return torch.where(chosen, by_row[..., None], matrices).movedim((-2, -1), (dim1, dim2))
