"""From a graph and one call's arguments to a plan with the entry points `forward` and `backward`."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .. import _cuda
from .._compile import compile_file
from .._importer import translate
from .._layouts import is_dense, memory_order
from .._native import Error
from .._plan import Plan
from .._spans import Span
from ._rehearsal import Rehearsal, TidyInterpreter

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Port:
    """An input or output of the plan, and the PyTorch tensor that has the same bytes."""

    name: bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    size: int  # in bytes
    order: tuple[int, ...]  # of its axes, in the plan

    def empty(self, device: Any) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def gradient(self) -> "Port":
        return replace(self, name=self.name + b".grad")

    def resized(self, shape: Sequence[int]) -> "Port":
        if tuple(shape) == self.shape:
            return self
        strides = torch.empty_permuted(shape, self.order, device="meta").stride()
        return replace(self, shape=tuple(shape), strides=strides, size=math.prod(shape) * self.dtype.itemsize)


class Ports(NamedTuple):
    """For the shapes of one call."""

    inputs: list[Port]
    outputs: list[Port]


@dataclass(frozen=True)
class Built:
    plan: Plan
    device: Any  # where the plan's tensors are
    positions: list[int]  # of the plan's inputs among the graph's arguments
    inputs: list[Port]
    outputs: list[Port]  # the results that are no views, and then the new values of inputs
    written: dict[int, int]  # from an input to the output that is its new value
    differentiable: list[bool]  # by output, as PyTorch sees it
    differentiated: list[int]  # the inputs that require gradients
    sources: list[set[int]]  # by output, the inputs that its gradient reaches


def _permuted(tensor: Any, order: Sequence[int]) -> Any:
    return tensor if list(order) == sorted(order) else tensor.permute(*order)


def _port(name: str, tensor: Any) -> Port:
    """A dense tensor keeps its very strides, since DDP compares even those of axes of size 1."""
    strides = (tensor if is_dense(tensor) else torch.empty(tensor.shape, device="meta")).stride()
    return Port(
        name.encode(), tuple(tensor.shape), strides, tensor.dtype, tensor.nbytes, tuple(memory_order(tensor))
    )


def _enables_autocast(device_type: str, dtype: Any = None, enabled: bool = True, *_: Any) -> bool:
    return enabled


class _Widening(TidyInterpreter):
    """Under autocast the widths are mpc's to choose, so the graph is read as if all were FP32."""

    def run_node(self, node: Node) -> Any:
        if node.target in (torch.amp._enter_autocast, torch.amp._exit_autocast):
            return None
        if node.op not in ("call_function", "call_method"):
            return super().run_node(node)
        given = self.fetch_args_kwargs_from_env(node)
        args, kwargs = map_aggregate(
            given, lambda each: torch.float32 if isinstance(each, torch.dtype) and each in _HALVES else each
        )
        return getattr(self, node.op)(
            "float" if node.target in ("half", "bfloat16") else node.target, args, kwargs
        )


class _Flat(torch.nn.Module):
    """The graph as a function from row-major tensors to row-major tensors."""

    def __init__(self, graph: Any, arguments: Sequence[Any], rehearsal: Rehearsal, span: Span | None) -> None:
        super().__init__()
        tensors = {i: each for i, each in enumerate(arguments) if isinstance(each, torch.Tensor)}
        self.graph, self.written, self.span = [graph], rehearsal.written, span
        self.arguments = [None if i in tensors else each for i, each in enumerate(arguments)]
        self.empties = {
            i: (each.shape, each.dtype, each.device) for i, each in tensors.items() if not each.numel()
        }
        self.orders = {i: memory_order(each) for i, each in tensors.items() if each.numel()}
        computed = [(rehearsal.results[i], rehearsal.values[i]) for i in rehearsal.layouts.computed]
        self.results = [
            (node, each.dtype, memory_order(each), each.requires_grad)
            for node, each in computed
            if each.numel()
        ]
        is_ambient = any(torch.is_autocast_enabled(each.device.type) for each in tensors.values())
        blocks = graph.graph.find_nodes(op="call_function", target=torch.amp._enter_autocast)
        self.widens = is_ambient or any(_enables_autocast(*node.args) for node in blocks)

    def forward(self, **tensors: Any) -> list[Any]:
        arguments = list(self.arguments)
        for index, (shape, dtype, device) in self.empties.items():
            arguments[index] = torch.empty(shape, dtype=dtype, device=device)
        for (index, order), tensor in zip(self.orders.items(), tensors.values(), strict=True):
            widens = self.widens and tensor.dtype in _HALVES and index not in self.written
            back = sorted(range(len(order)), key=order.__getitem__)
            arguments[index] = _permuted(tensor.float() if widens else tensor, back)
        interpreter = (_Widening if self.widens else TidyInterpreter)(self.graph[0])
        interpreter.run(*self.span.with_numbers(arguments) if self.span else arguments)
        outputs = []
        for node, dtype, order, is_differentiable in self.results:
            output = _permuted(interpreter.env[node].to(dtype), order)
            outputs.append(output if is_differentiable else output.detach())
        return outputs


