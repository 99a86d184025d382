"""What mixture-of-experts layers route their tokens with."""

from typing import Any

import torch

from .._rules import Call, Unsupported, aten, decomposition, rule
from .._syntax import Expression, Value, net


@rule(aten._grouped_mm.default, "transformers.grouped_mm_fallback.default")
def _grouped_mm(
    call: Call, x: Value, weights: Value, ends: Value | None, bias: Any = None, *_: Any
) -> Expression:
    if (x.ndim, weights.ndim) not in ((2, 3), (3, 3)) or bias is not None:
        raise Unsupported("it takes a matrix for each group of rows, and no bias")
    return net.cast(x @ weights if ends is None else net.grouped_mm(x, weights, ends), call.dtype)


@decomposition(aten.histc.default)
def _histc(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    values = x.detach().flatten().to(x.dtype if x.dtype in (torch.float32, torch.float64) else torch.float64)
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and x.numel():
        low, high = values.amin(), values.amax()
    low, high = low - (low == high).to(low.dtype), high + (low == high).to(low.dtype)
    places = ((values - low) * bins / (high - low)).long().clamp(0, bins - 1)
    inside = (values >= low) & (values <= high)
    return torch.zeros(bins, dtype=torch.int64).scatter_add(0, places, inside.long()).to(x.dtype)
