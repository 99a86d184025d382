"""One plan for a Dynamo graph at inference: for some shapes, and the weights of one module."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from . import _arrays, _cuda
from ._aliases import value_of
from ._compile import compile_translation
from ._importer import translate
from ._layouts import Layouts, apart, copy_with_strides, is_dense, memory_order
from ._native import Error
from ._spans import Form, Span, form_of
from ._watch import Watch
from ._writes import Loans, Writes

# The relative error that each precision promises.
_BOUNDS = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "auto": 1e-2, "bf16": 5e-2, "fp8": 0.3}


class DisagreementError(Exception):
    pass


class BadCallError(Exception):
    """PyTorch refuses these arguments. The graph may still compile for others."""


def _bound(graph: Any, options: Mapping[str, Any], on_gpu: bool) -> float:
    """The plan's own, unless PyTorch's result is less exact, through TF32 or 16-bit tensors."""
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)}
    return max(
        _BOUNDS[str(options.get("precision", "auto"))],
        _BOUNDS["tf32"] * on_gpu,
        2 * _BOUNDS["fp16"] * (torch.float16 in dtypes),
        2 * _BOUNDS["bf16"] * (torch.bfloat16 in dtypes),
    )


def _compare(outputs: Sequence[Any], expected: Sequence[Any], bound: float) -> None:
    for ours, theirs in zip(outputs, expected, strict=True):
        if not isinstance(theirs, torch.Tensor) or not theirs.is_floating_point():
            continue
        finite = theirs.isfinite()
        distance, size = (ours[finite].double() - theirs[finite]).norm(), theirs[finite].double().norm()
        if not distance <= bound * size:
            raise DisagreementError(f"an output is {distance / size:.2g} of its norm away from PyTorch's")


class _Closed(torch.nn.Module):
    """The graph as a function of its inputs alone."""

    def __init__(
        self, graph: Any, arguments: Sequence[Any], inputs: Sequence[int], span: Span | None
    ) -> None:
        super().__init__()
        self.body, self.positions, self.span = graph, list(inputs), span
        self.fixed = [None if isinstance(value, torch.Tensor) else value for value in arguments]
        self.weights: dict[str, tuple[int, list[int]]] = {}  # by buffer, its position and its way back
        for index, value in enumerate(arguments):
            if isinstance(value, torch.Tensor) and index not in inputs:
                axes = memory_order(value)
                self.register_buffer(f"weight{index}", value.detach().permute(axes))
                self.weights[f"weight{index}"] = index, [axes.index(axis) for axis in range(len(axes))]

    def forward(self, *inputs: Any) -> list[Any]:
        arguments = list(self.fixed)
        for name, (index, axes) in self.weights.items():
            weight = getattr(self, name)
            arguments[index] = weight if axes == sorted(axes) else weight.permute(axes)
        for index, value in zip(self.positions, inputs, strict=True):
            arguments[index] = value
        arguments = self.span.with_numbers(arguments) if self.span else arguments
        return [output for output in self.body(*arguments) if isinstance(output, torch.Tensor)]


def _check_writes(
    writes: Writes, arguments: Sequence[Any], foreseen: Collection[int], span: Span | None
) -> None:
    for name, position in writes.positions.items():
        if position not in foreseen or arguments[position].requires_grad:
            raise Error(f"it changes its input {name!r} in place")
        if span and not is_dense(arguments[position]):  # the trace saw a dense one, of which more are views
            raise Error(f"it changes its input {name!r}, which has gaps")


class Variant:
    """It takes the shapes of its `span`, or else just these. `written` are the arguments that may change."""

    def __init__(
        self,
        graph: Any,
        arguments: Sequence[Any],
        weights: Collection[int],
        written: Collection[int],
        span: Span | None,
        options: Mapping[str, Any],
    ) -> None:
        given = span.with_stand_ins(arguments) if span else arguments
        inputs = [i for i, value in enumerate(given) if isinstance(value, torch.Tensor) and i not in weights]
        gpu = _arrays.family_of(arguments).gpu
        self._like = torch.empty(0, device="cpu" if gpu is None else f"cuda:{gpu}")
        device = gpu if gpu is not None or _cuda.current_gpu() is not None else "cpu"
        closed = _Closed(graph, given, inputs, span)
        axes = span.axes_of({i: range(given[i].dim()) for i in inputs}) if span else ()
        translation = translate(closed, tuple(given[i] for i in inputs), writes=True, axes=axes)
        self._span, self._inputs = span, [index for index in inputs if given[index].numel()]
        self._writes = Writes(translation, self._inputs)
        _check_writes(self._writes, arguments, written, span)
        self._bound = _bound(graph, options, gpu is not None)
        options = {**options, **(span.adopt(translation) if span else {})}
        positions = {
            name: index for name, (index, _) in closed.weights.items() if name in translation.weights
        }
        if positions:
            constants = [name for name in translation.weights if name not in positions]
            options |= {"follow_weights": True, "fixed": constants}
        self._rehearse(graph, arguments, written)
        self._plan = compile_translation(translation, None, device, options)
        self._plan._ready()
        self._watch = Watch(self._plan._context, positions, arguments) if positions else None
        self._loans = (
            Loans(self._plan._context, self._writes.patched) if self._writes.patched and not span else None
        )
        self.uses = 0
        self.owners: list[weakref.ref[Any]] = []

    def _rehearse(self, graph: Any, arguments: Sequence[Any], written: Collection[int]) -> None:
        """Runs the graph on copies of what it changes, to see what PyTorch returns."""
        arguments = [
            copy_with_strides(x.detach()) if i in written else x for i, x in enumerate(apart(arguments))
        ]
        try:
            outputs = graph(*arguments)
        except Exception as error:
            raise BadCallError from error
        self._expected: list[Any] | None = [
            *outputs,
            *(arguments[i] for i in self._writes.positions.values()),
        ]
        layouts = self._layouts = Layouts(arguments, outputs)
        if self._span:
            examples = [*self._span.sizing.examples, *map(value_of, graph.graph.output_node().args[0])]
            self._resized = self._span.resizer(lambda value: layouts.resized(examples, value))
            layouts.check_same(self._resized(tuple(map(form_of, arguments))))

    def run(self, arguments: Sequence[Any], form: Form) -> list[Any] | None:
        """None if the weights have changed so much that they need a plan of their own."""
        if self._watch and not self._watch.refresh(arguments):
            return None
        if self._loans:
            self._loans.refresh(arguments)
        given = self._span.with_stand_ins(arguments) if self._span else arguments
        expected, self._expected = self._expected, None
        outputs = self._plan._run([given[i] for i in self._inputs], _arrays.family_of([self._like]))
        self.uses += 1
        layouts = self._resized(form) if self._span else self._layouts
        if expected is not None:
            self._check(arguments, outputs, layouts, expected)
        self._writes.apply(arguments, outputs)
        return layouts.apply(arguments, outputs[: self._writes.n_results])

    def _check(
        self, arguments: Sequence[Any], outputs: Sequence[Any], layouts: Layouts, expected: Any
    ) -> None:
        """Before the first run has changed anything."""
        results, positions = outputs[: self._writes.n_results], self._writes.positions.values()
        if [each.shape for each in results] != layouts.shapes:
            raise DisagreementError("its plan gives other shapes than it does")
        copies = [copy_with_strides(x) if i in positions else x for i, x in enumerate(arguments)]
        self._writes.apply(copies, outputs)
        _compare([*layouts.apply(copies, results), *(copies[i] for i in positions)], expected, self._bound)
