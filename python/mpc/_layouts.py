"""Gives a plan's dense outputs the types, strides and sharing of PyTorch's, on which later code may rely."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ._native import Error


@dataclass(frozen=True)
class _Layout:
    dtype: Any
    device: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for an expanded or gapped view of something that is not at hand
    base: int | None  # what it is a view of, as an index into the arguments and then the outputs
    offset: int  # from the base's first element
    is_tracked: bool  # whether gradients pass through it to its base


def is_dense(tensor: Any) -> bool:
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return bool(tensor.permute(axes).is_contiguous())


def memory_order(tensor: Any) -> list[int]:
    """The permutation of its axes that makes it contiguous, as for channels-last, or else the identity."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return axes if not tensor.is_contiguous() and tensor.permute(axes).is_contiguous() else sorted(axes)


def memory_of(tensor: Any) -> int:
    """The same for all views of one storage, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def fills_memory(tensor: Any) -> bool:
    return is_dense(tensor) and bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def copy_with_strides(tensor: Any) -> Any:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def apart(arguments: Sequence[Any]) -> list[Any]:
    """Equal arguments of which no two share memory. Then each view among the outputs shows whose it is."""
    seen, values = set(), list(arguments)
    for index, value in enumerate(arguments):
        if isinstance(value, torch.Tensor) and value.numel():
            address = value.untyped_storage().data_ptr()
            if address in seen:
                values[index] = copy_with_strides(value.detach())
            seen.add(address)
    return values


def _is_tracked(tensor: Any, arguments: Sequence[Any]) -> bool:
    """A view that was made under no_grad says `requires_grad`, but passes no gradient on."""
    if not isinstance(tensor, torch.Tensor) or not tensor.requires_grad:
        return False
    return tensor.grad_fn is not None or any(tensor is each for each in arguments)


def _find_base(index: int, values: Sequence[Any], n_arguments: int) -> int | None:
    """An argument, or an output that fills its memory, which has the same memory as this output."""
    tensor, arguments = values[index], values[:n_arguments]
    # A detached tensor can be made from a tracked one, but not the other way round.
    outputs = sorted(range(n_arguments, len(values)), key=lambda i: not _is_tracked(values[i], arguments))
    is_tracked = _is_tracked(tensor, arguments)
    for position in (*range(n_arguments), *outputs):
        other = values[position]
        if is_tracked and position >= n_arguments and not _is_tracked(other, arguments):
            break
        if not isinstance(other, torch.Tensor) or other.dtype != tensor.dtype or not other.numel():
            continue
        if memory_of(other) == memory_of(tensor) and (position < n_arguments or fills_memory(other)):
            return None if position == index else position
    return None


def _describe(index: int, values: Sequence[Any], n_arguments: int) -> _Layout:
    tensor, base = values[index], _find_base(index, values, n_arguments)
    strides = tensor.stride() if base is not None or is_dense(tensor) else None
    offset = 0 if base is None else tensor.storage_offset() - values[base].storage_offset()
    is_tracked = _is_tracked(tensor, values[:n_arguments])
    return _Layout(tensor.dtype, tensor.device, tuple(tensor.shape), strides, base, offset, is_tracked)


def _addresses(layout: _Layout) -> Any:
    """What decides where its elements lie."""
    strides = layout.strides and [
        by for size, by in zip(layout.shape, layout.strides, strict=True) if size > 1
    ]
    return layout.shape, strides, layout.offset


def _conform(tensor: Any, layout: _Layout) -> Any:
    tensor = tensor.to(layout.device, layout.dtype)
    if layout.strides is None or layout.strides == tensor.stride():
        return tensor
    axes = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if all(size == 1 or wanted == found for size, wanted, found in axes):
        return tensor.as_strided(layout.shape, layout.strides)
    return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)


class Layouts:
    """Learnt from a run in PyTorch, on arguments that are `apart`.

    An output that is not a tensor follows from the shapes, and is kept.
    """

    def __init__(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
        values = [*arguments, *outputs]
        self._constants = [None if isinstance(output, torch.Tensor) else output for output in outputs]
        self._layouts = {
            index: _describe(index, values, len(arguments))
            for index in range(len(arguments), len(values))
            if isinstance(values[index], torch.Tensor)
        }
        # The outputs that are tensors, and no views of an argument or of another output.
        self.computed = [index - len(arguments) for index, each in self._layouts.items() if each.base is None]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [layout.shape for layout in self._layouts.values()]

    def computed_shapes(self) -> list[tuple[int, ...]]:
        return [layout.shape for layout in self._layouts.values() if layout.base is None]

    def resized(self, examples: Sequence[Any], value: Callable[[Any], Any]) -> "Layouts":
        """For other sizes. `examples` are Dynamo's for the arguments and the outputs, and `value` gives what
        a symbolic number of theirs now is."""
        other, outputs = copy.copy(self), examples[len(examples) - len(self._constants) :]
        other._constants = [None if isinstance(each, torch.Tensor) else value(each) for each in outputs]
        other._layouts = {}
        for index, layout in self._layouts.items():
            example, base = examples[index], examples[index if layout.base is None else layout.base]
            other._layouts[index] = replace(
                layout,
                shape=tuple(map(value, example.shape)),
                strides=layout.strides and tuple(map(value, example.stride())),
                offset=0 if layout.base is None else value(example.storage_offset() - base.storage_offset()),
            )
        return other

    def check_same(self, other: "Layouts") -> None:
        ours, theirs = ([*map(_addresses, x._layouts.values()), *x._constants] for x in (self, other))
        if ours != theirs:
            raise Error("its outputs have other strides than Dynamo expects")

    def apply(self, arguments: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        """From the outputs that are tensors, as a plan computed them, to all the outputs."""
        pairs = zip(self._layouts.values(), tensors, strict=True)
        return self.complete(arguments, [tensor for layout, tensor in pairs if layout.base is None])

    def complete(self, arguments: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        """From the `computed` outputs to all of them."""
        values: list[Any] = [*arguments, *self._constants]
        for output, tensor in zip(self.computed, tensors, strict=True):
            values[len(arguments) + output] = _conform(tensor, self._layouts[len(arguments) + output])
        for index, layout in self._layouts.items():
            if layout.base is not None:
                base = values[layout.base] if layout.is_tracked else values[layout.base].detach()
                values[index] = base.as_strided(
                    layout.shape, layout.strides, base.storage_offset() + layout.offset
                )
        return values[len(arguments) :]
