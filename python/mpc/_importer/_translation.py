"""From a module to a whole .net model: its interface, its weights and its text."""

import contextlib
import gc
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .._native import Error
from ._capture import Sizes, adopt, bind, capture, unpack, without_autocast
from ._cases import Case, Explorer, Family
from ._defined import with_includes
from ._dynamic_shapes import Axis, read_axes
from ._symbols import symbol
from ._text import Text, write, write_open
from ._trace import Mode, Trace, Write

# In a file of weights, the mark of one that was written here.
METADATA = {"format": "pt", "written_by": "mpc.export"}
# safetensors copies all of a file's tensors to the host before it writes them.
_SHARD_BYTES = 1 << 30


@dataclass
class Translation:
    name: str
    text: str
    weights: dict[str, Any]  # by their state_dict names, a tied one under its first; and constants
    ties: dict[str, str]  # each other name of a tied weight, with the first
    inputs: dict[str, Any]  # the examples
    outputs: dict[str, Any]  # fake tensors
    written: dict[str, Write]  # for each input that is changed in place
    out_spec: Any
    params: dict[str, range | None]  # with their ranges; a batch may have none
    family: Family

    def settings(self) -> dict[str, str]:
        """The compiler's for the params' whole ranges."""
        return {name: f"{x[0]}..{x[-1]}" for name, x in self.params.items() if x and len(x) > 1}

    def save_weights(self, path: Path, names: Sequence[str] | None = None) -> None:
        """Copies only the tensors that the format cannot take as they are."""
        tensors, storages = {}, set()
        for name in self.weights if names is None else names:
            tensor = self.weights[name].detach().resolve_neg().contiguous()
            is_shared = (storage := tensor.untyped_storage().data_ptr()) in storages
            tensors[name] = tensor.clone() if is_shared else tensor
            storages.add(storage)
        save_file(tensors, path, METADATA)

    def save(self, path: Path) -> dict[str, Any]:
        """Writes the text, and the weights beside it. Returns the compiler's option for those."""
        path.write_text(self.text, encoding="utf-8")
        if not self.weights:
            return {}
        shards = self._shards()
        if len(shards) == 1:
            self.save_weights(path.with_suffix(".safetensors"))
            return {"weights": path.with_suffix(".safetensors")}
        files: dict[str, str] = {}
        index = path.with_suffix(".safetensors.index.json")
        for number, names in enumerate(shards):
            self.save_weights(shard := path.with_suffix(f".{number}.safetensors"), names)
            files |= dict.fromkeys(names, shard.name)
        index.write_text(json.dumps({"weight_map": files}), encoding="utf-8")
        return {"weights": index}

    def _shards(self) -> list[list[str]]:
        shards: list[list[str]] = []
        room = 0
        for name, weight in self.weights.items():
            if not shards or weight.nbytes > room:
                shards.append([])
                room = _SHARD_BYTES
            shards[-1].append(name)
            room -= weight.nbytes
        return shards

    @contextlib.contextmanager
    def saved(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """In a temporary folder, which errors do not name."""
        with tempfile.TemporaryDirectory(prefix="mpc-") as folder:
            path = Path(folder, f"{self.name}.net")
            options = self.save(path)
            try:
                yield path, options
            except Error as error:
                raise Error(str(error).replace(f"{folder}/", "")) from None


@dataclass
class _Job:
    """The model, and the modes that it is traced in."""

    model: Any
    inputs: Any
    modes: Sequence[Mode]
    call: Callable[..., Any] | None

    def traces(self, sizes: Sizes) -> list[Trace]:
        return [self._trace(mode, sizes) for mode in self.modes]

    def _trace(self, mode: Mode, sizes: Sizes) -> Trace:
        if isinstance(self.model, torch.export.ExportedProgram):
            captured = adopt(self.model, self.inputs, mode.training, self.call)
        else:
            captured = capture(self.model, self.inputs, mode.training, self.call, sizes)
        trace = Trace(captured, mode)
        return trace.with_variables(trace.mistaken)


def _for_any_batch(job: _Job) -> Text | None:
    """None where the model fixes the first axis."""
    if isinstance(job.model, torch.export.ExportedProgram):
        return None
    named = bind(job.model, job.inputs, job.call).named
    batched = [(i, x) for i, (_, x) in enumerate(named) if x.dim() and x.numel()]
    axes = [Axis(i, 0, symbol("batch"), "named") for i, x in batched if len(x) == len(batched[0][1])]
    with contextlib.suppress(Error):
        return write_open(Explorer(job.traces, named, axes)) if axes else None
    return None


def _for_ranges(job: _Job, dynamic_shapes: Any) -> Text | None:
    """None if no axis is dynamic."""
    if isinstance(job.model, torch.export.ExportedProgram):
        module, given = unpack(job.model, job.inputs, job.call)
        job = replace(job, model=module, inputs=given)
    given, parameters, named = bind(job.model, job.inputs, job.call)
    axes = read_axes(dynamic_shapes, job.model, given, parameters, named)
    return write(Explorer(job.traces, named, axes).everywhere()) if axes else None


def _written(job: _Job, batch: bool, dynamic_shapes: Any, axes: Sequence[Axis]) -> Text:
    if axes:
        return write(Explorer(job.traces, bind(job.model, job.inputs, job.call).named, axes).nearby())
    text = _for_ranges(job, dynamic_shapes) if dynamic_shapes else _for_any_batch(job) if batch else None
    return text or write(Family({}, {}, {}, [Case(job.traces({}), {})]))


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A trace makes many objects that live on, and each full collection visits all of PyTorch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def translate(
    model: Any,
    inputs: Any = None,
    *,
    training: bool = False,
    evaluation: bool = False,
    call: Callable[..., Any] | None = None,
    frozen: Collection[str] | None = None,
    writes: bool = False,
    reloads: bool = False,
    batch: bool = False,
    dynamic_shapes: Any = None,
    axes: Sequence[Axis] = (),
) -> Translation:
    """Takes a module, a function or an ExportedProgram. Raises Error, or Unsupported for operators.

    For `training` a module is taken as it is, and otherwise in eval mode. With `evaluation` too, the text has
    both, and is_training() chooses. `frozen` names the parameters that are not trained, by default those that
    need no gradient. `call(model, *inputs)` runs in place of the model, and its attribute `loss` is watched
    for state as the model is. With `writes`, each input that is changed in place gives further outputs.
    With `reloads`, the plan may get other weights. With `batch`, the first axis is a param if it can be.
    `dynamic_shapes`, as for torch.export, takes the place of that. `axes` are params as far as one trace
    holds, and the caller must ask the result's `family` whether it takes some shapes.
    """
    modes = [True, False] if training and evaluation else [training]
    has_states = not (training or writes)
    job = _Job(model, inputs, [Mode(each, frozen, writes, has_states, reloads) for each in modes], call)
    with without_autocast(), _without_collections():
        text = _written(job, batch, dynamic_shapes, axes)
    trace = text.family.cases[0].traces[0]
    return Translation(
        name=re.sub(r"\W", "", type(model).__name__, flags=re.ASCII) or "model",
        text="\n".join(with_includes(text.lines)) + "\n",
        weights=text.tensors,
        ties={other: weight.name for weight in trace.body.weights for other in weight.other_names},
        inputs=trace.examples,
        outputs=trace.outputs,
        written=trace.written,
        out_spec=trace.captured.out_spec,
        params=text.params,
        family=text.family,
    )
