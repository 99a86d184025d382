"""Norms. One that has a module's own weights becomes the standard layer that declares them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._rules import Call, Unsupported, aten, decomposition, rule
from .._syntax import Value, net, stored
from .layers import declaring, owner, settings

Optional = Value | None


def _is_usual(eps: float) -> bool:
    """The standard layers refuse any other, which they take for a number of channels."""
    return 0 <= eps < 1


def _per_channel(values: Any, x: Value) -> Any:
    return net.reshape(values, 1, -1, *[1] * (x.ndim - 2))


def _affine(call: Call, y: Any, weight: Any, bias: Any, *others: Optional) -> Any:
    """`others` are the tensors whose type the result may have taken."""
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y if all(each is None or each.dtype == call.dtype for each in others) else call.cast(y)


def _channel_affine(call: Call, y: Any, x: Value, weight: Optional, bias: Optional) -> Any:
    gain, offset = (None if each is None else _per_channel(each, x) for each in (weight, bias))
    return _affine(call, y, gain, offset, weight, bias)


@rule(aten.layer_norm)
def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Optional, bias: Optional, eps: float, _: bool
) -> Any:
    if not _is_usual(eps):
        return NotImplemented
    sizes, options = [shape] if len(shape) > 1 else [], settings(eps=(eps, 1e-5))
    path = None if weight is None else owner(x, {"weight": weight, "bias": bias})
    if path is None:
        return _affine(
            call, net.layer_norm(x, *sizes, **options, elementwise_affine=False), weight, bias, weight, bias
        )
    return declaring(
        net.layer_norm(x, *sizes, **options, **settings(bias=(bias is not None, True))), path, weight, bias
    )


@decomposition(aten.native_layer_norm)
def _native_layer_norm(x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if not _is_usual(eps):
        return NotImplemented
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, True)
    return (
        torch.layer_norm(x, shape, weight, bias, eps),
        mean,
        ((x - mean).square().mean(dims, True) + eps).rsqrt(),
    )


@rule(aten.rms_norm)
def _rms_norm(call: Call, x: Value, shape: Sequence[int], weight: Optional, eps: float | None) -> Any:
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if not _is_usual(eps):
        return NotImplemented
    path = owner(x, {"weight": weight})
    if path is None:
        return _affine(call, net.rms_norm(x, shape, eps=eps, elementwise_affine=False), weight, None, weight)
    return declaring(net.rms_norm(x, shape, eps=eps), path, weight)


@rule(aten.group_norm)
def _group_norm(
    call: Call, x: Value, groups: int, weight: Optional, bias: Optional, eps: float, _: bool
) -> Any:
    if not _is_usual(eps):
        return NotImplemented
    options = settings(eps=(eps, 1e-5))
    path = None if weight is None or bias is None else owner(x, {"weight": weight, "bias": bias})
    if path is None:
        return _channel_affine(call, net.group_norm(x, groups, **options, affine=False), x, weight, bias)
    return declaring(net.group_norm(x, groups, **options), path, weight, bias)


@rule(aten.instance_norm)
def _instance_norm(call: Call, x: Value, weight: Optional, bias: Optional, *arguments: Any) -> Any:
    """PyTorch's decomposition joins the batch and the channels, which channels-last keeps apart."""
    mean, _, uses_own_statistics, _, eps, _ = arguments
    if mean is not None or not uses_own_statistics or not _is_usual(eps):
        return NotImplemented
    options = settings(eps=(eps, 1e-5))
    path = None if weight is None or bias is None else owner(x, {"weight": weight, "bias": bias})
    if path is None:
        return _channel_affine(call, net.instance_norm(x, **options), x, weight, bias)
    return declaring(net.instance_norm(x, **options, affine=True), path, weight, bias)


@rule(aten.batch_norm)
def _batch_norm(call: Call, x: Value, *arguments: Any) -> Any:
    weight, bias, mean, variance, training, momentum, eps, _ = arguments
    names = "weight", "bias", "running_mean", "running_var"
    if training and not _is_usual(eps):
        raise Unsupported("eps must be at least 0 and below 1")
    is_standard = (
        _is_usual(eps)
        and mean is not None
        and (weight is None) == (bias is None)
        and (call.training or not training)
    )
    path = owner(x, dict(zip(names, arguments, strict=False))) if is_standard else None
    counter = call.weights.get(f"{path}.num_batches_tracked".lstrip("."))
    if path is None or counter is None or counter.dtype != torch.int64:
        if training:
            return _from_batch(call, x, weight, bias, mean, variance, momentum, eps)
        return _from_statistics(call, x, weight, bias, mean, variance, eps)
    options = settings(eps=(eps, 1e-5), momentum=(momentum, 0.1), affine=(weight is not None, True))
    options |= settings(training=(training or not call.training, True))
    layer = declaring(net.batch_norm(x, **options), path, weight, bias, mean, variance, counter)
    for statistic in (mean, variance) if training else ():  # the layer updates them, and the counter
        latest = net.latest(stored(statistic.weight))
        latest.weight = statistic.weight
        call.write(statistic, latest)
    return layer


def _from_statistics(
    call: Call, x: Value, weight: Optional, bias: Optional, mean: Value, variance: Value, eps: float
) -> Any:
    """One multiplication and one addition by constants, which fold into a neighbouring convolution."""
    scale = (1 if weight is None else weight) / net.sqrt(variance + eps)
    offset = (0 if bias is None else bias) - mean * scale
    return _affine(call, x, _per_channel(scale, x), _per_channel(offset, x), weight, bias, mean)


def _from_batch(call: Call, x: Value, weight: Optional, bias: Optional, *rest: Any) -> Any:
    mean, variance, momentum, eps = rest
    if mean is not None:
        count = math.prod([x.shape[0], *x.shape[2:]])
        wide = call.cast(x, torch.promote_types(x.dtype, mean.dtype))
        moments = net.moments(wide, [0, *range(2, x.ndim)])
        found = net.reshape(moments[0], -1), net.reshape(moments[1], -1) * (count / (count - 1))
        for running, new in zip((mean, variance), found, strict=True):
            blend = net.detach(running * (1 - momentum) + new * momentum)
            call.write(
                running, blend if wide is x and x.dtype == running.dtype else net.cast(blend, running.dtype)
            )
    y = net.batch_norm(x, **settings(eps=(eps, 1e-5)), affine=False, track_running_stats=False)
    return _channel_affine(call, y, x, weight, bias)


def _batch_statistics(x: Any, training: bool, eps: float) -> tuple[Any, Any]:
    if not training:
        return x.new_empty(0), x.new_empty(0)
    dims = [0, *range(2, x.dim())]
    mean = x.mean(dims, True)
    return mean.flatten(), ((x - mean).square().mean(dims) + eps).rsqrt()


@decomposition(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def _native_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    training, _, eps = rest
    return torch.batch_norm(x, weight, bias, mean, variance, *rest, False), *_batch_statistics(
        x, training, eps
    )


@decomposition(aten._native_batch_norm_legit_no_training)
def _batch_norm_in_eval_mode(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    return _native_batch_norm(x, weight, bias, mean, variance, False, *rest)


@decomposition(aten._native_batch_norm_legit_functional)
def _functional_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    mean, variance = mean + 0, variance + 0
    return *_native_batch_norm(x, weight, bias, mean, variance, *rest), mean, variance
