"""From a module to a whole .net model: its interface, its weights and its text."""

import contextlib
import gc
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from .._native import Error
from ._batch import Batch, is_symbolic
from ._capture import adopt, batch_of, capture, without_autocast
from ._defined import with_includes
from ._syntax import string
from ._trace import Trace, unique
from ._writer import Body, Writer, declare_inputs, indented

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
    written: dict[str, str]  # for an input that is changed in place, the output with its new value
    out_spec: Any
    batch: str | None = None  # the param for the inputs' first axis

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
class _Text:
    """A model's statements after its inputs, and the tensors that they name."""

    lines: list[str]
    tensors: dict[str, Any]

    def unless(self, condition: str, other: "_Text") -> "_Text":
        lines = [f"if {condition} {{", *indented(other.lines), "} else {", *indented(self.lines), "}"]
        return _Text(lines, self.tensors | other.tensors)


@dataclass
class _Job:
    """The model in one mode. It is traced for the examples' batch, or for any."""

    model: Any
    inputs: Any
    training: bool
    call: Callable[..., Any] | None
    frozen: Collection[str] | None
    writes: bool

    def trace(self, batch: int | None = None) -> Trace:
        if isinstance(self.model, torch.export.ExportedProgram):
            captured = adopt(self.model, self.inputs, self.training, self.call)
        else:
            captured = capture(self.model, self.inputs, self.training, self.call, batch)
        arguments = captured, self.training, self.frozen, self.writes
        trace = Trace(*arguments)
        return Trace(*arguments, trace.mistaken) if trace.mistaken else trace


def _write(traces: Sequence[Trace], taken: Collection[str], batch: Batch) -> _Text:
    """Of one trace, or of one for training and one for inference. The prelude's layers serve both by
    themselves."""

    def text(body: Body) -> _Text:
        writer = Writer(body, taken, batch)
        return _Text(writer.lines(), writer.tensors)

    if len(traces) > 1 and (rewritten := traces[1].captured.rewritten):
        raise Error(
            f"the model's eval() changes {rewritten[0]!r}, so training and inference cannot share its weights"
        )
    first = text(traces[0].body)
    if (
        len(traces) == 1
        or (second := text(traces[1].body)).lines == text(traces[0].body.at_inference()).lines
    ):
        return first
    return second.unless("is_training()", first)


def _for_any_batch(jobs: Sequence[_Job], rows: int) -> tuple[Trace, str, _Text]:
    """The first trace, the param's name, and the text. Raises Error where the model fixes the batch."""
    traces = [job.trace(max(rows, 2)) for job in jobs]
    if not all(is_symbolic(trace.inputs.values(), trace.batched) for trace in traces):
        raise Error("the model fixes the batch")
    name = unique("batch", [name for trace in traces for name in (*trace.inputs, *trace.outputs)])
    taken, batch = [name, *traces[0].inputs], Batch(name)
    text = _write(traces, taken, batch)
    assertions = list(dict.fromkeys(line for trace in traces for line in batch.assertions(trace.shape_env)))
    # PyTorch takes a symbol for a size beyond 1 without recording that, so 1 needs a trace of its own.
    try:
        single = _write([job.trace(1) for job in jobs], taken, batch)
    except Error as error:
        if rows == 1:
            raise
        reason = string(f"with a batch of 1, {str(error).splitlines()[0][:200]}")
        single, assertions = None, [f"assert({name} > 1, {reason})", *assertions]
    holds = all(not Batch(1).assertions(trace.shape_env) for trace in traces)
    text.lines[:0] = assertions
    if single and not (holds and single.lines == _write(traces, taken, Batch(1)).lines):
        text = text.unless(f"{name} == 1", single)
    text.lines[:0] = [f"param {name} = {rows}", *declare_inputs(traces[0].inputs, batch), ""]
    return traces[0], name, text


def _for_the_examples(jobs: Sequence[_Job]) -> tuple[Trace, None, _Text]:
    traces, batch = [job.trace() for job in jobs], Batch(1)
    text = _write(traces, traces[0].inputs, batch)
    text.lines[:0] = [*declare_inputs(traces[0].inputs, batch), ""]
    return traces[0], None, text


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
    batch: bool = False,
) -> Translation:
    """Takes a module, a function or an ExportedProgram. Raises Error, or Unsupported for operators.

    For `training` a module is taken as it is, and otherwise in eval mode. With `evaluation` too, the text has
    both, and is_training() chooses. `frozen` names the parameters that are not trained, by default those that
    need no gradient. `call(model, *inputs)` runs in place of the model. With `writes`, each input that is
    changed in place gives a further output. With `batch`, the inputs' first axis is a param if it can be.
    """
    modes = [True, False] if training and evaluation else [training]
    jobs = [_Job(model, inputs, mode, call, frozen, writes) for mode in modes]
    written: tuple[Trace, str | None, _Text] | None = None
    with without_autocast(), _without_collections():
        if (
            batch
            and not isinstance(model, torch.export.ExportedProgram)
            and (rows := batch_of(model, inputs, call))
        ):
            with contextlib.suppress(Error):
                written = _for_any_batch(jobs, rows)
        trace, param, text = written or _for_the_examples(jobs)
    return Translation(
        name=re.sub(r"\W", "", type(model).__name__, flags=re.ASCII) or "model",
        text="\n".join(with_includes(text.lines)) + "\n",
        weights=text.tensors,
        ties={other: weight.name for weight in trace.body.weights for other in weight.other_names},
        inputs=trace.examples,
        outputs=trace.outputs,
        written=trace.written,
        out_spec=trace.captured.out_spec,
        batch=param,
    )
