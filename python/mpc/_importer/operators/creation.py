"""Tensors that are made from numbers."""

from typing import Any

import torch

from .._rules import Call, aten, rule
from .._syntax import Expression, net
from .views import broadcast


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@rule(
    aten.empty,
    aten.empty_like,
    aten.new_empty,
    aten.empty_strided,
    aten.new_empty_strided,
    aten.empty_permuted,
)
def _zeros(call: Call, *_: Any, **__: Any) -> Expression:
    return net.zeros(call.shape, call.dtype)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def _ones(call: Call, *_: Any, **__: Any) -> Expression:
    return net.ones(call.shape, call.dtype)


@rule(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def _full(call: Call, *arguments: Any, **_: Any) -> Any:
    value = call.cast(arguments[-1])
    return (
        broadcast(value, call.shape)
        if isinstance(value, Expression)
        else net.full(call.shape, value, call.dtype)
    )


@rule(aten.arange)
def _arange(call: Call, *bounds: Any, **_: Any) -> Expression:
    """PyTorch computes floats in FP64, and then rounds them."""
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not call.dtype.is_floating_point:
        start, step = call.cast(start, torch.int64), call.cast(step, torch.int64)
    is_whole = not any(isinstance(each, float | torch.SymFloat) for each in (start, step))
    places = net.arange(call.shape[0]) if is_whole else net.arange(call.shape[0], dtype=torch.float64)
    places = places if step == 1 else places * step
    places = places if start == 0 else places + start
    return places if call.dtype == torch.int64 else net.cast(places, call.dtype)


@rule(torch.ops.prims.iota)
def _iota(call: Call, length: Any, *, start: Any, step: Any, **_: Any) -> Expression:
    return _arange(call, start, None, step)
