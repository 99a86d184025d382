"""Traces a recurrent layer as one operator of mpc's own.

PyTorch finds the shapes of its operators' results by tracing every step, and those of a packed sequence
depend on data. Here a packed sequence stays padded and keeps its lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .._native import Error

KINDS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

_library = torch.library.Library("mpc", "FRAGMENT")
_library.define(
    "recurrent(str kind, Tensor x, Tensor? lengths, Tensor[] starts, Tensor[] weights, bool biased, "
    "int n_layers, float dropout, bool training, bool bidirectional) -> Tensor[]"
)
_library.define("require(Tensor x, Tensor condition, str message) -> Tensor")
recurrent, require = torch.ops.mpc.recurrent.default, torch.ops.mpc.require.default
torch.library.register_fake(require, lambda x, *_: torch.empty_like(x), lib=_library)


@torch.library.register_fake(recurrent, lib=_library)  # type: ignore[untyped-decorator]
def _results(kind: str, x: Any, lengths: Any, starts: Sequence[Any], *rest: Any) -> list[Any]:
    width = (1 + rest[-1]) * starts[0].size(2)
    return [x.new_empty(*x.shape[:2], width), *(x.new_empty(start.shape) for start in starts)]


def _refuse() -> NoReturn:
    raise Error(
        "the model uses the data of a PackedSequence, whose size depends on the lengths: pass it only to "
        "recurrent layers and to pad_packed_sequence"
    )


class _Opaque:
    """Takes a tensor's place in a PackedSequence, and answers only what PyTorch's own layers ask."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse()


@dataclass
class _Data(_Opaque):
    padded: Any  # [steps, batch, features]

    def __post_init__(self) -> None:
        self.dtype, self.device = self.padded.dtype, self.padded.device

    def dim(self) -> int:
        return int(self.padded.dim()) - 1

    def size(self, axis: int) -> Any:
        return self.padded.size(axis) if axis == -1 else _refuse()


class _Longest(int):
    """Stands for the longest length, of which the number of steps is only a bound."""

    def __gt__(self, total_length: int) -> bool:
        return False


@dataclass
class _BatchSizes(_Opaque):
    lengths: Any
    steps: int
    device = torch.device("cpu")

    def __getitem__(self, step: int) -> Any:
        return self.lengths.size(0) if step == 0 else _refuse()

    def size(self, axis: int) -> int:
        return _Longest(self.steps)


def _pack(x: Any, lengths: Any, batch_first: bool) -> tuple[_Data, _BatchSizes]:
    x = x.transpose(0, 1) if batch_first else x
    return _Data(x), _BatchSizes(lengths, x.size(0))


def _unpack(data: _Data, sizes: _BatchSizes, batch_first: bool, value: float, steps: int) -> tuple[Any, Any]:
    x, longest = data.padded, sizes.lengths.max()
    if isinstance(steps, _Longest):
        message = "no sequence fills the input's steps: give pad_packed_sequence a total_length"
        x = require(x, longest == int(steps), message)
    elif steps < sizes.steps:
        x = require(x, longest <= steps, "a sequence is longer than pad_packed_sequence's total_length")
    steps = int(steps)
    x = x[:steps] if steps <= sizes.steps else torch.cat([x, x.new_zeros(steps - sizes.steps, *x.shape[1:])])
    is_past = torch.arange(steps, device=x.device)[:, None] >= sizes.lengths.to(x.device)
    x = x.masked_fill(is_past.reshape(*is_past.shape, *[1] * (x.dim() - 2)), value)
    return x.transpose(0, 1) if batch_first else x, sizes.lengths


def _layer(kind: str, x: Any, *rest: Any) -> tuple[Any, ...]:
    is_packed = isinstance(x, _Data)
    if not is_packed and not isinstance(rest[2], bool):
        raise Error(
            "an input is a PackedSequence: pass the padded tensor and the lengths, and pack them there"
        )
    lengths = rest[0].lengths if is_packed else None
    starts, weights, *settings = rest[is_packed:]
    batch_first = not is_packed and settings.pop()
    steps = x.padded if is_packed else x.transpose(0, 1) if batch_first else x
    y, *lasts = recurrent(
        kind, steps, lengths, list(starts) if kind == "lstm" else [starts], list(weights), *settings
    )
    return _Data(y) if is_packed else y.transpose(0, 1) if batch_first else y, *lasts


class WholeRecurrences(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not keywords and function in KINDS:
            return _layer(KINDS[function], *arguments)
        if function is torch._pack_padded_sequence:
            return _pack(*arguments)
        if function is torch._pad_packed_sequence and isinstance(arguments[0], _Data):
            return _unpack(*arguments)
        return function(*arguments, **keywords or {})
