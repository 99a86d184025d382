"""Runs torch.export on a module, and names the inputs and outputs of what it gives."""

import contextlib
import inspect
import io
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from .._layouts import memory_order
from .._native import Error
from . import _attributes, _counters, _substitutes, _untraced
from ._fixed_sizes import keeping_sizes, own_line
from ._masks import SharedMasks
from ._own_gradients import OwnGradients
from ._padded_encoder import packing_encoders
from ._records import opened
from ._recurrences import WholeRecurrences
from ._references import following_references
from ._windows import WindowsAsNarrow

# Exporting changes PyTorch's global settings for a while.
_lock = threading.RLock()
_CHATTY_LOGGERS = (
    "torch.export",
    "torch._export",
    "torch.fx.experimental.symbolic_shapes",
    "torch._subclasses",
)
_WRAPPER = "module."

# By an input's place among the tensors and its axis, a size and a name for it. Axes of one name are equal.
Sizes = Mapping[tuple[int, int], tuple[int, Hashable]]


@dataclass
class Capture:
    program: Any
    prefix: str  # of the program's names, before the user's
    inputs: list[tuple[str, Any]]  # a name and an example for each of the program's tensor inputs
    outputs: list[str | None]  # a name for each of its results that is a tensor
    out_spec: Any
    modules: set[str] | None = None  # their paths, if they are known
    rewritten: Sequence[str] = ()  # the tensors that have other values in eval mode than in the module

    def path_of(self, node: Any) -> str:
        """The innermost module. A slice of a container shows up under a path that the user's model lacks."""
        paths = [path.removeprefix(self.prefix) for path, _ in node.meta.get("nn_module_stack", {}).values()]
        known = [path for path in paths if self.modules is None or path in self.modules]
        return next((path for path in reversed(known) if all(path.split("."))), "")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints the graph so far."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for logger in map(logging.getLogger, _CHATTY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def _set_modes(modes: Mapping[Any, bool]) -> None:
    """Parents first, through train(). A module may override that, and one from torch.export refuses it."""
    for module, training in modes.items():
        if module.training != training:
            with contextlib.suppress(NotImplementedError):
                module.train(training)
            module.training = training


@contextlib.contextmanager
def _in_mode(module: Any, training: bool) -> Iterator[None]:
    """As it is for training, and otherwise in eval mode."""
    with contextlib.ExitStack() as stack:
        if not training:
            modes = {part: part.training for part in module.modules()}
            stack.callback(_set_modes, modes)
            _set_modes(dict.fromkeys(modes, False))
        # Parameters that were made in inference mode can be traced only there.
        stack.enter_context(
            torch.inference_mode(not training and any(map(torch.is_inference, module.parameters())))
        )
        stack.enter_context(torch.set_grad_enabled(training))
        yield


def _has_own_switch(module: Any) -> bool:
    """Whether going into eval mode runs code of the model's, which may merge weights as LoRA does."""
    parts = list(module.modules())
    return any(x.training for x in parts) and any(type(x).train is not torch.nn.Module.train for x in parts)


def _copy_tensors(program: Any) -> dict[int, Any]:
    """By their ids."""
    tensors = {id(x): x for table in (program.state_dict, program.constants) for x in table.values()}
    return {
        key: x.detach().to("cpu", copy=True)
        for key, x in tensors.items()
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta
    }


