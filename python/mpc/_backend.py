"""torch.compile(model, backend="mpc").

Dynamo hands over a graph whose arguments are the inputs, the weights and any symbolic sizes. A plan has fixed
shapes, so one is compiled at the first call with each set of them. It follows its module's live weights.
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

from . import _arrays, _cuda
from ._aliases import read_data_as_detach
from ._autograd import DifferentiableGraph, call_obstacle, trains
from ._compile import compile_translation
from ._floats import with_float_settings
from ._importer import Unsupported, translate
from ._layouts import Layouts, apart
from ._native import Error
from ._partition import partition
from ._runtime import DTYPES
from ._watch import Watch, form_of, memory_order

# The weights become inputs after this many plans in a row were wasted: their weights outgrew them within
# a few uses, or were gone after one.
_WASTED_PLANS, _FEW_USES = 2, 8
# The relative error that each precision promises.
_BOUNDS = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "auto": 1e-2, "bf16": 5e-2}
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


class _DisagreementError(Exception):
    pass


class _BadCallError(Exception):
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
            raise _DisagreementError(f"an output is {distance / size:.2g} of its norm away from PyTorch's")


class _Closed(torch.nn.Module):
    """The graph as a function of its inputs alone."""

    def __init__(self, graph: Any, arguments: Sequence[Any], inputs: Sequence[int]) -> None:
        super().__init__()
        self.body, self.positions = graph, list(inputs)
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
        return [output for output in self.body(*arguments) if isinstance(output, torch.Tensor)]


class _Variant:
    """A plan for one set of shapes, and the weights of one module."""

    def __init__(
        self, graph: Any, arguments: Sequence[Any], weights: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        tensors = {index: value for index, value in enumerate(arguments) if isinstance(value, torch.Tensor)}
        self._inputs = [index for index in tensors if index not in weights]
        gpu = _arrays.family_of(list(tensors.values())).gpu
        self._like = torch.empty(0, device="cpu" if gpu is None else f"cuda:{gpu}")
        device = gpu if gpu is not None or _cuda.current_gpu() is not None else "cpu"
        examples = tuple(arguments[index] for index in self._inputs)
        closed = _Closed(graph, arguments, self._inputs)
        translation = translate(closed, examples)
        positions = {
            name: index for name, (index, _) in closed.weights.items() if name in translation.weights
        }
        if positions:
            constants = [name for name in translation.weights if name not in positions]
            options = {**options, "follow_weights": True, "fixed": constants}
        self._inputs = [index for index in self._inputs if arguments[index].numel()]
        self._plan = compile_translation(translation, None, device, options)
        self._plan._ready()
        self._watch = Watch(self._plan._context, positions, arguments) if positions else None
        self._bound = _bound(graph, options, gpu is not None)
        # A graph that compiles has no side effects, so it can be run to see what PyTorch returns.
        arguments = apart(arguments)
        try:
            self._expected = graph(*arguments)
        except Exception as error:
            raise _BadCallError from error
        self._layouts = Layouts(arguments, self._expected)
        if [info.shape for info in self._plan.outputs] != self._layouts.shapes:
            raise Error("its plan gives other shapes than it does")
        self.uses = 0
        self.owners: list[weakref.ref[Any]] = []

    def run(self, arguments: Sequence[Any]) -> list[Any] | None:
        """None if the weights have changed so much that they need a plan of their own."""
        if self._watch and not self._watch.refresh(arguments):
            return None
        outputs = self._plan._run([arguments[i] for i in self._inputs], _arrays.family_of([self._like]))
        self.uses += 1
        results = self._layouts.apply(arguments, outputs)
        expected, self._expected = self._expected, None
        if expected is not None:
            _compare(results, expected, self._bound)
        return results


class _Key(NamedTuple):
    shapes: tuple[Any, ...]
    module: int  # the id of its first weight, since modules of one class share their graph


class _CompiledGraph:
    def __init__(self, graph: Any, options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, options
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._weights = [index for index, node in enumerate(placeholders) if _is_weight(node)]
        self._others = [index for index, node in enumerate(placeholders) if not _is_weight(node)]
        self._lock = threading.RLock()
        self._variants: dict[_Key, _Variant] = {}
        self._failed = self._warned = False
        self._wasted = 0

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            while variant := self._variant_for(arguments):
                try:
                    if (outputs := variant.run(arguments)) is not None:
                        return outputs
                except _DisagreementError as error:
                    self._failed = True
                    self._warn_once(error)
                self._retire(self._key(arguments), _FEW_USES)
        return self._graph(*arguments)

    def _key(self, arguments: Sequence[Any]) -> _Key:
        shapes = [form_of(arguments[index]) for index in self._others]
        return _Key(tuple(shapes), id(arguments[self._weights[0]]) if self._weights else 0)

    def _variant_for(self, arguments: Sequence[Any]) -> _Variant | None:
        """None if PyTorch must take this call."""
        if self._failed and not self._variants:
            return None
        if reason := call_obstacle():
            self._warn_once(reason)
            return None
        key = self._key(arguments)
        variant = self._variants.get(key) or self._inherit(key, arguments)
        if variant or self._failed:
            return variant
        try:
            return self._compile(arguments)
        except _BadCallError:
            return None
        except Unsupported as error:
            self._failed = True
            self._warn_once(f"it cannot compile {'; '.join(error.reasons)}")
            return None
        except Exception as error:  # PyTorch can still run the graph, whatever went wrong
            self._failed = True
            self._warn_once(error if isinstance(error, Error) else repr(error))
            return None

    def _inherit(self, key: _Key, arguments: Sequence[Any]) -> _Variant | None:
        """A module whose first weight was replaced keeps its plan."""
        for old, variant in self._variants.copy().items():
            owners = zip(variant.owners, self._weights, strict=True)
            is_heir = any(owner() is arguments[index] for owner, index in owners)
            if old.shapes == key.shapes and is_heir and variant.owners[0]() is None:
                self._variants.pop(old, None)
                return self._keep(key, variant, arguments)
        return None

    def _compile(self, arguments: Sequence[Any]) -> _Variant | None:
        key, limit = self._key(arguments), torch._dynamo.config.recompile_limit
        if len({known.shapes for known in self._variants.copy()} - {key.shapes}) >= limit:
            self._warn_once(f"it has more than {limit} shapes (torch._dynamo.config.recompile_limit)")
            return None
        if self._weights and self._wasted >= _WASTED_PLANS:
            self._weights, self._others = [], list(range(len(arguments)))
            self._variants.clear()
            key = self._key(arguments)
        return self._keep(key, _Variant(self._graph, arguments, self._weights, self._options), arguments)

    def _keep(self, key: _Key, variant: _Variant, arguments: Sequence[Any]) -> _Variant:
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
        else _CompiledGraph(graph, options)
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
    read_data_as_detach(graph)
    options = _MODES.get(mode, {}) | dict(options or {})
    compile_part = functools.partial(_compile_part, options=options)
    return with_float_settings(graph, lambda plain: partition(plain, compile_part, _warn_of_part))
