"""Runs the compiler, in a process of its own so that nothing it does can take the interpreter down."""

import functools
import numbers
import os
import signal
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _arrays, _native
from ._context import log
from ._native import Error
from ._plan import NO_GPU, Device, FilePath, Plan, resolve_device
from ._runtime import BFLOAT16
from ._schedule import ScheduledPlan

if TYPE_CHECKING:
    from ._importer import Translation
    from ._optimizers import Optimizer

_WARNING, _NOTE = "mpc: warning: ", "mpc: note: "
_LOADER_FAILED = 127


def _text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, list | tuple | range):
        return ",".join(map(_text, value))
    if not isinstance(value, str | os.PathLike | numbers.Real):
        raise TypeError(f"an option takes text, numbers or paths, not {type(value).__name__}")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        value = bool(given) if isinstance(given, np.bool_) else given
        if value is True:
            yield flag
        elif isinstance(value, Mapping):
            yield from (f"{flag}={key}={_text(each)}" for key, each in value.items())
        elif value is not None and value is not False and (_text(value) or isinstance(value, str)):
            yield f"{flag}={_text(value)}"


def _environment(gpu: int | None) -> dict[str, str]:
    """The compiler takes the first GPU that it sees for its target and for tuning."""
    environment = _native.compiler_environment()
    if gpu:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        chosen = visible.split(",")[gpu : gpu + 1] if visible else [str(gpu)]
        environment["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
    return environment


def _run_compiler(arguments: Sequence[str], gpu: int | None) -> tuple[str, list[str]]:
    """Returns what it printed, and its warnings."""
    result = subprocess.run(
        [_native.compiler(), *arguments],
        env=_environment(gpu),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    log.info("%s%s", result.stderr, result.stdout)
    lines = result.stderr.splitlines()
    if result.returncode == 0:
        return result.stdout, [line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING)]
    lines = [line for line in lines if not line.startswith((_WARNING, _NOTE))]
    if result.returncode < 0:
        lines.append(f"the compiler was ended by a signal: {signal.strsignal(-result.returncode)}")
    elif result.returncode == _LOADER_FAILED:
        lines.append(_native.CUDA_ADVICE)
    raise Error("\n".join(lines))


def _save_samples(samples: Mapping[str, Any], stem: Path) -> dict[str, FilePath]:
    """A path stands for itself."""
    paths: dict[str, FilePath] = {}
    for index, (name, value) in enumerate(samples.items()):
        if isinstance(value, str | os.PathLike):
            paths[name] = value
            continue
        paths[name] = f"{stem}{index}.npy"
        array = _arrays.to_numpy(value)
        np.save(paths[name], array.astype(np.float32) if array.dtype == BFLOAT16 else array)
    return paths


def samples_of_file(example_inputs: Any) -> Mapping[str, Any]:
    if not isinstance(example_inputs, Mapping | None):
        raise TypeError("the example inputs of a model file must be a dict, by the inputs' names")
    return example_inputs or {}


def run_command(
    command: Sequence[str],
    model: FilePath,
    samples: Mapping[str, Any],
    gpu: int | None,
    given: Mapping[str, Any],
) -> str:
    """Returns what it printed. `given` are its options."""
    options = dict(given)
    if options.pop("dynamic_shapes", None) is not None:
        raise TypeError('dynamic_shapes= is for modules; a file takes ranges as set={"seq": "1..512"}')
    with tempfile.TemporaryDirectory(prefix="mpc-") as folder:
        if isinstance(options.get("calibrate"), Mapping):
            options["calibrate"] = _save_samples(options["calibrate"], Path(folder, "rows"))
        flags = [*_flags(options), *_flags({"input": _save_samples(samples, Path(folder, "input"))})]
        printed, warned = _run_compiler([*command, *flags, "--", os.fspath(model)], gpu)
    for warning in warned:
        warnings.warn(f"mpc: {warning}", stacklevel=4)
    return printed


def compile_file(
    model: FilePath,
    samples: Mapping[str, Any],
    output: FilePath | None,
    device: Device,
    options: Mapping[str, Any],
    load: Callable[[Path, Device], Plan] = Plan,
) -> Plan:
    gpu, options = resolve_device(device), dict(options)
    # A plan that is kept gets the command's default, so that it runs on a GPU wherever it was compiled.
    if gpu is None and output is None and not options.get("target"):
        options["target"] = "host"
        if device is None:
            log.warning("mpc: %s", NO_GPU)
    with tempfile.TemporaryDirectory(prefix="mpc-") as folder:
        path = Path(output if output is not None else Path(folder, "model.plan")).absolute()
        run_command(["compile", "-o", str(path)], model, samples, gpu, options)
        return load(path, device)


def device_for(translation: "Translation", device: Device) -> Device:
    """By default the GPU of its example inputs."""
    return _arrays.family_of(list(translation.inputs.values())).gpu if device is None else device


def compile_translation(
    translation: "Translation",
    output: FilePath | None,
    device: Device,
    options: Mapping[str, Any],
    load: Callable[[Path, Device], Plan] = Plan,
) -> Plan:
    device = device_for(translation, device)
    with translation.saved() as (path, weights):
        return compile_file(path, translation.inputs, output, device, weights | dict(options), load)


def check_module(model: Any, example_inputs: Any) -> None:
    if _arrays.is_instance(model, "torch.export", "ExportedProgram"):
        return
    if not _arrays.is_instance(model, "torch.nn", "Module"):
        raise TypeError(f"model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    if example_inputs is None:
        raise TypeError("a torch.nn.Module needs example inputs")


def translate_module(
    model: Any, example_inputs: Any, options: Mapping[str, Any]
) -> tuple["Translation", dict[str, Any], "Optimizer | None"]:
    """Also returns the options that are left for the compiler, and the optimizer if it is PyTorch's."""
    check_module(model, example_inputs)
    from ._importer import drawing_at_inference, translate
    from ._training import translate_step

    if "operators" in options:
        raise TypeError("operators= is for ONNX files; for a module, call mpc.define_operators first")
    options, settings = dict(options), options.get("set") or {}
    dynamic_shapes = options.pop("dynamic_shapes", None)
    shapes = {"batch": "batch" in settings and not dynamic_shapes, "dynamic_shapes": dynamic_shapes}
    reloads = bool(options.get("refit") or options.get("follow_weights"))
    if options.get("train") or any(options.get(name) is not None for name in ("optimizer", "loss", "freeze")):
        translation, options, optimizer = translate_step(model, example_inputs, options, shapes)
    else:
        with drawing_at_inference():
            translation, optimizer = translate(model, example_inputs, reloads=reloads, **shapes), None
    if dynamic_shapes:
        options["set"] = translation.settings() | settings
    if shapes["batch"] and not translation.params:
        raise Error(
            "set= cannot change the batch, since the model fixes its inputs' first axis. An ExportedProgram "
            "does, and so does len(x) in place of x.shape[0]"
        )
    if reloads:  # no state_dict brings the module's constants
        state = model.state_dict() if callable(model.state_dict) else model.state_dict
        given = [options["fixed"]] if options.get("fixed") else []
        options["fixed"] = [*given, *(name for name in translation.weights if name not in state)]
    return translation, options, optimizer


def define_operators(path: FilePath) -> None:
    """From now on, the blocks of this .net file that are named as PyTorch operators translate them."""
    from ._importer import define

    define(path)


def compile(
    model: FilePath | Any,
    example_inputs: Any = None,
    *,
    output: FilePath | None = None,
    device: Device = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Plan:
    """Compiles a .net or .onnx file, a torch.nn.Module or an ExportedProgram, and returns the loaded plan.

    `example_inputs` are a module's arguments: a tensor, a tuple or a dict by name. For a file they are
    optional samples, as a dict. `output` keeps the plan in that file. `device` is as for `load`. The other
    options are the command line's: `precision="fp32"`, `set={"batch": [1, 8]}`, `train=True`. With
    `optimizer`, a torch.optim one or text, a module's plan is a training step. Its loss is the module's
    scalar result or that result's `loss`, or else `loss(result, target)`, whose target is the last input.
    `dynamic_shapes`, as for torch.export, gives a module's plan ranges of sizes.
    """
    options["dynamic_shapes"] = dynamic_shapes
    if isinstance(model, str | os.PathLike):
        return compile_file(model, samples_of_file(example_inputs), output, device, options)
    translation, options, optimizer = translate_module(model, example_inputs, options)
    load = functools.partial(ScheduledPlan, optimizer=optimizer) if optimizer else Plan
    return compile_translation(translation, output, device, options, load)
