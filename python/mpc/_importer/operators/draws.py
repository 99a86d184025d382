"""Random tensors. They come from mpc's generator, and not from PyTorch's."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from .._rules import Call, aten, decomposition, rule
from .._syntax import Expression, Value, net

_at_inference = contextvars.ContextVar("draws_at_inference", default=False)


@contextlib.contextmanager
def drawing_at_inference() -> Iterator[None]:
    """For a plan that stands alone. Under torch.compile the draws stay PyTorch's, and so follow its seed."""
    token = _at_inference.set(True)
    try:
        yield
    finally:
        _at_inference.reset(token)


def _drawn(call: Call, expression: Expression) -> Expression:
    if not _at_inference.get():
        call.require_training()
    return net.cast(expression, call.dtype)


@rule(aten.rand.default, aten.rand_like.default)
def _rand(call: Call, *_: Any, **__: Any) -> Any:
    """Rounding to 16 bits must not give 1."""
    values = net.rand(call.shape)
    if call.dtype.itemsize == 2:
        values = net.minimum(values, 1 - torch.finfo(call.dtype).eps / 2)
    return _drawn(call, values)


@rule(aten.randn.default, aten.randn_like.default)
def _randn(call: Call, *_: Any, **__: Any) -> Any:
    return _drawn(call, net.randn(call.shape))


@rule(aten.bernoulli)
def _bernoulli(call: Call, x: Value, chance: Any = None, *, generator: Any) -> Expression:
    chance = x if chance is None else chance
    coins = net.rand(call.shape) < chance
    if isinstance(chance, Value):
        coins = net.require(coins, net.clamp(chance, 0, 1) == chance, "a probability must be from 0 to 1")
    return _drawn(call, coins)


@rule(aten.multinomial)
def _multinomial(call: Call, x: Value, count: int, replacement: bool, *, generator: Any) -> Expression:
    return _drawn(call, net.multinomial(x, count, replacement))


def _bits(call: Call) -> Expression:
    """62 random bits, from three draws of 24."""
    high, middle, low = (net.cast(net.rand(call.shape) * 2**24, torch.int64) for _ in range(3))
    return (high % 2**14 * 2**24 + middle) * 2**24 + low


def _between(call: Call, low: int, high: int) -> Expression:
    return _drawn(call, _bits(call) % (high - low) + low)


@rule(aten.randint.default)
def _randint(call: Call, high: int, size: Any, **_: Any) -> Expression:
    return _between(call, 0, high)


@rule(aten.randint.low)
def _randint_from(call: Call, low: int, high: int, size: Any, **_: Any) -> Expression:
    return _between(call, low, high)


@rule(aten.randint_like.default, aten.randint_like.low_dtype)
def _randint_like(call: Call, x: Value, *bounds: int, **_: Any) -> Expression:
    return _between(call, *(0, *bounds)[-2:])


@rule(aten.randperm.default)
def _randperm(call: Call, count: int, **_: Any) -> Expression:
    return _drawn(call, net.argsort(_bits(call)))


@decomposition(aten.uniform)
def _uniform(x: Any, low: float = 0, high: float = 1, **_: Any) -> Any:
    return torch.rand_like(x) * (high - low) + low


@decomposition(aten.normal_)
def _normal(x: Any, mean: float = 0, std: float = 1, **_: Any) -> Any:
    return x.copy_(torch.randn_like(x) * std + mean)
