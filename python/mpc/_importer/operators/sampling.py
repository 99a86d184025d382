"""Reading an image at places that a tensor gives, and cutting it into patches."""

from collections.abc import Sequence
from typing import Any

from .._rules import Call, aten, rule
from .._syntax import Expression, Value, net


@rule(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(
    call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Expression:
    modes, paddings = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
    return net.grid_sample(x, grid, modes[mode], paddings[padding], bool(align_corners))


@rule(aten.affine_grid_generator)
def _affine_grid(call: Call, theta: Value, size: Sequence[int], align_corners: bool) -> Expression:
    return net.affine_grid(theta, size, align_corners)


@rule("torchvision.roi_align.default")
def _roi_align(
    call: Call, x: Value, boxes: Value, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Expression:
    return net.roi_align(x, boxes, [height, width], scale, ratio, aligned)


@rule(aten.im2col)
def _unfold(call: Call, x: Value, *window: Any) -> Expression:
    return net.unfold(x, *window) if x.ndim == 4 else net.unfold(x[None], *window)[0]


@rule(aten.col2im)
def _fold(call: Call, x: Value, *window: Any) -> Expression:
    return net.fold(x, *window) if x.ndim == 3 else net.fold(x[None], *window)[0]
