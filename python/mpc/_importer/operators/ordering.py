"""Sorting, searching and scans."""

import math
from typing import Any

import torch

from .._rules import Call, aten, decomposition, rule
from .._syntax import Expression, Value, net
from .indexing import check_pairs


def _with_indices(call: Call, x: Value, pair: Expression) -> list[Expression]:
    return [pair[0], pair[1]] if x.ndim else [x, net.zeros([], torch.int64)]


@rule(aten.sort.default, aten.sort.stable)
def _sort(call: Call, x: Value, dim: int = -1, descending: bool = False, **named: Any) -> list[Expression]:
    dim, descending = named.get("dim", dim), named.get("descending", descending)
    return _with_indices(call, x, net.sort(x, dim, descending))


@rule(aten.topk.default)
def _topk(call: Call, x: Value, k: int, dim: int, largest: bool, *_: Any) -> list[Expression]:
    return _with_indices(call, x, net.topk(x, k, dim, largest))


@rule(aten.cummax.default, aten.cummin.default)
def _running_extreme(call: Call, x: Value, dim: int) -> list[Expression]:
    block = net.cummax if call.operator == aten.cummax.default else net.cummin
    return _with_indices(call, x, block(x, dim))


@rule(aten.cumprod.default)
def _cumprod(call: Call, x: Value, dim: int, **_: Any) -> Any:
    if not x.ndim:
        return call.cast(x)
    products = net.cumprod(call.cast(x), dim)
    return products if call.dtype.is_floating_point else net.cast(products, call.dtype)


@rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def _logcumsumexp(call: Call, x: Value, dim: int) -> Expression:
    return net.logcumsumexp(x, dim) if x.ndim else x


def _of_rank(x: Any, ranks: Any, dim: int, keepdim: bool) -> tuple[Any, Any]:
    order = x.sort(dim=dim, stable=True)[1].gather(dim, ranks)
    values = x.gather(dim, order)
    return (values, order) if keepdim else (values.squeeze(dim), order.squeeze(dim))


def _count(flags: Any, dim: int) -> Any:
    return flags.sum(dim, keepdim=True)


@decomposition(aten.kthvalue.default)
def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Any, Any]:
    return _of_rank(x, torch.full_like(_count(x == x, dim), k - 1), dim, keepdim)


@decomposition(aten.median.dim)
def _median(x: Any, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
    """A row with NaN gives its first, which sorts just behind the numbers."""
    numbers, size = _count(x == x, dim), x.size(dim) if x.dim() else 1
    return _of_rank(x, torch.where(numbers < size, numbers, (size - 1) // 2), dim, keepdim)


@decomposition(aten.nanmedian.dim)
def _nanmedian(x: Any, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
    return _of_rank(x, (_count(x == x, dim) - 1).clamp(min=0) // 2, dim, keepdim)


def _shared_by_equals(x: Any, chosen: Any) -> Any:
    """The same value, whose gradient is spread over all the elements that equal it."""
    if not x.is_floating_point():
        return chosen
    return torch.where((x == chosen) | (x.isnan() & chosen.isnan()), x, -math.inf).amax()


@decomposition(aten.median.default)
def _median_of_all(x: Any) -> Any:
    return _shared_by_equals(x, x.flatten().median(0)[0]) if x.numel() else x.new_full((), math.nan)


@decomposition(aten.nanmedian.default)
def _nanmedian_of_all(x: Any) -> Any:
    return _shared_by_equals(x, x.flatten().nanmedian(0)[0]) if x.numel() else x.new_full((), math.nan)


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    bounds: Any,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    """Counts the bounds below each value, for which their order does not matter."""
    x = x.unsqueeze(-1) if isinstance(x, torch.Tensor) else x
    bounds = bounds.unsqueeze(-2) if bounds.dim() > 1 else bounds
    check_pairs(math.prod(torch.broadcast_shapes(bounds.shape, getattr(x, "shape", ()))))
    beyond = bounds > x if right or side == "right" else bounds >= x
    return (~beyond).sum(-1).to(torch.int32 if out_int32 else torch.int64)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Any, bounds: Any, **options: Any) -> Any:
    return _searchsorted(bounds, x, **options)