def _device_of(tensors: Sequence[Any]) -> Any:
    """Tensors on the CPU are copied to the GPU and back, if there is one."""
    gpus = {each.device for each in tensors if each.device.type == "cuda"}
    if len(gpus) > 1:
        raise Error("its tensors are on several GPUs")
    return gpus.pop() if gpus else torch.device("cpu")


def build(
    graph: Any,
    arguments: Sequence[Any],
    weights: Collection[int],
    rehearsal: Rehearsal,
    span: Span | None,
    options: Mapping[str, Any],
) -> Built:
    """`weights` are the positions of the parameters and buffers."""
    arguments = span.with_stand_ins(arguments) if span else arguments
    flat = _Flat(graph, arguments, rehearsal, span)
    positions = list(flat.orders)
    examples = [_permuted(arguments[i].detach(), order).contiguous() for i, order in flat.orders.items()]
    # Dynamo's names for the weights would overfill the compiler's command line.
    placeholders = graph.graph.find_nodes(op="placeholder")
    labels = [f"weight{i}" if i in weights else placeholders[i].name for i in positions]
    axes = span.axes_of(flat.orders) if span else ()
    translation = translate(
        flat, dict(zip(labels, examples, strict=True)), training=True, writes=True, axes=axes
    )
    options = {**options, **(span.adopt(translation) if span else {})}
    names, output_names = list(translation.inputs), list(translation.outputs)
    values = [rehearsal.values[i] for i in rehearsal.layouts.computed if rehearsal.values[i].numel()]
    inputs = [_port(name, arguments[i]) for name, i in zip(names, positions, strict=True)]
    outputs = [_port(name, each) for name, each in zip(output_names, values, strict=False)]
    written = {}
    for name, write in translation.written.items():
        index = names.index(name)
        position = positions[index]
        written[index] = len(outputs)
        outputs.append(_port(write.values, arguments[position]))
        values.append(rehearsal.arguments[position])
    differentiable = [each.requires_grad for each in values]
    indices = {position: index for index, position in enumerate(positions)}
    sources = [{indices[i] for i in rehearsal.sources(each) if i in indices} for each in values]
    by_name = dict(zip(names, positions, strict=True))
    floats = [name for name, i in by_name.items() if arguments[i].is_floating_point()]
    wanted = [name for name in floats if arguments[by_name[name]].requires_grad]
    flags = {
        # The flag needs a name. If no output is differentiable, the backward pass is empty all the same.
        "gradients": wanted or floats[:1],
        "parameters": [name for name, i in by_name.items() if i in weights],
    }
    if torch.are_deterministic_algorithms_enabled():
        options = {"deterministic": True, **options}
    device = _device_of([*examples, *values])
    gpu = device.index if device.type == "cuda" else _cuda.current_gpu()
    # `auto` tries its 16 bits on this first batch.
    is_checked = options.get("precision", "auto") == "auto"
    samples = dict(zip(names, examples, strict=True)) if is_checked else {}
    with translation.saved() as (path, saved):
        plan = compile_file(path, samples, None, "cpu" if gpu is None else gpu, {**saved, **options, **flags})
    differentiated = [index for index, i in enumerate(positions) if arguments[i].requires_grad]
    return Built(plan, device, positions, inputs, outputs, written, differentiable, differentiated, sources)
