"""Arithmetic, comparisons, logic, casts and activations. Operands are promoted as in PyTorch."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from .._rules import Call, aten, decomposition, rule
from .._syntax import Expression, Value, net

# The prelude has these under the same names, with the same further arguments.
_SAME = (
    *("abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "reciprocal"),
    *("relu", "relu6", "leaky_relu", "celu", "selu", "gelu", "silu", "mish", "softplus"),
    *("sigmoid", "hardsigmoid", "hardswish"),
)
_COMPARISONS = {getattr(aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC = {aten.logical_and: operator.and_, aten.logical_or: operator.or_, aten.logical_xor: operator.ne}


def _name(call: Call) -> str:
    return str(call.operator.overloadpacket.__name__)


def _pair(call: Call, a: Any, b: Any, dtype: Any = None) -> tuple[Any, Any]:
    """At least one of the two is a tensor."""
    return call.cast(a, dtype) if isinstance(b, Expression) else call.tensor(a, dtype), call.cast(b, dtype)


def _is_one(number: Any) -> bool:
    return isinstance(number, int | float) and number == 1


@rule(*(getattr(aten, name) for name in _SAME))
def _same(call: Call, x: Value, *rest: Any, **keywords: Any) -> Expression:
    if keywords.get("approximate") == "none":
        keywords = {}
    return getattr(net, _name(call))(call.cast(x), *rest, **keywords)  # type: ignore[no-any-return]


@rule(aten.elu)
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    """PyTorch's decomposition overflows on the side that it does not use, and its gradient is then NaN."""
    unit = (
        net.elu(x, alpha)
        if input_scale == 1
        else net.where(x > 0, x, alpha * net.expm1(net.clamp(x, max=0) * input_scale))
    )
    return unit if scale == 1 else unit * scale


@rule(aten.floor, aten.ceil, aten.round.default)
def _round(call: Call, x: Value) -> Any:
    return getattr(net, _name(call))(x) if x.dtype.is_floating_point else x


def _truncated(x: Expression) -> Expression:
    return net.where(x < 0, net.ceil(x), net.floor(x))


@rule(aten.trunc)
def _trunc(call: Call, x: Value) -> Expression:
    return _truncated(x) if x.dtype.is_floating_point else x


@rule(aten.neg)
def _neg(call: Call, x: Value) -> Expression:
    return -x


@rule(aten.sign, aten.sgn)
def _sign(call: Call, x: Value) -> Expression:
    if x.dtype.is_floating_point:
        return net.where(net.isnan(x), 0, net.sign(x))
    return x if x.dtype == torch.bool else net.sign(x)


@rule(aten.signbit)
def _signbit(call: Call, x: Value) -> Expression:
    return net.signbit(x) if x.dtype.is_floating_point else call.cast(x, torch.int64) < 0


@rule(aten.isnan, aten.isinf)
def _classify(call: Call, x: Value) -> Any:
    return getattr(net, _name(call))(x) if x.dtype.is_floating_point else net.zeros(call.shape, torch.bool)


@rule(aten.add, aten.sub, aten.rsub)
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b = _pair(call, *((b, a) if _name(call) == "rsub" else (a, b)))
    if call.dtype == torch.bool:
        return a | (b & bool(alpha) if not _is_one(alpha) else b)
    if not _is_one(alpha):
        b = call.cast(b * alpha) if not isinstance(b, Expression) else b * call.cast(alpha)
    return a + b if _name(call) == "add" else a - b


@rule(aten.mul)
def _mul(call: Call, a: Any, b: Any) -> Any:
    a, b = _pair(call, a, b)
    return a & b if call.dtype == torch.bool else a * b


