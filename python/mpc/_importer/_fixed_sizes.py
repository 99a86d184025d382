"""Keeps PyTorch from fixing a symbolic size needlessly, and finds the model's line where it does fix one."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._guards import SLoc
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .._native import PACKAGE

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{PACKAGE}/", contextlib.__file__, "<")


def own_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost frame of the model's own code, as a further line of a message. Empty without one."""
    own = [each for each in frames if not each.filename.startswith(_LIBRARIES)]
    return f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""


def line_that_fixes(size: Any) -> str:
    """For a size of a trace's input."""
    if not isinstance(size, torch.SymInt):
        return ""
    place = size.node.shape_env.replacements_slocs.get(size.node._expr)
    return (place and place.maybe_user_loc) or ""


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if rest or not isinstance(steps, torch.SymInt) or not dtype.is_floating_point:
        return None
    places = torch.arange(steps, dtype=torch.float64, device=device)
    return (places * (end - start) / torch.sym_max(steps - 1, 1) + start).to(dtype)


def _pixel_centres(count: Any, align_corners: bool, dtype: Any, device: Any) -> Any:
    places = 2 * torch.arange(count, device=device) - (count - 1)
    return (places / torch.sym_max(count - 1 if align_corners else count, 1)).to(dtype)


class _SymbolicForms(torch.overrides.TorchFunctionMode):
    """linspace fixes its number of steps, and max_pool1d its length unless it gives the indices too."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        is_pool = function is torch.nn.functional.max_pool1d or function is torch.max_pool1d
        if is_pool and arguments and isinstance(arguments[0].shape[-1], torch.SymInt):
            return torch.nn.functional.max_pool1d_with_indices(*arguments, **keywords)[0]
        if function is torch.linspace and (line := _linspace(*arguments, **keywords)) is not None:
            return line
        return function(*arguments, **keywords)


@contextlib.contextmanager
def keeping_sizes() -> Iterator[None]:
    """Around a trace. The shape of affine_grid's result is found through linspace too. PyTorch notes where it
    fixes a size, but often takes one of its own frames for the model's."""
    depth, own_place = len(traceback.extract_stack()), ShapeEnv._get_sloc

    def place(shape_env: Any, *given: Any) -> Any:
        return SLoc(own_place(shape_env, *given).framework_loc, own_line(traceback.extract_stack()[depth:]))

    with (
        _SymbolicForms(),
        mock.patch("torch._decomp.decompositions._linspace_from_neg_one", _pixel_centres),
        mock.patch.object(ShapeEnv, "_get_sloc", place),
    ):
        yield
