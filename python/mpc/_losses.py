"""What `loss=` means for a module: which example input is the target, and how the loss follows."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ._importer import opened
from ._native import Error

_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD


def _positional(function: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # a builtin, such as torch.mean
        return []
    return [each for each in parameters if each.kind <= _POSITIONAL]


def _n_required(function: Any) -> int:
    return sum(each.default is each.empty for each in _positional(function))


def _has_extra(module: Any, inputs: Any) -> bool:
    """Whether the module cannot take what would be the target."""
    names = [each.name for each in _positional(module)]
    if isinstance(inputs, Mapping):
        return "target" in inputs and "target" not in names
    return len(inputs) == len(names) + 1 and bool(names)


def _own_loss(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return result
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if loss is None:
        raise Error(
            f"the module returns a {type(result).__name__} without a loss: give it its labels, or pass loss="
        )
    return loss


def _by_name(result: Any) -> dict[str, Any]:
    """The parts that are all tensors, under keys that give them the names that they have in inference."""
    fields = result._asdict() if hasattr(result, "_asdict") else result
    parts = fields if isinstance(fields, Mapping) else {"output": result}
    return {key: x for key, x in parts.items() if all(map(torch.is_tensor, pytree.tree_leaves(x)))}


class Loss:
    """`loss` is text, a function of the result and perhaps of a target, or None for the module's own."""

    def __init__(self, module: Any, inputs: Any, loss: str | Callable[..., Any] | None) -> None:
        if not (loss is None or isinstance(loss, str) or callable(loss)):
            raise TypeError(f"loss must be text or a function, not {type(loss).__name__}")
        inputs = (
            inputs
            if isinstance(inputs, Mapping)
            else inputs
            if isinstance(inputs, tuple | list)
            else (inputs,)
        )
        self._loss, self._module = loss, module
        self.inputs = self.module_inputs = inputs  # with the target, and without
        self.target: Any = None
        if (
            _has_extra(module, inputs)
            if isinstance(loss, str)
            else loss is not None and _n_required(loss) > 1
        ):
            self._take_target()

    def _take_target(self) -> None:
        if isinstance(self.inputs, Mapping):
            self.module_inputs = {name: x for name, x in self.inputs.items() if name != "target"}
            self.target = self.inputs.get("target")
        elif len(self.inputs) > max(_n_required(self._module), 1):
            *self.module_inputs, self.target = self.inputs
        if self.target is None:
            raise TypeError(
                "the loss takes a target: give it as the last example input, or as 'target' in a dict"
            )

    def dynamic_shapes(self, given: Any) -> Any:
        """For the inputs that are traced. A target without an entry has the sizes that the loss gives it."""
        if self.target is None or not given or not isinstance(given, Mapping | tuple | list):
            return given
        is_traced = not isinstance(self._loss, str)
        free = pytree.tree_map(
            lambda x: [torch.export.Dim.AUTO] * x.dim() if torch.is_tensor(x) else None, self.target
        )
        if isinstance(given, Mapping):
            others = {name: entry for name, entry in given.items() if name != "target"}
            return others | {"target": given.get("target", free)} if is_traced else others
        if len(given) == len(self.inputs):
            return given if is_traced else given[:-1]
        return (*given, free) if is_traced else given

    def in_order(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """All inputs, as arguments and keywords in the order of the plan's."""
        if not isinstance(self.inputs, Mapping):
            return tuple(self.inputs), {}
        declared = [
            name for name in inspect.signature(self._module.forward).parameters if name in self.inputs
        ]
        return (), {name: self.inputs[name] for name in [*declared, *self.inputs]}

    def run(self, module: Any, /, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        """The loss and the module's result, for a loss that is not text."""
        assert not isinstance(self._loss, str)
        targets: list[Any] = []
        if self.target is not None:
            targets, arguments = (
                ([keywords.pop("target")], ()) if keywords else ([arguments[-1]], arguments[:-1])
            )
        result = module(*arguments, **keywords)
        loss = (self._loss or _own_loss)(result, *targets)
        if not (torch.is_tensor(loss) and loss.numel() == 1 and loss.is_floating_point()):
            found = (
                f"{loss.dtype} of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            )
            raise Error(f"the loss must be one float, not {found}: pass a loss= that gives one")
        return loss, result

    def as_call(self, with_outputs: bool) -> Callable[..., Any]:
        """For the importer: it returns the loss first, and its parameters name the plan's inputs."""

        def call(module: Any, /, *arguments: Any, **keywords: Any) -> dict[str, Any]:
            loss, result = self.run(module, *arguments, **keywords)
            return {"loss": loss} | (_by_name(opened(result)) if with_outputs else {}) | {"loss": loss}

        if self.target is not None and not isinstance(self.inputs, Mapping):
            own = [each.name for each in _positional(self._module)]
            names = [
                own[i] if own[i:] and own[i] != "target" else f"args_{i}"
                for i in range(len(self.module_inputs))
            ]
            parameters = [inspect.Parameter(name, _POSITIONAL) for name in ("_module", *names, "target")]
            call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.loss = self._loss  # type: ignore[attr-defined]
        return call
