"""The operators that a user defines as blocks in a .net file."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._native import Error
from ._rules import Call, Unsupported, rule
from ._syntax import Expression, identifier, net, string
from ._translator import tensors_in

_BLOCK = re.compile(r"^[ \t]*block\s+`(\w+)\.(\w+)`", re.M)
_CHECK = [
    "block as_traced(x, name, shape, dtype) {",
    '  assert(type(x) == "tensor" and x.shape == shape,',
    '         "the block ", name, " gives ", x, ", but PyTorch the shape ", shape)',
    "  return cast(x, dtype)",
    "}",
]
_FILES: dict[str, Path] = {}  # by the operator's name


def _call_block(name: str, call: Call, *operands: Any, **keywords: Any) -> list[Expression]:
    if call.operator._schema.is_mutable:
        raise Unsupported("a block cannot write to its arguments")
    result = Expression("call", identifier(name), operands, {identifier(k): v for k, v in keywords.items()})
    is_single = isinstance(call.result, torch.Tensor)
    return [
        net.as_traced(result if is_single else result[index], name, list(like.shape), like.dtype)
        for index, like in enumerate(tensors_in(call.result))
    ]


def define(path: str | os.PathLike[str]) -> None:
    file = Path(path).absolute()
    names = _BLOCK.findall(file.read_text(encoding="utf-8-sig"))
    if not names:
        raise Error(f"{file} defines no operator; name a block as in block `mylib.swish`(x) {{ ... }}")
    for namespace, name in names:
        if not hasattr(getattr(torch.ops, namespace), name):
            raise Error(
                f"{file}: PyTorch has no operator {namespace}::{name}; import what registers it first"
            )
    for namespace, name in names:
        rule(getattr(getattr(torch.ops, namespace), name))(
            functools.partial(_call_block, f"{namespace}.{name}")
        )
        _FILES[f"{namespace}.{name}"] = file


def with_includes(lines: Sequence[str]) -> list[str]:
    """A model's text after the files whose blocks it calls."""
    files = {file: None for name, file in _FILES.items() if any(identifier(name) in line for line in lines)}
    return [*(f"include {string(str(file))}" for file in files), *(_CHECK if files else []), *lines]
