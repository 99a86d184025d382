"""mpc.export: a module as a .net file and its weights."""

import hashlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ._compile import check_module
from ._native import Error
from ._plan import FilePath

_MARK = "# Written by mpc.export, which replaces this file only while it is unchanged: "


def _marked(text: str) -> str:
    return f"{_MARK}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n{text}"


def _is_own_text(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        first = file.readline(2 * len(_MARK))
        return first.startswith(_MARK) and _marked(rest := file.read()) == first + rest


def _is_own_weights(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    from ._importer import METADATA

    try:
        with safe_open(path, "pt") as file:
            return bool(file.metadata() == METADATA)
    except SafetensorError:
        return False


def _check_replaceable(text: Path, weights: Path) -> None:
    for path, is_own in ((text, _is_own_text), (weights, _is_own_weights)):
        if path.exists() and not (path.is_file() and (not path.stat().st_size or is_own(path))):
            raise Error(
                f"{path} exists, and is not as mpc.export wrote it: remove it, or choose another name"
            )


def _translate(model: Any, inputs: Any, dynamic_shapes: Any) -> Any:
    """For both uses. What only training needs must not cost a model its inference."""
    from ._importer import string, translate

    shapes = {"batch": True, "dynamic_shapes": dynamic_shapes}
    try:
        return translate(model, inputs, training=True, evaluation=True, **shapes)
    except Error as error:
        reason = " ".join(str(error).split())[:500]
    translation = translate(model, inputs, **shapes)
    return replace(translation, text=f"assert(not is_training(), {string(reason)})\n{translation.text}")


def export(model: Any, example_inputs: Any, path: FilePath, *, dynamic_shapes: Any = None) -> None:
    """Writes a torch.nn.Module or an ExportedProgram as a .net file, and its weights as safetensors beside
    it.

    For inference the file is the module in eval mode, and with --train the module as it is now. Each dynamic
    size of `dynamic_shapes`, which is as for torch.export, becomes a param.
    """
    text = Path(path)
    if text.suffix != ".net":
        raise ValueError(f"the path must end in .net, unlike {os.fspath(path)!r}")
    check_module(model, example_inputs)
    weights = text.with_suffix(".safetensors")
    _check_replaceable(text, weights)
    from ._importer import drawing_at_inference

    with drawing_at_inference():
        translation = _translate(model, example_inputs, dynamic_shapes)
    # Neither file is replaced until both are whole.
    with tempfile.TemporaryDirectory(prefix=".mpc-", dir=text.parent) as folder:
        new_text, new_weights = Path(folder, text.name), Path(folder, weights.name)
        new_text.write_text(_marked(translation.text), encoding="utf-8")
        translation.save_weights(new_weights)
        new_weights.chmod(new_text.stat().st_mode)
        _check_replaceable(text, weights)
        new_weights.replace(weights)
        new_text.replace(text)
