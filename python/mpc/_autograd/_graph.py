"""A Dynamo graph that trains. A plan is compiled at the first call whose shapes no earlier one takes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

from .._aliases import value_of
from .._layouts import Layouts, is_dense
from .._native import Error
from .._spans import Form, Span, Spans, form_of
from .._watch import picker
from .._writes import SHARED, share_memory
from ._build import Built, Ports, build
from ._function import MpcFunction, Pool
from ._mode import call_obstacle
from ._passes import Signature
from ._rehearsal import Rehearsal


def _resized(
    built: Built, first: Layouts, examples: Sequence[Any], value: Callable[[Any], Any]
) -> tuple[Ports, Layouts]:
    """`examples` are Dynamo's, for the arguments and then the rehearsal's results."""
    layouts = first.resized(examples, value)
    shapes = [getattr(examples[i], "shape", [examples[i]]) for i in built.positions]
    inputs = [port.resized(list(map(value, x))) for port, x in zip(built.inputs, shapes, strict=True)]
    shapes = [*layouts.computed_shapes(), *(inputs[index].shape for index in built.written)]
    return Ports(inputs, [port.resized(x) for port, x in zip(built.outputs, shapes, strict=True)]), layouts


@contextlib.contextmanager
def _outside_of_blocks() -> Iterator[None]:
    """A trace needs version counters, and a checkpoint around the call must not count what it saves."""
    has_gradients = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients),
        _disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


class _Variant:
    """It takes the shapes of its `span`, or else just these."""

    def __init__(
        self,
        graph: Any,
        arguments: Sequence[Any],
        weights: Collection[int],
        span: Span | None,
        options: Mapping[str, Any],
    ) -> None:
        rehearsal = Rehearsal(graph, arguments)
        self._empties = [
            (place, value.shape, value.dtype)
            for place, value in enumerate(rehearsal.values[index] for index in rehearsal.layouts.computed)
            if not value.numel()
        ]
        if span and self._empties:
            raise Error("an output has no elements")
        built = build(graph, arguments, weights, rehearsal, span, options)
        # A weight is used where it lies. Any other is passed as data is.
        in_place = {i for i in weights if is_dense(arguments[i]) and arguments[i].device == built.device}
        self._pool = Pool(signature := Signature(built, in_place, span is not None))
        self._span, self._n_outputs = span, rehearsal.n_outputs
        self._shaped = Ports(built.inputs, built.outputs), rehearsal.layouts
        if span:
            examples = [*span.sizing.examples, *map(value_of, rehearsal.results)]
            self._resized = span.resizer(functools.partial(_resized, built, rehearsal.layouts, examples))
            rehearsal.layouts.check_same(self._resized(tuple(map(form_of, arguments)))[1])
        self._writes = [built.positions[i] for i in built.written if i not in signature.updated]
        self._written = [built.positions[i] for i in built.written]
        self._pick_inputs = picker(built.positions)
        self._pick_differentiated = picker(built.differentiated)
        self._is_private = not self._shares_written_memory(arguments)

    def _shares_written_memory(self, arguments: Sequence[Any]) -> bool:
        return share_memory([arguments[position] for position in self._written], arguments)

    def accepts(self, arguments: Sequence[Any]) -> bool:
        return not self._shares_written_memory(arguments) if self._writes else self._is_private

    def run(self, arguments: Sequence[Any], form: Form) -> Sequence[Any]:
        ports, layouts = self._resized(form) if self._span else self._shaped
        inputs = self._pick_inputs(self._span.with_stand_ins(arguments) if self._span else arguments)
        outputs = list(MpcFunction.apply(self._pool, ports, inputs, *self._pick_differentiated(inputs)))
        for position in reversed(self._writes):
            arguments[position].copy_(outputs.pop())
        for place, shape, dtype in self._empties:
            outputs.insert(place, torch.empty(shape, dtype=dtype))
        return tuple(layouts.complete(arguments, outputs)[: self._n_outputs])


class DifferentiableGraph:
    """`weights` are the positions of the parameters and buffers among the graph's arguments."""

    def __init__(
        self, graph: Any, weights: Collection[int], options: Mapping[str, Any], warn: Callable[[object], None]
    ) -> None:
        self._graph, self._options, self._warn = graph, options, warn
        self._weights = set(weights)
        self._spans = Spans(graph, self._weights)
        self._variants: dict[Span | Form, _Variant | None] = {}
        self._lock, self._warned = threading.RLock(), False

    def __call__(self, *arguments: Any) -> Any:
        form = self._spans.form_of(arguments)
        variant = self._variant_for(arguments, form)
        if variant and not variant.accepts(arguments):
            self._warn_once(SHARED)
            variant = None
        return variant.run(arguments, form) if variant else self._graph(*arguments)

    def _variant_for(self, arguments: Sequence[Any], form: Form) -> _Variant | None:
        """None if PyTorch must take this call."""
        if reason := call_obstacle():
            self._warn_once(reason)
            return None
        with self._lock:
            while (key := self._spans.choose(form, arguments) or form) not in self._variants:
                span = key if isinstance(key, Span) else None
                if len(self._variants) < (limit := torch._dynamo.config.recompile_limit):
                    self._compile(arguments, key, span)
                elif span:  # another may fit
                    self._spans.close()
                else:
                    self._warn_once(f"it has more than {limit} shapes (torch._dynamo.config.recompile_limit)")
                    return None
            return self._variants[key]

    def _compile(self, arguments: Sequence[Any], key: Span | Form, span: Span | None) -> None:
        try:
            with _outside_of_blocks():
                self._variants[key] = _Variant(self._graph, arguments, self._weights, span, self._options)
        except Exception as error:  # PyTorch can still run the graph, whatever went wrong
            if span:
                self._spans.refuse(span, error)
            else:
                self._variants[key] = None
                self._warn_once(error if isinstance(error, Error) else repr(error))

    def _warn_once(self, reason: object) -> None:
        if not self._warned:
            self._warned = True
            self._warn(reason)