def _keep_copies(program: Any, copies: Mapping[int, Any]) -> list[str]:
    """Gives the program the copy of each tensor that has changed since. Returns their names."""
    changed = [
        (table, name, copies[id(x)])
        for table in (program.state_dict, program.constants)
        for name, x in table.items()
        if id(x) in copies and not torch.equal(x.cpu(), copies[id(x)])
    ]
    for table, name, copy in changed:
        table[name] = copy
    return [name.removeprefix(_WRAPPER) for _, name, _ in changed]


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """The precision is mpc's to choose."""
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _explain(error: BaseException) -> str:
    """PyTorch wraps the reason in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    place = own_line(traceback.extract_tb(error.__traceback__))
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"it has data-dependent control flow or sizes{place}\nWrite that with torch.where or "
            "torch.cond, or use "
            'torch.compile(model, backend="mpc"), which leaves it to Python.'
        )
    reason = re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0][:300]
    return (
        f"{type(error).__name__}: {reason}{place}\nCheck that the model runs on these inputs. If it does, "
        'torch.compile(model, backend="mpc") leaves what cannot be traced to Python.'
    )


def _words(path: Sequence[Any]) -> list[str]:
    return re.findall(r"\w+", pytree.keystr(path))


def _name_outputs(result: Any) -> list[str | None]:
    """A dict's keys, and otherwise output, or output_0, output_1 and so on."""
    names: list[str | None] = []
    for path, leaf in pytree.tree_flatten_with_path(result)[0]:
        words = _words(path)
        name = "_".join(words if words and not words[0].isdigit() else ["output", *words])
        if leaf is not None and not isinstance(leaf, torch.Tensor):
            kind = type(leaf).__name__
            remedy = "pass use_cache=False" if "Cache" in kind else "wrap it in a module that leaves that out"
            raise Error(f"the model returns a value that is not a tensor, the {kind} '{name}': {remedy}")
        names.append(None if leaf is None else name)
    return names


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        return []


