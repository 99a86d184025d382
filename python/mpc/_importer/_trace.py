"""One captured program as expressions: its inputs, its weights, its outputs and what it changes."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._native import Error
from . import _complex
from ._capture import Capture
from ._constants import Constants
from ._graphs import Walker, refusals
from ._memory import Cell
from ._overlaps import refuse_overlaps
from ._rules import Unsupported
from ._syntax import DTYPES, PREDEFINED, Expression, Value, Weight, net, reachable, stored
from ._translator import Translator
from ._writer import Body


@dataclass(frozen=True)
class Mode:
    """How a model is traced. See `translate`."""

    training: bool
    frozen: Collection[str] | None
    writes: bool
    has_states: bool  # whether its tensors may change at inference
    reloads: bool = False


class Write(NamedTuple):
    """The outputs that say how an input changes: all of it, or as by `index_put_`."""

    values: str
    indices: list[str | None] | None = None


def unique(name: str, taken: Collection[str]) -> str:
    while name in taken or name in PREDEFINED:
        name += "_"
    return name


def _how_to_define(name: str) -> str:
    block = f"block `{name}`(...) {{ return ... }}"
    return f"\nOr write {block} in a .net file, and pass that to mpc.define_operators."


def _refuse(places: Mapping[str, Sequence[str]]) -> Unsupported:
    def listed(reason: str, paths: Sequence[str]) -> str:
        name, colon, why = reason.partition(":")
        paths = [path for path in dict.fromkeys(paths) if path]
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        return f"\n  {name}{f' (in {paths[0]!r}{others})' if paths else ''}{colon}{why}"

    lacking = [reason for reason in places if ":" not in reason]
    return Unsupported(
        f"the model uses operators that mpc cannot compile:{''.join(map(listed, places, places.values()))}\n"
        'Replace them, or use torch.compile(model, backend="mpc"), which leaves them to PyTorch.'
        + (_how_to_define(lacking[0]) if lacking else ""),
        list(places),
    )


class Trace:
    """One captured program, translated.

    A buffer outside the state_dict is taken for a constant, and at inference none is taken for a state,
    unless it is among the `variables`. Those that then turn out to be written are listed as `mistaken`.
    """

    def __init__(
        self, captured: Capture, mode: Mode, variables: Collection[str] = (), simplifies: bool = True
    ) -> None:
        self.mode, self.variables = mode, set(variables)
        self.captured, program = captured, captured.program
        placeholders = program.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in placeholders]
        fake_mode = torch._guards.detect_fake_mode(examples)
        self.shape_env = fake_mode and fake_mode.shape_env
        self.inputs: dict[str, Any] = {}  # fake tensors
        self.examples: dict[str, Any] = {}
        self.shapes: list[Any] = []  # of the inputs, also of those without elements
        self.outputs: dict[str, Any] = {}
        self.written: dict[str, Write] = {}
        self.body = Body({}, [])
        self._leaves: dict[Cell, Expression] = {}  # what the inputs' and the weights' cells start with
        self._weights: dict[int, Cell] = {}  # by the tensor's id
        self._examples = iter(captured.inputs)
        specs = program.graph_signature.input_specs
        arguments = [self._argument(spec, like) for spec, like in zip(specs, examples, strict=True)]
        self._find_states()
        translator = Translator(mode.training, self.shape_env)
        translator.weights = {x.value.weight.name: x.value for x in self._weights.values() if x.value.weight}
        constants = Constants()
        for leaf in self._leaves.values():
            if leaf.weight and leaf.weight.kind == "constant" and leaf.weight.name not in variables:
                constants.add(leaf, leaf.weight.tensor)
        walker = Walker(translator, captured.path_of, constants if simplifies else None)
        results = walker.run(program.graph_module, arguments)
        targets = {spec.target or spec.arg.name: cell for spec, cell in zip(specs, arguments, strict=True)}
        self._collect_outputs(results, targets)
        for condition, message in translator.assertions:  # on every output, since a plan may use any one
            for name, output in self.body.outputs.items():
                self.body.outputs[name] = net.require(output, condition, message)
                self.body.outputs[name].path = ""
        self.body.effects = translator.effects
        changed = {leaf: cell.read() for cell, leaf in self._leaves.items() if cell.read().source is not leaf}
        if places := refusals([*self.body.roots(), *changed.values()]):
            raise _refuse(places)
        weights = {leaf: leaf.weight for leaf in changed if leaf.weight and leaf.weight.kind != "state"}
        self.mistaken = [
            weight.name for leaf, weight in weights.items() if mode.has_states or leaf in constants
        ]
        for leaf, new in changed.items():
            self._add_write(leaf, new)
        if mode.training:
            self._freeze(mode.frozen)
        self._refuse_overlaps(changed)

    @functools.cached_property
    def literal(self) -> "Trace":
        """Without the simplifications that known values allow, which depend on the sizes."""
        return Trace(self.captured, self.mode, self.variables, simplifies=False)

    def with_variables(self, names: Collection[str]) -> "Trace":
        return (
            self
            if self.variables.issuperset(names)
            else Trace(self.captured, self.mode, {*self.variables, *names})
        )

    def _find_states(self) -> None:
        for leaf in self._leaves.values():
            if self.mode.has_states and leaf.weight and leaf.weight.name in self.variables:
                leaf.weight.kind = "state"
                self.body.states.append(leaf.weight)

    def _leaf(self, expression: Expression, like: Any) -> Cell:
        cell = Cell(Value(expression, like))
        self._leaves[cell] = expression
        return cell

    def _argument(self, spec: Any, like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return like
        if spec.kind.name != "USER_INPUT":
            return self._weight(spec, like)
        name, example = next(self._examples)
        self.shapes.append(like.shape)
        if like.dtype not in DTYPES:
            raise Error(f"the input {name!r} has the type {like.dtype}, which mpc lacks")
        if not example.numel():
            return Cell(Value(net.zeros(list(like.shape), like.dtype), like))
        name = unique(name, self.inputs)
        self.inputs[name], self.examples[name] = like, example
        return self._leaf(Expression("input", name), like)

    def _weight(self, spec: Any, like: Any) -> Cell:
        program, name = self.captured.program, spec.target.removeprefix(self.captured.prefix)
        is_state = spec.target in program.state_dict
        tensor = (program.state_dict if is_state else program.constants)[spec.target]
        if like.dtype not in DTYPES or like.layout != torch.strided or tensor.is_meta:
            kind = "has no values" if tensor.is_meta else f"is {like.dtype}, {like.layout}"
            reason = f"{name!r}: this tensor {kind}"
            if like.is_complex() and spec.kind.name != "PARAMETER" and not tensor.is_meta:
                return _complex.constant(tensor, like, reason)
            return Cell(Value(Expression("missing", reason), like))
        if not tensor.numel():
            return Cell(Value(net.zeros(list(like.shape), like.dtype), like))
        if id(tensor) not in self._weights:
            weight = Weight(name if spec.kind.name != "CONSTANT_TENSOR" else "", tensor, "constant")
            self._weights[id(tensor)] = self._leaf(stored(weight), like)
        cell = self._weights[id(tensor)]
        if is_state and (first := cell.value.weight):
            if first.kind == "constant":
                first.name, first.kind = name, "weight" if spec.kind.name == "PARAMETER" else "buffer"
                self.body.weights.append(first)
            else:
                first.other_names += (name,)
        return cell

    def _collect_outputs(self, results: Sequence[Any], targets: Mapping[str, Cell]) -> None:
        """A program that is functional already returns the new values of what it changes."""
        names = iter(self.captured.outputs)
        values = [each.read() if isinstance(each, Cell) else each for each in results]
        for spec, value in zip(self.captured.program.graph_signature.output_specs, values, strict=True):
            if spec.kind.name.endswith("MUTATION"):
                targets[spec.target].write(value)
            elif spec.kind.name == "USER_OUTPUT" and (name := next(names)):
                self._add_output(name, value)
        if not self.outputs:
            raise Error("the model returns no tensor")

    def _add_output(self, name: str, value: Value) -> str:
        name = unique(name, [*self.inputs, *self.outputs])
        self.body.outputs[name], self.outputs[name] = value.source, value.meta
        return name

    def _input_write(self, leaf: Expression, new: Value) -> Write:
        """At inference, a write at some indices gives only those and their values."""
        if self.mode.training or not new.source.patch or new.source.patch[0].source is not leaf:
            return Write(self._add_output(f"new_{leaf.name}", new))
        _, indices, values = new.source.patch
        names = [None if x is None else self._add_output(f"{leaf.name}_index", x) for x in indices]
        return Write(self._add_output(f"new_{leaf.name}", values), names)

    def _add_write(self, leaf: Expression, new: Value) -> None:
        weight = leaf.weight
        if weight is None and self.mode.writes:
            self.written[leaf.name] = self._input_write(leaf, new)
        elif weight is None:
            raise Error(
                f"the model changes its input {leaf.name!r} in place, which a plan cannot: change a clone"
            )
        elif not weight.name:
            raise Error(
                "the model changes a tensor in place that it keeps between calls: register it as a buffer"
            )
        elif self.mode.has_states:
            self.body.updates.append((leaf, new.source))
        elif not self.mode.training:
            raise Error(
                f"the model changes {weight.name!r} in eval mode, which a training plan cannot evaluate"
            )
        elif new.weight is not weight and not any(weight in each.declares[-1:] for each in self.body.effects):
            if weight.kind == "weight":
                raise Error(
                    f"the model changes the parameter {weight.name!r} in place, which a plan leaves to its "
                    "optimizer: compute with a changed copy, or register it as a buffer"
                )
            if weight.kind == "constant":
                weight.kind = "buffer"
            self.body.updates.append((leaf, net.detach(new)))

    def _freeze(self, frozen: Collection[str] | None) -> None:
        for weight in self.body.weights:
            names = {weight.name, *weight.other_names}
            is_frozen = not weight.tensor.requires_grad if frozen is None else not names.isdisjoint(frozen)
            if weight.kind == "weight" and is_frozen:
                self.body.frozen.append(weight.name)

    def _refuse_overlaps(self, changed: Mapping[Expression, Value]) -> None:
        reached = reachable([*self.body.roots(), *changed])
        used = dict.fromkeys(x for each in reached for x in (each.weight, *each.declares) if x)
        changing = {leaf.weight.name for leaf in changed if leaf.weight}
        if self.mode.training:
            changing |= {x.name for x in used if x.kind == "weight"}.difference(self.body.frozen)
        if self.mode.reloads:
            changing |= {x.name for x in used if x.kind != "constant"}
        refuse_overlaps([(x.name, x.tensor) for x in used], changing)
