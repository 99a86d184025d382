"""One entry point of a plan: its signature, and its runs."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int64, c_void_p
from typing import Any

from . import _arrays
from ._context import Context, Handle
from ._dlpack import Borrowed
from ._runtime import TensorInfo, describe, encode, size_of


class Entry:
    """A function of a plan, from `Plan.entries`. A plan's entries share its weights and state."""

    __module__ = "mpc"

    def __init__(self, context: Context, index: int) -> None:
        api = context.api
        self._context, self._entry = context, api.mpc_plan_entry(context.plan, index)
        self._name: bytes = api.mpc_entry_name(self._entry)
        self._subject = f"entry {self.name!r}" if index else "the plan"
        self._shapes: list[tuple[int, ...]] | None = None  # the inputs' in the latest run
        self._shaped_outputs: list[TensorInfo] = []
        self._input_sizes: list[int] = []
        self._before_run: Callable[[], None] | None = None
        self._has_checks = bool(api.mpc_entry_has_checks(self._entry))
        self._inputs = self._largest(api.mpc_entry_input, api.mpc_entry_input_count(self._entry))
        self._outputs = self._largest(api.mpc_entry_output, api.mpc_entry_output_count(self._entry))
        self._counts = _find_counts(self._outputs)

    def _largest(self, get: Callable[..., int], count: int) -> tuple[TensorInfo, ...]:
        api = self._context.api
        programs = range(api.mpc_entry_program_count(self._entry))
        return tuple(
            max((describe(api, get(self._entry, program, i)) for program in programs), key=size_of)
            for i in range(count)
        )

    @property
    def name(self) -> str:
        return self._name.decode(errors="surrogateescape")

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """In the order of a call's arguments. Of several shapes, the largest."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """A size that depends on the data is given as its capacity."""
        return tuple(info for i, info in enumerate(self._outputs) if i not in self._counts.values())

    def __repr__(self) -> str:
        return f"<mpc.Entry {repr(self.name)[1:-1]}{self._signature()}>"

    def __reduce__(self) -> Any:
        raise TypeError("an entry cannot be pickled or copied: load its plan's file again")

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        """Returns the output, or a tuple of several, as new arrays of the inputs' kind."""
        return one_or_tuple(self._run(self._in_order(inputs, named_inputs)))

    def _signature(self) -> str:
        def listed(infos: Sequence[TensorInfo]) -> str:
            return ", ".join(f"{repr(info.name)[1:-1]}: {info.dtype}{list(info.shape)}" for info in infos)

        return f"({listed(self._inputs)}) -> ({listed(self.outputs)})"

    def _in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        rest = [info.name for info in self._inputs[len(inputs) :]]
        if len(inputs) > len(self._inputs) or named.keys() != set(rest):
            names = [info.name for info in self._inputs]
            raise TypeError(
                f"{self._subject} takes {names}, but got {len(inputs)} by position and {list(named)}"
            )
        return [*inputs, *(named[name] for name in rest)]

    def _bind(self, context: Handle, borrowed: Sequence[Borrowed]) -> None:
        api, shapes = self._context.api, [each.shape for each in borrowed]
        for info, each in zip(self._inputs, borrowed, strict=True):
            if each.gpu not in (None, self._context.gpu):
                raise ValueError(
                    f"input {info.name!r} is on cuda:{each.gpu}, but the plan on {self._context.device}"
                )
        if shapes != self._shapes:
            self._shapes, self._shaped_outputs, tensor = None, [], c_void_p()
            for info, shape in zip(self._inputs, shapes, strict=True):
                api.mpc_set_input_shape(
                    context, encode(info.name), (c_int64 * len(shape))(*shape), len(shape)
                )
            for info in self._outputs:
                api.mpc_context_output(context, encode(info.name), byref(tensor))
                self._shaped_outputs.append(describe(api, tensor))
            pairs = zip(self._inputs, shapes, strict=True)
            self._input_sizes = [size_of(TensorInfo(info.name, info.dtype, shape)) for info, shape in pairs]
            self._shapes = shapes
        for info, each, size in zip(self._inputs, borrowed, self._input_sizes, strict=True):
            api.mpc_set_input(context, encode(info.name), each.address, size)

    def _run(
        self, values: Sequence[Any], family: _arrays.Family | None = None, loss_only: bool = False
    ) -> list[Any]:
        """With `loss_only` it returns just the first output, on the host."""
        api, family = self._context.api, family or _arrays.family_of(values)
        maker = _arrays.Family() if loss_only else family
        borrowed = [family.borrow(value, info) for value, info in zip(values, self._inputs, strict=True)]
        with self._context.lock:
            if self._before_run:
                self._before_run()
            context = self._context.select(self._name)
            self._bind(context, borrowed)
            outputs: list[Any] = []
            for info in self._shaped_outputs:
                if loss_only and outputs:
                    api.mpc_set_output(context, encode(info.name), None, 0)
                    continue
                output, address = maker.empty(info)
                api.mpc_set_output(context, encode(info.name), address, size_of(info))
                outputs.append(output)
            if family.gpu is None:
                api.mpc_run(context)
            else:
                try:
                    api.mpc_enqueue(context, family.stream)
                finally:
                    if loss_only or self._has_checks or not all(map(family.is_ordered, values)):
                        api.mpc_wait(context)
            self._context.warn_of_fallback(stacklevel=3)
        outputs = [maker.finish(output) for output in outputs]
        return self._cut_to_counts(outputs) if self._counts and not loss_only else outputs

    def _cut_to_counts(self, outputs: list[Any]) -> list[Any]:
        for index, counts in self._counts.items():
            outputs[index] = outputs[index][tuple(map(slice, outputs[counts].tolist()))]
        return [output for i, output in enumerate(outputs) if i not in self._counts.values()]


def _find_counts(outputs: Sequence[TensorInfo]) -> dict[int, int]:
    """For each output whose shape depends on the data, the place of the one that gives its true shape."""
    places = {(info.name, str(info.dtype), info.shape): i for i, info in enumerate(outputs)}
    wanted = {i: (f"{info.name}.counts", "int64", (len(info.shape),)) for i, info in enumerate(outputs)}
    return {i: places[key] for i, key in wanted.items() if key in places}


def one_or_tuple(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
