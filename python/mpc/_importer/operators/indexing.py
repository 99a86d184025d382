"""Reading and writing elements at places that tensors give."""

import math
from typing import Any

import torch

from .._rules import Call, Unsupported, aten, decomposition, rule
from .._syntax import Expression, Value, net

# The most elements that a tensor can have, even one that is never stored.
MOST_ELEMENTS = 2**31 - 1


def check_pairs(count: int) -> None:
    if count > MOST_ELEMENTS:
        raise Unsupported(f"it would compare {count} pairs of elements")


def at_least_1d(x: Value) -> Expression:
    return x if x.ndim else net.reshape(x, 1)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(call: Call, x: Value, indices: list[Value | None]) -> Expression:
    if any(map(_is_mask, indices)):
        raise Unsupported("the result's shape depends on a mask's values")
    return net.index(x, indices)


@rule(aten.one_hot)
def _one_hot(call: Call, x: Value, classes: int) -> Any:
    """PyTorch's decomposition gives zeros for a class that does not exist."""
    return NotImplemented if classes < 0 else net.one_hot(x, classes)


@rule(aten.index_put, aten._unsafe_index_put)
def _index_put(call: Call, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Any:
    if any(map(_is_mask, indices)):
        return NotImplemented
    given = [each for each in indices if each is not None]
    places = torch.broadcast_shapes(*(each.shape for each in given))
    surplus = max(values.ndim - (x.ndim - len(given) + len(places)), 0)
    put = net.index_put(
        x, indices, net.reshape(values, values.shape[surplus:]) if surplus else values, accumulate
    )
    put.patch = None if accumulate else (x, indices, values)
    return put


@decomposition(aten.index_put)
def _put_under_mask(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) > 1:
        raise Unsupported("a mask goes only with slices")
    axis, mask = given[0]
    behind = x.dim() - axis - mask.dim()
    mask = mask.bool()
    values = values.reshape(
        [1] * (axis + 1 + behind - values.dim()) + list(values.shape)[-axis - 1 - behind :]
    )
    if values.size(axis) > 1:  # each place takes the row of its number among the mask's true elements
        values = values.index_select(axis, (mask.flatten().cumsum(0) - 1).clamp(min=0))
    values = values.unflatten(axis, mask.shape if values.size(axis) > 1 else [1] * mask.dim()).to(x.dtype)
    return torch.where(mask.reshape(*mask.shape, *[1] * behind), x + values if accumulate else values, x)


@decomposition(aten.masked_scatter)
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():
        return x.clone()
    taken = source.flatten().index_select(0, (mask.flatten().cumsum(0) - 1).clamp(min=0))
    return torch.where(mask, taken.view(x.shape), x)


@rule(aten.gather.default)
def _gather(call: Call, x: Value, dim: int, index: Value, **_: Any) -> Expression:
    gathered = net.gather(at_least_1d(x), dim, at_least_1d(index))
    return gathered if index.ndim else net.reshape(gathered, [])


def _scattered(call: Call, x: Value, dim: int, index: Value, source: Any, *reduction: Any) -> Expression:
    if not math.prod(index.shape):
        return x
    source = (
        at_least_1d(source) if isinstance(source, Value) else net.full(index.shape or [1], source, x.dtype)
    )
    block = net.scatter_reduce if reduction else net.scatter
    result = block(at_least_1d(x), dim, at_least_1d(index), source, *reduction)
    return result if x.ndim else net.reshape(result, [])


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(
    call: Call, x: Value, dim: int, index: Value, source: Any, *, reduce: str | None = None
) -> Expression:
    return _scattered(call, x, dim, index, source, *{None: [], "add": ["sum"], "multiply": ["prod"]}[reduce])


@rule(aten.scatter_add.default)
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Expression:
    return _scattered(call, x, dim, index, source, "sum")


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool
) -> Expression:
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return _scattered(call, x, dim, index, source, name, include_self)


@decomposition(aten.index_reduce)
def _index_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if source.dim():
        index = index.reshape(-1, *[1] * (source.dim() - 1 - dim % source.dim())).expand(source.shape)
    return x.scatter_reduce(dim, index.long(), source, reduce, include_self=include_self)


@rule(aten.nonzero_static.default)
def _nonzero_static(call: Call, x: Value, *, size: int, fill_value: int) -> Expression:
    places = net.uncounted(net.nonzero(x), fill_value)
    return (
        net.pad(places, [0, 0, 0, size - torch.sym_max(math.prod(x.shape), 2)], value=fill_value)
        if math.prod(x.shape)
        else net.full(call.shape, fill_value)
    )


@decomposition(aten.take)
def _take(x: Any, index: Any) -> Any:
    return aten.index(x.flatten(), [index])


@decomposition(aten.put)
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@decomposition(aten.repeat_interleave.Tensor)
def _repeated_places(repeats: Any, *, output_size: int | None = None) -> Any:
    if output_size is None:
        raise Unsupported("the result's shape depends on the counts; pass output_size")
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)
