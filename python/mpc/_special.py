"""Special functions in operators that ONNX has, in forms that neither cancel nor overflow."""

import math
from typing import Any

import torch

# Below this, three terms of the series are closer than the plain formula, which cancels.
_SERIES_LIMIT = 0.02
# From here on, this many terms of erfc's continued fraction are closer than 1 - erf, which cancels.
_TAIL_START, _TAIL_TERMS = 1.5, 24


def log1p(x: Any) -> Any:
    return torch.where(x.abs() < _SERIES_LIMIT, x * (1 - x * (1 / 2 - x / 3)), torch.log(1 + x))


def expm1(x: Any) -> Any:
    return torch.where(x.abs() < _SERIES_LIMIT, x * (1 + x * (1 / 2 + x / 6)), torch.exp(x) - 1)


def log_sigmoid(x: Any) -> Any:
    return x.clamp(max=0) - log1p(torch.exp(-x.abs()))


def logaddexp(a: Any, b: Any) -> Any:
    gap = torch.where(a == b, 0, (a - b).abs())  # also of two infinities
    return torch.maximum(a, b) + log1p(torch.exp(-gap))


def logaddexp2(a: Any, b: Any) -> Any:
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


def logcumsumexp(x: Any, dim: int) -> Any:
    """The exporter takes the whole row's maximum off, under which the first sums vanish."""
    length, reach = x.size(dim) if x.dim() else 1, 1
    while reach < length:
        rest = logaddexp(x.narrow(dim, reach, length - reach), x.narrow(dim, 0, length - reach))
        x, reach = torch.cat([x.narrow(dim, 0, reach), rest], dim), 2 * reach
    return x.clone()


def xlog1py(x: Any, y: Any) -> Any:
    return torch.where((x == 0) & ~y.isnan(), 0, x * log1p(y))


def _scaled_tail(x: Any) -> Any:
    denominator = x
    for term in range(_TAIL_TERMS, 0, -1):
        denominator = x + term / 2 / denominator
    return math.pi**-0.5 / denominator


def erfc(x: Any) -> Any:
    return torch.where(x < _TAIL_START, 1 - torch.erf(x), torch.exp(-x * x) * _scaled_tail(x))


def erfcx(x: Any) -> Any:
    return torch.where(x < _TAIL_START, torch.exp(x * x) * (1 - torch.erf(x)), _scaled_tail(x))


def log_ndtr(x: Any) -> Any:
    distance = x.abs() * math.sqrt(0.5)
    log_tail = torch.log(erfcx(distance) / 2) - distance * distance
    return torch.where(x < 0, log_tail, log1p(-torch.exp(log_tail)))
