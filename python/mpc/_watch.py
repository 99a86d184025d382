"""Keeps a plan's weights equal to PyTorch's live tensors.

The plan hashes their bytes on the GPU before each run, since a tensor's version counter misses writes through
`.data`, NumPy or another library, and a tensor made in inference mode has none. The host only has to tell it
when one has moved.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _arrays
from ._context import Context
from ._layouts import memory_order
from ._refit import as_weights, replaceable_weights

_ALIGNMENT = 16


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes these of a call's arguments, which may be hundreds, four times as fast as a loop does."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda arguments: [arguments[position] for position in positions]


class Watch:
    """For a plan that was compiled with `follow_weights`, from weights that were put in their `memory_order`.

    It keeps addresses and not tensors, so call `refresh` before each run. `positions` says where each weight
    is among a call's arguments.
    """

    def __init__(self, context: Context, positions: Mapping[str, int], arguments: Sequence[Any]) -> None:
        self._context, known = context, replaceable_weights(context)
        self._infos = list(known.values())
        self._positions = [positions[name] for name in known]
        self._pick = picker(self._positions)
        self._addresses: list[int] = []
        self._copies: dict[int, Any] = {}  # by position, of the weights that the plan cannot read in place
        # A call whose tensors are all on the CPU runs on the plan's own stream, and waits.
        self._has_own_stream = context.gpu is not None and _arrays.family_of(arguments).gpu is None

    def refresh(self, arguments: Sequence[Any]) -> bool:
        """False if the weights' values need another plan. Dynamo guards their shapes and types."""
        if self._context.is_outgrown():
            return False
        addresses = list(map(torch.Tensor.data_ptr, self._pick(arguments)))
        if addresses != self._addresses:
            self._follow(arguments)
            self._addresses = addresses
        for position, copy in self._copies.items():
            weight = arguments[position].detach()
            copy.copy_(weight.permute(memory_order(weight)))
        if self._copies and self._has_own_stream:
            torch.cuda.current_stream(self._context.gpu).synchronize()
        return True

    def _follow(self, arguments: Sequence[Any]) -> None:
        context, copies, addresses = self._context, {}, {}
        for info, position in zip(self._infos, self._positions, strict=True):
            weight = arguments[position].detach()
            weight = weight.permute(memory_order(weight))
            is_dense = weight.is_contiguous() and not weight.is_neg()
            if not is_dense or weight.data_ptr() % _ALIGNMENT or str(weight.device) != context.device:
                with torch.inference_mode(False):
                    weight = copies[position] = torch.empty(
                        info.shape, dtype=weight.dtype, device=context.device
                    )
            addresses[info] = weight.data_ptr()
        weights = as_weights(addresses)
        context.api.mpc_follow_weights(context.ready(), weights, len(weights))
        self._copies = copies