class _Arguments(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def _split(inputs: Any, parameters: Sequence[inspect.Parameter]) -> _Arguments:
    """Keywords take the order of the parameters."""
    if isinstance(inputs, _Arguments):
        return inputs
    inputs = opened(dict(inputs) if isinstance(inputs, Mapping) else inputs)
    if not isinstance(inputs, Mapping):
        return _Arguments(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
    declared = [each.name for each in parameters if each.name in inputs]
    return _Arguments((), {name: inputs[name] for name in [*declared, *inputs]})


def _name_inputs(given: Any, parameters: Sequence[inspect.Parameter]) -> list[tuple[str, Any]]:
    """After the parameter, and then the place within it."""
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
    inputs = []
    for (kind, key, *path), leaf in pytree.tree_flatten_with_path(tuple(given))[0]:
        if isinstance(leaf, torch.Tensor):
            named += [f"{rest}_{i}" for i in range(len(given[0]))]
            inputs.append(("_".join([key.key if kind.idx else named[key.idx], *_words(path)]), leaf))
    return inputs


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """torch.export loses track of `x.data`, which shares memory as `x.detach()` does."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__self__", None) is not torch.Tensor.data:
            return function(*arguments, **keywords or {})
        if len(arguments) > 1:
            raise Error("the model assigns to a tensor's .data, which a graph cannot: use .data.copy_()")
        return arguments[0].detach()


class _Flat(torch.nn.Module):
    """The model as a function from tensors to tensors. With several sets of inputs it is called on each."""

    def __init__(self, model: Any, call: Callable[..., Any] | None, given: Any, sizes: Sizes) -> None:
        super().__init__()
        self.module, self.training = model, False  # so that only the model's own modes are switched
        self._run: Callable[..., Any] = lambda *arguments, **keywords: (
            call(model, *arguments, **keywords) if call else model(*arguments, **keywords)
        )
        self._references = following_references(model)
        self._loss: Callable[[], Any] = lambda: getattr(call, "loss", None)
        leaves, spec = pytree.tree_flatten(given)
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def rebuild(tensors: Sequence[Any]) -> Any:
            firsts: dict[Hashable, Any] = {}
            for (i, axis), (_, name) in sizes.items():
                torch._check(tensors[i].shape[axis] == firsts.setdefault(name, tensors[i].shape[axis]))
            replaced = dict(zip(places, tensors, strict=True))
            return pytree.tree_unflatten([replaced.get(i, leaf) for i, leaf in enumerate(leaves)], spec)

        self._rebuild, self.found = rebuild, _Findings()

    def roots(self) -> dict[str, Any]:
        """What may keep something from call to call, by name."""
        return {"": self.module, "loss": self._loss()}

    def forward(self, *calls: Sequence[Any]) -> list[Any]:
        snapshot, counts = _attributes.Snapshot(self.module), _counters.Counts(self.roots())
        own_gradients, references = OwnGradients(), self._references(self.module)
        try:
            for index, tensors in enumerate(calls):
                arguments, keywords = self._rebuild(tensors)
                states = _untraced.generator_states()
                if index and self.found.forgets:
                    snapshot.restore(self.found.forgets)
                    counts.restore(self.found.forgets)
                hiding = self.found.hiding() if index else contextlib.nullcontext()
                with (
                    hiding,
                    _DataAsDetach(),
                    own_gradients.watching_branches(),
                    SharedMasks(),
                    WholeRecurrences(),
                    WindowsAsNarrow(self),
                    packing_encoders(),
                    _substitutes.showing_inference_mode()
                    if torch.is_grad_enabled()
                    else contextlib.nullcontext(),
                    _untraced.refusing(self.module),
                    _untraced.noting_seeds(lambda: setattr(self.found, "seeded", True)),
                    _untraced.noting_unseeded() as unseeded,
                    references,
                ):
                    result = opened(self._run(*arguments, **keywords))
                self.found.counted = counts.note_call()
                self.found.drew = _untraced.generator_states() != states or threading.get_ident() in unseeded
            leaves, self.found.spec = pytree.tree_flatten(result)
            self.found.names = _name_outputs(result)
            results = [leaf for leaf in leaves if leaf is not None]
            own_gradients.refuse(results)
            return snapshot.write_buffers(results) if self.found.writes_buffers else results
        finally:
            self.found.numbers = snapshot.numbers()
            self.found.assigned = snapshot.restore() + counts.restore()


class _Findings:
    """What a trace learns beside the graph. torch.export undoes changes to a module's own attributes."""

    names: list[str | None]
    spec: Any
    assigned: list[str]
    writes_buffers: bool  # whether an assignment to a buffer is traced as a write
    numbers: dict[str, float]
    counted: list[str]  # the counts that the last call changed
    drew: bool  # whether the last call used Python's or NumPy's random numbers
    seeded = False  # whether a call set the state of one of PyTorch's generators
    forgets: Sequence[str] = ()  # the attributes that are put back between two calls
    hiding: Callable[[], Any] = contextlib.nullcontext  # around the second call


def _blank(example: Any, sizes: Mapping[int, int]) -> Any:
    """Only its layout matters. A tensor that is given twice must not be taken for one input."""
    kind = {"dtype": example.dtype, "device": example.device}
    if example.layout != torch.strided:
        raise Error(f"an input has the layout {example.layout}, but mpc takes only dense tensors")
    if sizes:
        shape = [sizes.get(axis, size) for axis, size in enumerate(example.shape)]
        blank = torch.empty_permuted(shape, memory_order(example), **kind)
    else:
        blank = torch.empty_strided(example.shape, example.stride(), **kind)
    # As a leaf it could not be written to.
    return blank.requires_grad_().clone() if example.requires_grad and torch.is_grad_enabled() else blank


class Binding(NamedTuple):
    given: _Arguments
    parameters: list[inspect.Parameter]
    named: list[tuple[str, Any]]  # the tensors among the arguments


def bind(model: Any, inputs: Any, call: Callable[..., Any] | None) -> Binding:
    parameters = _parameters(getattr(model, "forward", model))
    if call and any(each.kind <= each.POSITIONAL_OR_KEYWORD for each in _parameters(call)[1:]):
        parameters = _parameters(call)[1:]
    given = _split(inputs, parameters)
    return Binding(given, parameters, _name_inputs(given, parameters))


def _refuse_state(
    flat: _Flat, once: Any, export: Callable[[int], Any], n_inputs: int, training: bool
) -> None:
    """Traces again only a model whose call left a mark outside of its graph."""
    found = flat.found
    if found.seeded:
        _untraced.refuse_seeded_draws(once)
    assigned, numbers = found.assigned or found.counted, found.numbers
    if not assigned and not found.drew:
        return
    can_forget = set(found.counted) <= set(found.assigned)
    twice = export(2)
    counted, drew, later_numbers = found.counted, found.drew, found.numbers

    def forgetful() -> Any:
        with mock.patch.object(found, "forgets", assigned):
            return export(2)

    if assigned:
        _attributes.refuse_memory(assigned, once, twice, forgetful if can_forget else None, n_inputs)
    if training:
        _attributes.refuse_counters(numbers, later_numbers)
    if counted:
        found.hiding = lambda: _counters.hiding(flat.roots(), counted)
        export(2)
    if drew:
        found.hiding = _untraced.hiding_draws
        export(2)


def _export_whole(flat: _Flat, export: Callable[[int], Any], n_inputs: int, training: bool) -> Any:
    """At inference, a buffer that is assigned becomes state only if the next call depends on it."""

    def attempt(writes_buffers: bool) -> Any:
        flat.found.writes_buffers = writes_buffers
        program = export(1)
        _refuse_state(flat, program, export, n_inputs, training)
        return program

    try:
        return attempt(training)
    except _attributes.RemembersError:
        if training:
            raise
    return attempt(True)


def capture(
    model: Any, inputs: Any, training: bool, call: Callable[..., Any] | None, sizes: Sizes
) -> Capture:
    """The axes in `sizes` are traced at those sizes, and beyond 1 as symbols."""
    if isinstance(model, torch.jit.ScriptModule):
        raise Error("PyTorch cannot export a TorchScript module: pass the module that it was made from")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise Error(
            "a plan runs on one GPU: pass the .module of DistributedDataParallel, or train on several with "
            'torch.compile(model, backend="mpc")'
        )
    given, _, named = bind(model, inputs, call)
    flat = _Flat(model, call, given, sizes)
    changes = [
        {axis: size for (i, axis), (size, _) in sizes.items() if i == place} for place in range(len(named))
    ]
    dynamic = [{axis: torch.export.Dim.AUTO for axis, size in each.items() if size > 1} for each in changes]

    def export(n_calls: int) -> Any:
        calls = tuple(
            [_blank(x, each) for (_, x), each in zip(named, changes, strict=True)] for _ in range(n_calls)
        )
        shapes = {"calls": (dynamic,) * n_calls} if any(dynamic) else None
        return torch.export.export(flat, calls, dynamic_shapes=shapes, strict=False)

    if training:
        _untraced.refuse_hooks(model if isinstance(model, torch.nn.Module) else flat)
    may_rewrite = not training and _has_own_switch(flat)
    try:
        with _lock, _quietly(), _in_mode(flat, training), _substitutes.substituted(), keeping_sizes():
            program = _export_whole(flat, export, len(named), training)
            copies = _copy_tensors(program) if may_rewrite else {}
    except Error:
        raise
    except Exception as error:
        raise Error(f"PyTorch cannot export the model: {_explain(error)}") from error
    modules = {path.removeprefix(_WRAPPER) for path, _ in flat.named_modules(remove_duplicate=False)}
    outputs: list[str | None] = [name for name in flat.found.names if name]
    rewritten = _keep_copies(program, copies)
    return Capture(program, _WRAPPER, named, outputs, flat.found.spec, modules - {_WRAPPER[:-1]}, rewritten)


def _signature(given: Any) -> Any:
    leaves, spec = pytree.tree_flatten(tuple(given))
    return spec, [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves]


def unpack(program: Any, inputs: Any, call: Callable[..., Any] | None) -> tuple[Any, _Arguments]:
    """An ExportedProgram as a module, and the arguments in the form that this takes."""
    examples = program.example_inputs
    if inputs is None and examples is None:
        raise TypeError("this ExportedProgram has no example inputs, so they must be given")
    module = program.module()
    parameters = _parameters(module.forward)
    given = _Arguments(*examples) if inputs is None else _split(inputs, parameters)
    if not call:  # it takes by position just what it was exported with so
        count, names = program.call_spec.in_spec.child(0).num_children, [each.name for each in parameters]
        values = dict(zip(names, given.arguments, strict=False)) | given.keywords
        if values.keys() != set(names) or len(given.arguments) > len(names):
            raise TypeError(f"the program takes the inputs {names}")
        given = _Arguments(tuple(values[x] for x in names[:count]), {x: values[x] for x in names[count:]})
    return module, given


def adopt(program: Any, inputs: Any, training: bool, call: Callable[..., Any] | None) -> Capture:
    """An ExportedProgram is traced again only where its graph does not serve as it is."""
    (module, given), examples = unpack(program, inputs, call), program.example_inputs
    if call or program.range_constraints or not examples or _signature(given) != _signature(examples):
        return capture(module, given, training, call, {})
    named = bind(module, given, None).named
    spec = program.call_spec.out_spec
    results = [each.arg for each in program.graph_signature.output_specs if each.kind.name == "USER_OUTPUT"]
    leaves = [getattr(each, "value", torch.empty(0)) for each in results]
    return Capture(program, "", named, _name_outputs(pytree.tree_unflatten(leaves, spec)), spec)
