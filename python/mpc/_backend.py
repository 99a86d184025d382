"""torch.compile(model, backend="mpc").

Dynamo hands over a graph whose arguments are the inputs, the weights and any symbolic sizes. A plan is
compiled at the first call whose shapes no earlier one takes. It follows its module's live weights.
"""

import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols

from ._aliases import read_data_as_detach
from ._autograd import DifferentiableGraph, call_obstacle, trains
from ._blocks import needs_inference_mode, read_inference_mode_as_no_grad
from ._floats import with_float_settings
from ._importer import Unsupported
from ._native import Error
from ._partition import partition
from ._runtime import DTYPES
from ._spans import Form, Span, Spans
from ._variant import BadCallError, DisagreementError, Variant
from ._writes import SHARED, share_memory, written_arguments

# The weights become inputs after this many plans in a row were wasted: their weights outgrew them within
# a few uses, or were gone after one.
_WASTED_PLANS, _FEW_USES = 2, 8
_MODES = {"max-autotune": {"tune": "full"}}


def _guard_weights() -> None:
    """By default Dynamo looks only at which objects a module holds. It would then keep a graph, and whatever
    `forward` read of the weights, after `module.half()`, `requires_grad_()` or an assignment to `.data`."""
    torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


_guard_weights()  # also for the frames that come before the first graph


def _warn(reason: object) -> None:
    warnings.warn(f"mpc leaves a graph to PyTorch: {reason}", stacklevel=2)


def _warn_of_part(reason: str) -> None:
    warnings.warn(f"mpc leaves part of a graph to PyTorch: it cannot compile {reason}", stacklevel=2)


def _is_weight(node: Any) -> bool:
    value = node.meta.get("example_value")
    is_buffer = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    return (is_buffer or isinstance(value, torch.nn.Parameter)) and not has_free_symbols(value)


def _argument_obstacle(value: Any) -> str | None:
    if isinstance(value, int | torch.SymInt | torch.SymBool | torch.SymFloat):
        return None
    if not isinstance(value, torch.Tensor):
        return f"it takes a {type(value).__name__}"
    if value.layout != torch.strided or value.is_nested or hasattr(value, "__tensor_flatten__"):
        return "an input is not a plain dense tensor"
    if str(value.dtype).removeprefix("torch.") not in (dtype.name for dtype in DTYPES):
        return f"an input has the type {value.dtype}"
    return None if value.device.type in ("cpu", "cuda") else f"an input is on the device '{value.device}'"


def _returns_data_as_numbers(graph: Any) -> bool:
    """As `x.item()` and the size of `x.nonzero()` do. Other numbers follow from the shapes."""
    from_data: set[Any] = set()
    for node in graph.nodes:
        value = node.meta.get("example_value")
        is_symbol = isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat)
        if node.op != "output" and not isinstance(value, torch.Tensor):
            reads_data = node.target == "item" or (is_symbol and free_unbacked_symbols(value))
            if reads_data or from_data.intersection(node.all_input_nodes):
                from_data.add(node)
    return bool(from_data.intersection(graph.output_node().all_input_nodes))


def _obstacle(module: Any) -> str | None:
    """The reason, if any, why a graph cannot be compiled for any arguments."""
    graph = module.graph
    if _returns_data_as_numbers(graph):
        return "it returns a Python number that depends on a tensor's values"
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        return "it switches gradients on or off for the code after it"
    for node in graph.nodes:
        if node.op == "placeholder" and (reason := _argument_obstacle(node.meta.get("example_value"))):
            return reason
        if node.op in ("get_attr", "call_module") and not isinstance(
            operator.attrgetter(node.target)(module), torch.fx.GraphModule
        ):
            return f"it holds '{node.target}' itself, where a change could not be seen"
    return None


class _Key(NamedTuple):
    shapes: Span | Form
    module: int  # the id of its first weight, since modules of one class share their graph


