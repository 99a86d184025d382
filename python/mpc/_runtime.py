"""mpc.h, with failures as exceptions."""

import ctypes
import functools
import math
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ._native import Error, runtime_library

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
# In the order of mpc_dtype.
DTYPES = [np.dtype(name) for name in ("f4", "f2", "bfloat16", "f8", "i8", "i4", "i2", "i1", "u1", "?")]
STATE_INTERNAL = 2
LOAN_ALIGNMENT = 256  # of GPU memory that is lent to a context

_STATUS = object()
_HANDLE, _RESULT = c_void_p, POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "plan_load": (_STATUS, c_char_p, _RESULT),
    "plan_free": (None, _HANDLE),
    "plan_entry_count": (c_size_t, _HANDLE),
    "plan_entry": (_HANDLE, _HANDLE, c_size_t),
    "plan_state_count": (c_size_t, _HANDLE),
    "plan_state": (_HANDLE, _HANDLE, c_size_t, POINTER(c_int)),
    "plan_is_host": (c_int, _HANDLE),
    "plan_is_training": (c_int, _HANDLE),
    "entry_name": (c_char_p, _HANDLE),
    "entry_input_count": (c_size_t, _HANDLE),
    "entry_output_count": (c_size_t, _HANDLE),
    "entry_program_count": (c_size_t, _HANDLE),
    "entry_input": (_HANDLE, _HANDLE, c_size_t, c_size_t),
    "entry_output": (_HANDLE, _HANDLE, c_size_t, c_size_t),
    "entry_has_checks": (c_int, _HANDLE),
    "plan_weight_count": (c_size_t, _HANDLE),
    "plan_weight": (_HANDLE, _HANDLE, c_size_t),
    "tensor_name": (c_char_p, _HANDLE),
    "tensor_dtype": (c_int, _HANDLE),
    "tensor_rank": (c_size_t, _HANDLE),
    "tensor_dims": (POINTER(c_int64), _HANDLE),
    "context_create": (_STATUS, _HANDLE, c_int, _RESULT),
    "context_free": (None, _HANDLE),
    "context_notes": (c_char_p, _HANDLE),
    "context_fallback_runs": (c_uint64, _HANDLE),
    "context_output": (_STATUS, _HANDLE, c_char_p, _RESULT),
    "select_entry": (_STATUS, _HANDLE, c_char_p),
    "set_input": (_STATUS, _HANDLE, c_char_p, c_void_p, c_size_t),
    "set_input_shape": (_STATUS, _HANDLE, c_char_p, POINTER(c_int64), c_size_t),
    "set_output": (_STATUS, _HANDLE, c_char_p, c_void_p, c_size_t),
    "input_buffer": (_STATUS, _HANDLE, c_char_p, _RESULT),
    "lend_buffer": (_STATUS, _HANDLE, c_char_p, c_void_p, c_size_t),
    "run": (_STATUS, _HANDLE),
    "enqueue": (_STATUS, _HANDLE, c_void_p),
    "wait": (_STATUS, _HANDLE),
    "load_weights": (_STATUS, _HANDLE, c_void_p, c_size_t),
    "follow_weights": (_STATUS, _HANDLE, c_void_p, c_size_t),
    "check_weights": (_STATUS, _HANDLE),
    "read_state": (_STATUS, _HANDLE, c_char_p, c_void_p, c_size_t),
    "reset_state": (_STATUS, _HANDLE, c_char_p),
    "write_state": (_STATUS, _HANDLE, c_char_p, c_void_p, c_size_t),
}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a plan."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def size_of(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


@functools.cache
def api(on_host: bool) -> ctypes.CDLL:
    library = runtime_library(on_host)

    def check(status: Any, *_: Any) -> Any:
        if status:
            raise Error(library.mpc_last_error().decode(errors="replace"))

    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, "mpc_" + name)
        function.argtypes = parameters
        function.restype = c_int if result is _STATUS else result
        if result is _STATUS:
            function.errcheck = check
    return library


def describe(library: ctypes.CDLL, tensor: int | c_void_p) -> TensorInfo:
    return TensorInfo(
        library.mpc_tensor_name(tensor).decode(errors="surrogateescape"),
        DTYPES[library.mpc_tensor_dtype(tensor)],
        tuple(library.mpc_tensor_dims(tensor)[: library.mpc_tensor_rank(tensor)]),
    )
