"""A Dynamo graph that trains. A plan has fixed shapes, so one is compiled for each set that is met."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from .._layouts import is_dense, memory_of
from .._native import Error
from .._watch import form_of, picker
from ._build import build
from ._function import MpcFunction, Pool
from ._mode import call_obstacle
from ._passes import Signature
from ._rehearsal import Rehearsal


class _Variant:
    def __init__(
        self, graph: Any, arguments: Sequence[Any], weights: Collection[int], options: Mapping[str, Any]
    ) -> None:
        rehearsal = Rehearsal(graph, arguments)
        built = build(graph, arguments, weights, rehearsal, options)
        # A weight is used where it lies. Any other is passed as data is.
        in_place = {i for i in weights if is_dense(arguments[i]) and arguments[i].device == built.device}
        self._pool = Pool(signature := Signature(built, in_place))
        self._positions, self._layouts, self._n_outputs = (
            built.positions,
            rehearsal.layouts,
            rehearsal.n_outputs,
        )
        self._empties = [
            (place, value.shape, value.dtype)
            for place, value in enumerate(rehearsal.values[index] for index in rehearsal.layouts.computed)
            if not value.numel()
        ]
        self._writes = [built.positions[i] for i in built.written if i not in signature.updated]
        self._written = [built.positions[i] for i in built.written]
        self._pick_inputs = picker(built.positions)
        self._pick_differentiated = picker(built.differentiated)
        self._is_private = not self._shares_written_memory(arguments)

    def _shares_written_memory(self, arguments: Sequence[Any]) -> bool:
        uses = Counter(memory_of(arguments[position]) for position in self._positions)
        return any(uses[memory_of(arguments[position])] > 1 for position in self._written)

    def accepts(self, arguments: Sequence[Any]) -> bool:
        """The plan takes its inputs for separate tensors, so a write to one must not show in another."""
        return not self._shares_written_memory(arguments) if self._writes else self._is_private

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        inputs = self._pick_inputs(arguments)
        outputs = list(MpcFunction.apply(self._pool, inputs, *self._pick_differentiated(inputs)))
        for position in reversed(self._writes):
            arguments[position].copy_(outputs.pop())
        for place, shape, dtype in self._empties:
            outputs.insert(place, torch.empty(shape, dtype=dtype))
        return tuple(self._layouts.complete(arguments, outputs)[: self._n_outputs])


class DifferentiableGraph:
    """`weights` are the positions of the parameters and buffers among the graph's arguments."""

    def __init__(
        self, graph: Any, weights: Collection[int], options: Mapping[str, Any], warn: Callable[[object], None]
    ) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._graph, self._options, self._warn = graph, options, warn
        self._weights = sorted(weights)
        self._others = sorted(set(range(len(placeholders))) - set(weights))
        self._variants: dict[Any, _Variant | None] = {}
        self._lock, self._warned = threading.RLock(), False

    def __call__(self, *arguments: Any) -> Any:
        variant = self._variant_for(arguments)
        if variant and not variant.accepts(arguments):
            self._warn_once("it writes to an input that shares its memory with another")
            variant = None
        return variant.run(arguments) if variant else self._graph(*arguments)

    def _key(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Dynamo guards the weights, but not a part's inputs, which come from PyTorch."""
        others = [arguments[index] for index in self._others]
        return (
            *map(form_of, others),
            *[getattr(each, "requires_grad", False) for each in others],
        )

    def _variant_for(self, arguments: Sequence[Any]) -> _Variant | None:
        """None if PyTorch must take this call."""
        if reason := call_obstacle():
            self._warn_once(reason)
            return None
        with self._lock:
            key = self._key(arguments)
            if key not in self._variants:
                if len(self._variants) >= (limit := torch._dynamo.config.recompile_limit):
                    self._warn_once(f"it has more than {limit} shapes (torch._dynamo.config.recompile_limit)")
                    return None
                self._variants[key] = self._compile(arguments)
            return self._variants[key]

    def _compile(self, arguments: Sequence[Any]) -> _Variant | None:
        try:
            return _Variant(self._graph, arguments, set(self._weights), self._options)
        except Exception as error:  # PyTorch can still run the graph, whatever went wrong
            self._warn_once(error if isinstance(error, Error) else repr(error))
            return None

    def _warn_once(self, reason: object) -> None:
        if not self._warned:
            self._warned = True
            self._warn(reason)