class _CompiledGraph:
    def __init__(self, graph: Any, weights: Sequence[int], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        self._written = written_arguments(graph)
        self._weights = [index for index in weights if index not in self._written]
        self._spans = Spans(graph, self._weights)
        self._lock = threading.RLock()
        self._variants: dict[_Key, Variant] = {}
        self._failed = self._warned = False
        self._wasted = 0

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            while self._may_take(arguments):
                form = self._spans.form_of(arguments)
                span = self._spans.choose(form, arguments)
                key = _Key(span or form, id(arguments[self._weights[0]]) if self._weights else 0)
                variant = self._variants.get(key) or self._inherit(key, arguments)
                if not variant and self._makes_weights_inputs():
                    continue
                if not variant and not self._has_room(key):
                    if span and not span.is_compiled:  # another may fit
                        self._spans.close()
                        continue
                    break
                try:
                    variant = variant or self._compile(key, arguments, span)
                except BadCallError:
                    break
                except Exception as error:  # PyTorch can still run the graph, whatever went wrong
                    self._give_up(span, error)
                    continue
                try:
                    if (outputs := variant.run(arguments, form)) is not None:
                        return outputs
                except DisagreementError as error:
                    self._give_up(span, error)
                self._retire(key, _FEW_USES)
        return self._graph(*arguments)

    def _may_take(self, arguments: Sequence[Any]) -> bool:
        if self._failed and not self._variants:
            return False
        is_shared = self._written and share_memory([arguments[i] for i in self._written], arguments)
        if reason := SHARED if is_shared else call_obstacle():
            self._warn_once(reason)
        return not reason

    def _makes_weights_inputs(self) -> bool:
        """It does when they keep costing compiles."""
        if self._failed or not self._weights or self._wasted < _WASTED_PLANS:
            return False
        self._weights = []
        self._spans.forget_weights()
        self._variants.clear()
        return True

    def _has_room(self, key: _Key) -> bool:
        limit = torch._dynamo.config.recompile_limit
        is_full = len({known.shapes for known in self._variants.copy()} - {key.shapes}) >= limit
        if is_full and not (isinstance(key.shapes, Span) and not key.shapes.is_compiled):
            self._warn_once(f"it has more than {limit} shapes (torch._dynamo.config.recompile_limit)")
        return not (is_full or self._failed)

    def _give_up(self, span: Span | None, error: Exception) -> None:
        if span:
            self._spans.refuse(span, error)
            return
        self._failed = True
        if isinstance(error, Unsupported):
            self._warn_once(f"it cannot compile {'; '.join(error.reasons)}")
        else:
            self._warn_once(error if isinstance(error, Error | DisagreementError) else repr(error))

    def _inherit(self, key: _Key, arguments: Sequence[Any]) -> Variant | None:
        """A module whose first weight was replaced keeps its plan."""
        for old, variant in self._variants.copy().items():
            owners = zip(variant.owners, self._weights, strict=True)
            is_heir = any(owner() is arguments[index] for owner, index in owners)
            if old.shapes == key.shapes and is_heir and variant.owners[0]() is None:
                self._variants.pop(old, None)
                return self._keep(key, variant, arguments)
        return None

    def _compile(self, key: _Key, arguments: Sequence[Any], span: Span | None) -> Variant:
        variant = Variant(self._graph, arguments, self._weights, self._written, span, self._options)
        return self._keep(key, variant, arguments)

    def _keep(self, key: _Key, variant: Variant, arguments: Sequence[Any]) -> Variant:
        """Until all of these weights are gone."""

        def forget(_: object) -> None:
            if (kept := self._variants.get(key)) and all(owner() is None for owner in kept.owners):
                self._retire(key, 1)

        variant.owners = [weakref.ref(arguments[index], forget) for index in self._weights]
        self._variants[key] = variant
        return variant

    def _retire(self, key: _Key, few_uses: int) -> None:
        if variant := self._variants.pop(key, None):
            self._wasted = self._wasted + 1 if variant.uses <= few_uses else 0

    def _warn_once(self, reason: object) -> None:
        if not self._warned:
            self._warned = True
            _warn(reason)


def _compile_part(graph: Any, options: Mapping[str, Any]) -> Any:
    if reason := _obstacle(graph):
        _warn(reason)
        return graph.forward
    weights = [i for i, node in enumerate(graph.graph.find_nodes(op="placeholder")) if _is_weight(node)]
    return (
        DifferentiableGraph(graph, weights, options, _warn)
        if trains(graph)
        else _CompiledGraph(graph, weights, options)
    )


def compile_graph(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Any:
    """The backend. `options` are those of mpc.compile that go to the command line."""
    _guard_weights()
    if needs_inference_mode(graph, example_inputs):
        _warn("it writes to an inference tensor in a block of inference_mode")
        return graph.forward
    read_inference_mode_as_no_grad(graph)
    read_data_as_detach(graph)
    options = _MODES.get(mode, {}) | dict(options or {})
    compile_part = functools.partial(_compile_part, options=options)
    return with_float_settings(graph, lambda plain: partition(plain, compile_part, _warn_of_part))
