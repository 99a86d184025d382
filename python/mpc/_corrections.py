"""Operators whose translation by PyTorch's ONNX exporter gives other values than PyTorch does."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from ._native import Error

aten = torch.ops.aten
# Below this, three terms of the series are closer than the plain formula, which cancels.
_SERIES_LIMIT = 0.02


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that sees no key gets zeros, where the exporter gives the mean of the values."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    if is_causal:
        mask = query.new_ones(query.size(-2), key.size(-2), dtype=torch.bool).tril()
    # In 16 bits, the exporter would put casts inside the guard, where they hide the attention from mpc.
    scores = (query @ key.transpose(-1, -2)).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if mask is not None:
        bias = mask if mask.is_floating_point() else torch.where(mask, scores.new_zeros(()), -math.inf)
        scores = scores + bias.to(scores.dtype)
    weights = scores.softmax(-1)
    if mask is not None:
        weights = torch.where(scores.amax(-1, keepdim=True) == -math.inf, 0, weights)
    return (torch.dropout(weights, dropout_p, True) if dropout_p else weights).to(value.dtype) @ value


def _embedding(table: Any, ids: Any, *_: Any) -> Any:
    """A negative id is an error, where ONNX counts it from the end."""
    rows = table.index_select(0, torch.where(ids < 0, len(table), ids).flatten())
    return rows.reshape(*ids.shape, table.size(1))


def _log1p(x: Any) -> Any:
    return torch.where(x.abs() < _SERIES_LIMIT, x * (1 - x * (1 / 2 - x / 3)), torch.log(1 + x))


def _expm1(x: Any) -> Any:
    return torch.where(x.abs() < _SERIES_LIMIT, x * (1 + x * (1 / 2 + x / 6)), torch.exp(x) - 1)


def _log_sigmoid(x: Any) -> Any:
    return x.clamp(max=0) - _log1p(torch.exp(-x.abs()))


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.embedding.default: _embedding,
    aten.log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.log_sigmoid.default: _log_sigmoid,
    **get_decompositions([aten.binary_cross_entropy_with_logits.default]),  # into log_sigmoid
}


def _layout_key(arguments: Any) -> tuple[Any, ...]:
    return tuple((each.shape, each.stride()) for each in arguments if isinstance(each, torch.Tensor))


def _with_strides(replacement: Callable[..., Any], strides: dict[Any, Any]) -> Callable[..., Any]:
    """The program may take views that need the strides which the operator itself gave."""

    def replace(*arguments: Any, **keywords: Any) -> Any:
        result = replacement(*arguments, **keywords)
        wanted = strides.get(_layout_key(arguments), result.stride())
        if wanted == result.stride():
            return result
        order = sorted(range(result.dim()), key=wanted.__getitem__, reverse=True)
        return result.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))

    return replace


def _argument(node: Any, name: str) -> Any:
    names = [each.name for each in node.target._schema.arguments]
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get(name)


def corrected(program: Any) -> Any:
    """The exported program with those operators spelled out. One that cannot be is an error."""
    strides: dict[Any, dict[Any, Any]] = {}  # of the results, by operator and by layout of the arguments
    for node in program.graph.nodes:
        if node.op != "call_function" or not hasattr(node.target, "_schema"):
            continue
        if _argument(node, "divisor_override"):
            raise Error("PyTorch's ONNX exporter ignores an average pool's divisor_override")
        if "scatter_reduce" in node.target.name() and _argument(node, "reduce") == "mean":
            raise Error("PyTorch's ONNX exporter does not take the mean in scatter_reduce")
        if node.target in _REPLACEMENTS:
            arguments = torch.fx.map_arg(node.args, lambda each: each.meta.get("val"))
            strides.setdefault(node.target, {})[_layout_key(arguments)] = node.meta["val"].stride()
    table = {op: _with_strides(each, strides.get(op, {})) for op, each in _REPLACEMENTS.items()}
    return program.run_decompositions(table) if strides else program
