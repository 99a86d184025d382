"""A loaded plan."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int
from functools import cached_property
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _cuda, _refit, _runtime
from ._context import Context, Handle
from ._entry import Entry, one_or_tuple
from ._native import Error
from ._runtime import TensorInfo, describe, encode

FilePath: TypeAlias = str | os.PathLike[str]
# "cpu", "cuda", "cuda:N", N, or a torch.device.
Device: TypeAlias = object

NO_GPU = "there is no usable GPU, so the plan runs on the CPU, which is slow"


def resolve_device(device: Device) -> int | None:
    """A GPU's number, or None for the host. By default the current GPU, if there is one."""
    if device is None:
        return _cuda.current_gpu()
    match = re.fullmatch(r"cpu|cuda|(?:cuda:)?(\d{1,4})", str(device))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if match[0] == "cuda":
        return _cuda.current_gpu() or 0
    return int(match[1]) if match[1] else None


def _open(path: FilePath, on_host: bool) -> tuple[ctypes.CDLL, Handle]:
    api, name = _runtime.api(on_host), os.fsencode(path)
    if b"\0" in name:
        raise ValueError("embedded null byte")
    return api, Handle(api.mpc_plan_load, api.mpc_plan_free, name)


class Plan:
    """A compiled model on one device, from `load` or `compile`. Threads that share it take turns."""

    __module__ = "mpc"

    def __init__(self, path: FilePath, device: Device) -> None:
        gpu = resolve_device(device)
        api, plan = _open(path, gpu is None)
        notes = [NO_GPU] if device is None and gpu is None and not api.mpc_plan_is_host(plan) else []
        if device is None and gpu is not None and api.mpc_plan_is_host(plan):
            gpu = None
            api, plan = _open(path, True)
        self._attach(Context(api, plan, gpu, notes))

    def _attach(self, context: Context) -> None:
        api, plan = self._api, self._plan = context.api, context.plan
        self._context = context
        self._is_training = bool(api.mpc_plan_is_training(plan))
        entries = [Entry(self._context, i) for i in range(api.mpc_plan_entry_count(plan))]
        self._first, self._entries = entries[0], {entry.name: entry for entry in entries}

    @property
    def entries(self) -> Mapping[str, Entry]:
        """The entry points by name. A call, `step`, `inputs` and `outputs` are the first one's."""
        return MappingProxyType(self._entries)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """In the order of a call's arguments. Of several shapes, the largest."""
        return self._first.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._first.outputs

    @property
    def device(self) -> str:
        """Where it runs: "cuda:N", or "cpu" for the host target."""
        return self._context.device

    @property
    def fallback_runs(self) -> int:
        """How many finished runs left the checked range, and so took the plan's slower FP32 fallback."""
        return self._context.fallback_runs

    def __repr__(self) -> str:
        return f"<mpc.Plan {self._first._signature()} on {self.device}>"

    def __reduce__(self) -> Any:
        raise TypeError("a plan cannot be pickled or copied: load its file again")

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        """Returns the output, or a tuple of several, as new arrays of the inputs' kind."""
        if self._is_training:
            raise Error("a run of this plan changes its weights: call step()")
        return one_or_tuple(self._first._run(self._first._in_order(inputs, named_inputs)))

    def step(self, /, *inputs: Any, **named_inputs: Any) -> float:
        """Trains on one batch, and returns its loss."""
        self._require_training()
        (loss,) = self._first._run(self._first._in_order(inputs, named_inputs), loss_only=True)
        return float(loss.item())

    def evaluate(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        """The model's outputs in inference mode, with the weights as they are now. No state changes."""
        self._require_training()
        if "evaluate" not in self._entries:
            raise Error("the plan has no entry 'evaluate': compile it with evaluate=True")
        return self._entries["evaluate"](*inputs, **named_inputs)

    @property
    def lr(self) -> float:
        """The learning rate of the next step. It may be set."""
        return float(self._read(self._rate()).item())

    @lr.setter
    def lr(self, rate: float) -> None:
        if not 0 <= rate < float("inf"):
            raise ValueError(f"the learning rate must be finite and not negative, not {rate}")
        info = self._rate()
        self._write(info, np.full(info.shape, rate, info.dtype))

    def new_context(self) -> "Plan":
        """The plan as it was loaded, with its own state and memory, over the same weights on the device."""
        other = Plan.__new__(Plan)
        other._attach(Context(self._api, self._plan, self._context.gpu, []))
        other._ready()
        return other

    @property
    def states(self) -> Mapping[str, TensorInfo]:
        """What the plan keeps from one run to the next, by name, in the types in which it is stored."""
        return MappingProxyType(self._all_states)

    def read_state(self, name: str) -> NDArray[Any]:
        """A copy of a state, after the runs so far."""
        return self._read(self._state(name))

    def write_state(self, name: str, value: Any) -> None:
        """Replaces a state. The value is a number or an array that broadcasts to its shape."""
        self._write(self._state(name), self._as_state(name, value))

    def _as_state(self, name: str, value: Any) -> NDArray[Any]:
        info, given = self._state(name), _arrays.to_numpy(value)
        try:
            given = np.broadcast_to(given, info.shape)
        except ValueError:
            raise ValueError(f"state {name!r} must have shape {info.shape}, not {given.shape}") from None
        return _arrays.convert(given, info, "state")

    def reset_state(self, *names: str) -> None:
        """Gives these states, or else all, the values that they had when the plan was loaded."""
        chosen: list[bytes | None] = [encode(self._state(name).name) for name in names]
        with self._context.lock:
            for name in chosen or [None]:
                self._api.mpc_reset_state(self._ready(), name)

    def state_dict(self, *, optimizer: bool = False) -> dict[str, NDArray[Any]]:
        """Copies of the weights and buffers under PyTorch's names, and the optimizer's state if asked."""
        with self._context.lock:
            return {name: self._read(info) for name, info in self._states(optimizer).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` or PyTorch's gives. Nothing changes unless all of it fits.

        An inference plan must have been compiled with `refit=True`.
        """
        if not self._is_training:
            buffers = {name: self._as_state(name, state[name]) for name in state if name in self.states}
            with self._context.lock:
                _refit.load_weights(
                    self._context, {name: state[name] for name in state if name not in buffers}
                )
                for name, array in buffers.items():
                    self._write(self._state(name), array)
            return
        known, weights = self._states(True), self._states(False)
        unknown = [name for name in state if name not in known]
        missing = [
            name for name in (weights if state.keys() <= weights.keys() else known) if name not in state
        ]
        if unknown or missing:
            raise ValueError(f"the plan has no state {unknown}" if unknown else f"missing state {missing}")
        arrays = {
            name: _arrays.convert(_arrays.to_numpy(state[name]), known[name], "state") for name in state
        }
        for name, array in arrays.items():
            if array.shape != known[name].shape:
                raise ValueError(f"state {name!r} must have shape {known[name].shape}, not {array.shape}")
        with self._context.lock:
            for name, array in arrays.items():
                self._write(known[name], array)

    def _require_training(self) -> None:
        if not self._is_training:
            raise Error("this is an inference plan: compile with train=True for steps and state")

    def _list_states(self, internal: bool) -> dict[str, TensorInfo]:
        states, kind = {}, c_int()
        for i in range(self._api.mpc_plan_state_count(self._plan)):
            tensor = self._api.mpc_plan_state(self._plan, i, byref(kind))
            if internal or kind.value != _runtime.STATE_INTERNAL:
                info = describe(self._api, tensor)
                states[info.name] = info
        return states

    def _states(self, internal: bool) -> dict[str, TensorInfo]:
        self._require_training()
        return self._list_states(internal)

    @cached_property
    def _all_states(self) -> dict[str, TensorInfo]:
        return self._list_states(True)

    def _state(self, name: str) -> TensorInfo:
        if name not in self._all_states:
            raise ValueError(f"the plan has no state {name!r}")
        return self._all_states[name]

    def _rate(self) -> TensorInfo:
        self._require_training()
        return TensorInfo("lr", np.dtype(np.float32), ())

    def _read(self, info: TensorInfo) -> NDArray[Any]:
        array = np.empty(info.shape, info.dtype)
        with self._context.lock:
            self._api.mpc_read_state(self._ready(), encode(info.name), array.ctypes.data, array.nbytes)
        return array

    def _write(self, info: TensorInfo, array: NDArray[Any]) -> None:
        with self._context.lock:
            self._api.mpc_write_state(self._ready(), encode(info.name), array.ctypes.data, array.nbytes)

    def _ready(self) -> Handle:
        return self._context.ready()

    def _run(self, values: Sequence[Any], family: _arrays.Family | None = None) -> list[Any]:
        return self._first._run(values, family)


def load(path: FilePath, *, device: Device = None) -> Plan:
    """Loads a plan file, ready to run. `device` is "cuda", "cuda:N" or "cpu"; by default the current GPU."""
    plan = Plan(path, device)
    plan._ready()
    return plan
