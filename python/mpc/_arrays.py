"""The caller's kind of array: how to read one, which stream its work is on, and how to make an output."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _dlpack
from ._dlpack import Borrowed
from ._runtime import BFLOAT16, TensorInfo


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: a value cannot come from a module that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def gpu_of(value: Any) -> int | None:
    if is_instance(value, "torch", "Tensor"):
        return value.get_device() if value.is_cuda else None
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in (_dlpack.CUDA, _dlpack.CUDA_MANAGED) else None


def to_numpy(value: Any) -> NDArray[Any]:
    """Copies from a GPU if need be."""
    if is_instance(value, "torch", "Tensor"):
        if value.dtype == _torch_dtype(BFLOAT16):
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if is_instance(value, "cupy", "ndarray"):
        return np.asarray(value.get())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def convert(array: NDArray[Any], info: TensorInfo, role: str = "input") -> NDArray[Any]:
    """By the command line's rules: floats are rounded but must stay finite, and integers must not change."""
    if array.dtype == info.dtype:
        return np.asarray(array, order="C")
    is_float = info.dtype.kind == "f" or info.dtype == BFLOAT16
    from_integers = array.dtype.kind in "iub"
    if not (from_integers or (is_float and (array.dtype.kind == "f" or array.dtype == BFLOAT16))):
        raise TypeError(f"{role} {info.name!r} must be {info.dtype}, not {array.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(info.dtype, order="C")
    if not from_integers:
        lost = np.isfinite(array) != np.isfinite(converted)
    elif not is_float:
        lost = array != converted
    elif converted.itemsize >= 2 * array.itemsize:  # at least half of a float's bits are its digits
        return converted
    else:  # a long double holds both exactly
        lost = array.astype(np.longdouble) != converted.astype(np.float64)
    if lost.any():
        raise ValueError(f"{role} {info.name!r} holds {array[lost][0]}, which does not fit in {info.dtype}")
    return converted


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _borrow_torch(tensor: Any, info: TensorInfo) -> Borrowed:
    """Reads the tensor directly. DLPack gives the same, but takes ten times as long."""
    if tensor.dtype != _torch_dtype(info.dtype):
        raise TypeError(f"input {info.name!r} must be {info.dtype}, not {tensor.dtype}")
    tensor = tensor.resolve_neg().contiguous()
    return Borrowed(tensor, tensor.data_ptr(), tuple(tensor.shape), tensor.get_device())


class Family:
    """NumPy, and the base of the others."""

    gpu: int | None = None
    stream = 0

    def borrow(self, value: Any, info: TensorInfo) -> Borrowed:
        if gpu_of(value) is not None:
            return _dlpack.borrow(value, info, self.stream)
        array = convert(to_numpy(value), info)
        return Borrowed(array, array.ctypes.data, array.shape, None)

    def is_ordered(self, value: Any) -> bool:
        """Whether freeing or writing the value comes after the stream's work, so that a run may go on."""
        return False

    def empty(self, info: TensorInfo) -> tuple[Any, int]:
        """A new array and its address."""
        array = np.empty(info.shape, info.dtype)
        return array, array.ctypes.data

    def finish(self, output: Any) -> Any:
        return output


class _Torch(Family):
    def __init__(self, example: Any, gpu: int | None) -> None:
        self._torch, self._device, self.gpu = sys.modules["torch"], example.device, gpu
        if gpu is not None:
            self.stream = self._torch._C._cuda_getCurrentRawStream(gpu)

    def borrow(self, value: Any, info: TensorInfo) -> Borrowed:
        return _borrow_torch(value, info) if self.is_ordered(value) else super().borrow(value, info)

    def is_ordered(self, value: Any) -> bool:
        return isinstance(value, self._torch.Tensor) and value.is_cuda

    def empty(self, info: TensorInfo) -> tuple[Any, int]:
        tensor = self._torch.empty(info.shape, dtype=_torch_dtype(info.dtype), device=self._device)
        return tensor, tensor.data_ptr()


class _CuPy(Family):
    def __init__(self, example: Any, gpu: int) -> None:
        self._cupy, self._device, self.gpu = sys.modules["cupy"], example.device, gpu
        with self._device:
            self.stream = self._cupy.cuda.get_current_stream().ptr

    def borrow(self, value: Any, info: TensorInfo) -> Borrowed:
        if not self.is_ordered(value):
            return super().borrow(value, info)
        with value.device:
            return super().borrow(self._cupy.asarray(value, order="C"), info)

    def is_ordered(self, value: Any) -> bool:
        return isinstance(value, self._cupy.ndarray)

    def empty(self, info: TensorInfo) -> tuple[Any, int]:
        with self._device:
            array = self._cupy.empty(info.shape, info.dtype)
        return array, array.data.ptr


class _OtherGpu(Family):
    """A library that has no current stream to ask for, such as JAX."""

    gpu: int

    def __init__(self, example: Any, gpu: int) -> None:
        self._example, self.gpu = example, gpu

    def empty(self, info: TensorInfo) -> tuple[Any, int]:
        array = _dlpack.GpuArray(info, self.gpu)
        return array, array.address

    def finish(self, output: Any) -> Any:
        namespace = getattr(self._example, "__array_namespace__", None)
        return namespace().from_dlpack(output) if namespace else output


def family_of(values: Sequence[Any]) -> Family:
    """The kind of the first value that is on a GPU, or else that of the first value."""
    for value in values:
        gpu = gpu_of(value)
        if gpu is None:
            continue
        if is_instance(value, "torch", "Tensor"):
            return _Torch(value, gpu)
        return _CuPy(value, gpu) if is_instance(value, "cupy", "ndarray") else _OtherGpu(value, gpu)
    if values and is_instance(values[0], "torch", "Tensor") and values[0].is_cpu:
        return _Torch(values[0], None)
    return Family()
