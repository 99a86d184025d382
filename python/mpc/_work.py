"""What PyTorch must do to equal one run of a module's plan."""

import ast
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ._importer import opened
from ._losses import Loss
from ._native import Error
from ._plan import Plan


@dataclass
class Work:
    """`run(module, *arguments, **keywords)` gives the outputs, or the loss if there is an optimizer."""

    module: Any
    run: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    tensors: list[Any]  # the same inputs, as the plan takes them
    optimizer: Any


def _cross_entropy(scores: Any, target: Any, **options: Any) -> Any:
    """The prelude's has the classes last."""
    rows = target.reshape(-1, scores.shape[-1]) if target.is_floating_point() else target.flatten().long()
    return torch.nn.functional.cross_entropy(scores.reshape(-1, scores.shape[-1]), rows, **options)


_LOSSES = {"mse": torch.nn.functional.mse_loss, "cross_entropy": _cross_entropy}
_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def _counterpart(text: str, known: Mapping[str, Any], role: str) -> Callable[..., Any]:
    """Of one call with keywords, which are PyTorch's."""
    with contextlib.suppress(SyntaxError, ValueError, KeyError):
        call = ast.parse(text if "(" in text else f"{text}()", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            return functools.partial(known[ast.unparse(call.func)], **keywords)
    raise Error(f"PyTorch's side has no counterpart of {text!r}: give PyTorch's own {role} instead")


def _as_function(text: str, module: Any, inputs: Any, plan: Plan) -> Loss:
    """Without a target among the inputs, it is zeros."""
    given, function = Loss(module, inputs, text), _counterpart(text, _LOSSES, "loss")
    if given.target is None:
        target = torch.from_numpy(np.zeros(plan.inputs[-1].shape, plan.inputs[-1].dtype))
        inputs = {**inputs, "target": target} if isinstance(inputs, Mapping) else (*given.inputs, target)
    return Loss(
        module, inputs, lambda result, target: function(pytree.tree_leaves(opened(result))[0], target)
    )


def work_of(model: Any, inputs: Any, options: Mapping[str, Any], plan: Plan) -> Work:
    """`options` are those that the plan was compiled with."""
    if isinstance(model, torch.export.ExportedProgram):
        raise TypeError("mpc.bench times PyTorch on the module itself, and not on an ExportedProgram")
    optimizer, given = options.get("optimizer"), options.get("loss")
    if isinstance(optimizer, str):
        optimizer = _counterpart(optimizer, _OPTIMIZERS, "optimizer")(model.parameters())
    loss = _as_function(given, model, inputs, plan) if isinstance(given, str) else Loss(model, inputs, given)

    def run(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return loss.run(module, *arguments, **keywords)[0] if optimizer else module(*arguments, **keywords)

    arguments, keywords = loss.in_order()
    tensors = [
        x for x in pytree.tree_leaves(opened((arguments, keywords))) if torch.is_tensor(x) and x.numel()
    ]
    return Work(model, run, arguments, keywords, tensors, optimizer)