@rule(aten.div)
def _div(call: Call, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    a, b = _pair(call, a, b)
    if rounding_mode != "trunc":
        return a // b if rounding_mode else a / b
    return _truncated(a / b) if call.dtype.is_floating_point else (a - net.fmod(a, b)) // b


@rule(aten.floor_divide, aten.remainder, aten.fmod)
def _binary(call: Call, a: Any, b: Any) -> Any:
    return getattr(net, _name(call))(*_pair(call, a, b))


@rule(aten.maximum, aten.minimum)
def _extreme(call: Call, a: Any, b: Any) -> Any:
    a, b = _pair(call, a, b)
    if call.dtype == torch.bool:
        return a | b if _name(call) == "maximum" else a & b
    return getattr(net, _name(call))(a, b)


@rule(aten.pow)
def _pow(call: Call, a: Any, b: Any) -> Any:
    a, is_number = call.tensor(a), isinstance(b, int | float)
    if is_number and b in (0, 1, 2, 3):
        return net.ones(call.shape, call.dtype) if b == 0 else a if b == 1 else a ** int(b)
    if not call.dtype.is_floating_point and not (is_number and b > 0):
        return NotImplemented
    if is_number and abs(b) == 0.5:
        return net.sqrt(a) if b > 0 else net.rsqrt(a)
    return a ** call.cast(b)


@rule(*_COMPARISONS)
def _compare(call: Call, a: Value, b: Any) -> Any:
    def example(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="meta")
        return 0 if isinstance(x, torch.SymInt) else 0.0 if isinstance(x, torch.SymFloat) else x

    dtype = torch.result_type(example(a), example(b))
    if dtype == torch.bool and _name(call) not in ("eq", "ne"):
        dtype = torch.uint8
    return _COMPARISONS[call.operator.overloadpacket](*_pair(call, a, b, dtype))


@rule(*_LOGIC)
def _logic(call: Call, a: Value, b: Value) -> Any:
    function: Callable[..., Any] = _LOGIC[call.operator.overloadpacket]
    return function(*_pair(call, a, b))


@rule(aten.logical_not)
def _logical_not(call: Call, x: Value) -> Any:
    return ~call.cast(x)


@rule(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
def _bitwise(call: Call, a: Any, b: Any) -> Any:
    return getattr(net, _name(call))(*_pair(call, a, b))


@rule(aten.bitwise_not)
def _bitwise_not(call: Call, x: Value) -> Expression:
    return ~x if x.dtype == torch.bool else net.bitwise_xor(x, call.cast(-1))


@rule(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def _where(call: Call, condition: Value, a: Any, b: Any) -> Expression:
    return net.where(call.cast(condition, torch.bool), *_pair(call, a, b))


@rule(aten.masked_fill)
def _masked_fill(call: Call, x: Value, mask: Value, value: Any) -> Expression:
    return net.masked_fill(x, mask, call.cast(value))


@rule(aten.clamp, aten.clamp_min)
def _clamp(call: Call, x: Value, low: Any, high: Any = None) -> Any:
    dtype = torch.uint8 if call.dtype == torch.bool else call.dtype
    clamped = net.clamp(*(call.cast(each, dtype) for each in (x, low, high)))
    return clamped if dtype == call.dtype else call.cast(clamped)


@rule(aten.clamp_max)
def _clamp_max(call: Call, x: Value, high: Any) -> Any:
    return _clamp(call, x, None, high)


@rule(aten.hardtanh)
def _hardtanh(call: Call, x: Value, low: Any, high: Any) -> Expression:
    return net.relu6(x) if (low, high) == (0, 6) else net.hardtanh(x, call.cast(low), call.cast(high))


@rule(aten.log_sigmoid)
def _log_sigmoid(call: Call, x: Value) -> Expression:
    return net.logsigmoid(x)


@rule(aten.to, aten._to_copy, torch.ops.prims.convert_element_type)
def _to(call: Call, x: Value, *_: Any, **__: Any) -> Any:
    return call.cast(x)


@decomposition(aten.rrelu)
def _rrelu(x: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Any:
    slope = torch.rand_like(x) * (upper - lower) + lower if training else (lower + upper) / 2
    return torch.where(x > 0, x, x * slope)


@decomposition(aten.heaviside)
def _heaviside(x: Any, at_zero: Any) -> Any:
    """NaN gives 0."""
    return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))
