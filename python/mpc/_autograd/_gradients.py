"""The memory that a backward pass writes the parameters' gradients to."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .._runtime import LOAN_ALIGNMENT
from ._build import Port


class GradientBlock:
    """One allocation with a place for each gradient."""

    def __init__(self, ports: Sequence[Port], device: Any) -> None:
        sizes = [-(-port.size // LOAN_ALIGNMENT) * LOAN_ALIGNMENT for port in ports]
        *self._offsets, total = itertools.accumulate(sizes, initial=0)
        self._ports = ports
        self._bytes = torch.empty(total, dtype=torch.uint8, device=device)
        self._storage = self._bytes.untyped_storage()
        self._tensors = self._tensors_in(self._bytes)
        self._own_uses = self._uses()
        self.addresses = [self._bytes.data_ptr() + offset for offset in self._offsets]

    def _tensors_in(self, block: Any) -> list[Any]:
        """They are no views of the block, so each has a version counter of its own."""
        storage = block.untyped_storage()
        return [
            block.new_empty(0, dtype=port.dtype).set_(
                storage, offset // port.dtype.itemsize, port.shape, port.strides
            )
            for port, offset in zip(self._ports, self._offsets, strict=True)
        ]

    def _uses(self) -> int:
        return int(torch._C._storage_Use_Count(self._storage._cdata))

    def is_held(self) -> bool:
        """Whether a tensor from `share` is still alive, as `.grad` is while gradients accumulate."""
        return self._uses() != self._own_uses

    def share(self) -> list[Any]:
        """Autograd takes over a tensor that nothing else refers to, and would copy the block's own."""
        return list(map(torch.Tensor.detach, self._tensors))

    def copy(self) -> list[Any]:
        return self._tensors_in(self._bytes.clone())
