"""The gamma function's logarithm and its derivative, which the densities of torch.distributions need.

Both come from Stirling's series, in FP64 since the steps that lead up to its range cancel most digits.
"""

import functools
import math
import operator
from typing import Any

import torch

from .._rules import aten, decomposition

_STEPS = 8  # by which a smaller argument is raised
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}


def _rounded(wide: Any, x: Any) -> Any:
    return wide.to(x.dtype if x.is_floating_point() else torch.get_default_dtype())


def _raised(x: Any) -> tuple[Any, Any, list[Any]]:
    """For x, or 1 - x if x is negative: whether it is small, its value for the series, and the steps."""
    x = torch.where(x < 0, 1 - x, x)
    is_small = x < _STEPS
    first = torch.where(is_small, x, 1)
    return is_small, torch.where(is_small, x + _STEPS, x), [first, *(first + k for k in range(1, _STEPS))]


def _angle(x: Any) -> Any:
    """Of the reflection formula, where x is negative."""
    return torch.where(x < 0, x - x.detach().round(), 0.25) * math.pi


def _series(z: Any, coefficients: list[float]) -> Any:
    """In the powers of 1 / z², from the 0th."""
    square = z.reciprocal().square()
    return functools.reduce(lambda total, each: total * square + each, reversed(coefficients))


@decomposition(aten.lgamma)
def _lgamma(given: Any) -> Any:
    x = given.double()
    is_small, z, steps = _raised(x)
    series = _series(z, [number / (n * (n - 1)) for n, number in _BERNOULLI.items()])
    y = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series / z
    y = y - torch.where(is_small, functools.reduce(operator.mul, steps).log(), 0)
    y = torch.where(x < 0, math.log(math.pi) - _angle(x).sin().abs().log() - y, y)
    return _rounded(torch.where(x.isinf(), math.inf, y), given)


@decomposition(aten.digamma)
def _digamma(given: Any) -> Any:
    x = given.double()
    is_small, z, steps = _raised(x)
    y = z.log() - 0.5 / z - _series(z, [0, *(number / n for n, number in _BERNOULLI.items())])
    y = y - torch.where(is_small, sum(each.reciprocal() for each in steps), 0)
    angle = _angle(x)
    y = torch.where(x < 0, y - math.pi / angle.tan(), y)
    return _rounded(torch.where(angle == 0, math.nan, y), given)
