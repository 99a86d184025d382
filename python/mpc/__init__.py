"""Compiles neural networks for NVIDIA GPUs, and runs the plans. See docs/reference/python.md."""

from ._compile import compile, define_operators
from ._entry import Entry
from ._export import export
from ._measure import Result, bench, explain
from ._native import Error
from ._plan import Plan, load
from ._register import register_backend as _register_backend
from ._runtime import TensorInfo

__all__ = [
    "Entry",
    "Error",
    "Plan",
    "Result",
    "TensorInfo",
    "bench",
    "compile",
    "define_operators",
    "explain",
    "export",
    "load",
]

_register_backend()
