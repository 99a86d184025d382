"""A torch.optim optimizer in a plan: its block of .net, the state that it starts from, and its schedule.

The plan's state `lr` is one group's rate. Where there are several groups, each multiplies it by a factor of
its own, so that `mpc train` and a C program still steer them all through `lr`. The factors and the momenta
are states too. Every other setting is a constant.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ._importer import string
from ._native import Error

_ADAM = ("eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
# The prelude's block for each class, and its constant settings. AdamW is Adam with the last one set.
_BLOCKS: dict[Any, tuple[str, tuple[str, ...]]] = {
    torch.optim.SGD: ("sgd", ("dampening", "weight_decay", "nesterov", "maximize")),
    torch.optim.Adam: ("adam", _ADAM),
    torch.optim.AdamW: ("adam", _ADAM),
}
_MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")

Group = Mapping[str, Any]


def _literal(value: bool | float) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)


def _momentum(group: Group) -> float:
    return float(group["betas"][0] if "betas" in group else group["momentum"])


def _check_supported(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be text or a torch.optim optimizer, not {type(optimizer).__name__}")
    if type(optimizer) not in _BLOCKS:  # a subclass may step in any way
        kind = type(optimizer)
        raise Error(
            f"a plan cannot step as {kind.__module__}.{kind.__name__} does: use torch.optim's SGD, Adam or "
            'AdamW, or keep this one with torch.compile(model, backend="mpc")'
        )
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        raise Error("the optimizer has step hooks, which a plan cannot call")
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise Error("the optimizer's step has been replaced by a function, which a plan cannot call")
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise Error("a plan's optimizer cannot have differentiable=True")


class Optimizer:
    """Reads the user's optimizer. `names` has the plan's name for each of the module's parameters."""

    def __init__(self, optimizer: Any, names: Mapping[Any, str]) -> None:
        self._optimizer, self._names, self._state = optimizer, names, optimizer.state
        self._block, self._settings = _BLOCKS[type(optimizer)]
        self._compiled = [self._constants(group) for group in optimizer.param_groups]
        self._held = [x for group in optimizer.param_groups for x in group["params"] if x in names]
        self._unfrozen = [x.requires_grad for x in self._held]
        self._shares = self._base_rates()  # the latest rates that were not all 0

    @staticmethod
    def parameters_of(optimizer: Any, module: Any) -> set[Any]:
        """Those that it trains. Raises for an optimizer that a plan cannot stand in for."""
        _check_supported(optimizer)
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if foreign := set(held) - set(module.parameters()):
            raise Error(f"{len(foreign)} of the optimizer's {len(held)} parameters are not the module's")
        if len(set(held)) < len(held):
            raise Error("the optimizer has a parameter twice")
        return {parameter for parameter in held if parameter.requires_grad}

    def _constants(self, group: Group) -> dict[str, Any]:
        """All that a plan has fixed of a group."""
        constants: dict[str, Any] = {
            name: bool(group[name])
            if name not in ("dampening", "eps", "weight_decay")
            else float(group[name])
            for name in self._settings
        }
        if self._block == "adam":
            constants["betas[1]"] = float(group["betas"][1])
        else:
            constants["use of momentum"] = _momentum(group) != 0
        return constants | {"number of parameters": len(group["params"])}

    def _updates(self, parameter: Any) -> int:
        """How many it has had. SGD only tells whether there was one."""
        state = self._state.get(parameter, {})
        return int(state.get("step", state.get("momentum_buffer") is not None))

    def _trained(self, group: Group) -> list[Any]:
        return [each for each in group["params"] if each.requires_grad and each in self._names]

    def _most_updates(self) -> int:
        groups = self._optimizer.param_groups
        return max((self._updates(each) for group in groups for each in self._trained(group)), default=0)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _scheduled(self, rates: Sequence[float]) -> dict[str, float]:
        if not all(0 <= rate < math.inf for rate in rates):
            raise ValueError(f"the learning rates must be finite and not negative, not {list(rates)}")
        values = {"lr": next(filter(None, rates), 0.0)}
        for index, (group, rate) in enumerate(zip(self._optimizer.param_groups, rates, strict=True)):
            if len(rates) > 1:
                values[f"param_groups.{index}.lr_factor"] = rate / values["lr"] if values["lr"] else 1.0
            if self._block == "adam" or _momentum(group):
                values[f"param_groups.{index}.momentum"] = _momentum(group)
        return values

    def _base_rates(self) -> list[float]:
        """The current ones, unless a warm-up has them all at 0: a plan's file would then learn nothing."""
        groups, rates = self._optimizer.param_groups, self._rates()
        return rates if any(rates) else [float(group.get("initial_lr", 0)) for group in groups]

    def _arguments(self, index: int, values: Mapping[str, float]) -> list[str]:
        def state(setting: str) -> str | None:
            name = f"param_groups.{index}.{setting}"
            return f'state("{name}", value = {values[name]!r})' if name in values else None

        constants, factor, momentum = self._compiled[index], state("lr_factor"), state("momentum")
        return [
            f"lr = rate * {factor}" if factor else "lr = rate",
            f"betas = [{momentum}, {constants['betas[1]']!r}]"
            if self._block == "adam"
            else f"momentum = {momentum or 0}",
            *(f"{name} = {_literal(constants[name])}" for name in self._settings),
        ]

    def text(self, block: str) -> str:
        """Defines a block of that name."""
        values, most = self._scheduled(self._base_rates()), self._most_updates()
        lines = [f"rate = learning_rate({values['lr']!r})"]
        for index, group in enumerate(self._optimizer.param_groups):
            by_missed = collections.defaultdict(list)
            for parameter in self._trained(group):
                by_missed[most - self._updates(parameter)].append(string(self._names[parameter]))
            for missed, names in (by_missed or {0: []}).items():
                arguments = [*self._arguments(index, values), f"missed = {missed}"]
                lines.append(f"group = parameter_group(gradients, [{', '.join(names)}])")
                lines.append(f"{self._block}(group, {', '.join(arguments)})")
        return "".join([f"block {block}(gradients) {{\n", *(f"  {line}\n" for line in lines), "}\n"])

    def first_states(self) -> dict[str, Any]:
        """Its moments and count, under the keys that a file of weights has for them."""
        states = {"optimizer/update_count": torch.tensor(self._most_updates())}
        for group in self._optimizer.param_groups:
            for parameter in self._trained(group):
                for key, moment in self._state.get(parameter, {}).items():
                    if key in _MOMENTS and moment is not None:
                        states[f"optimizer/{self._names[parameter]}.{key}"] = moment
        return states

    def current(self) -> dict[str, float]:
        """What the plan's scheduled states must hold now. Raises if anything else has changed."""
        groups = self._optimizer.param_groups
        if len(groups) != len(self._compiled):
            raise Error("the optimizer's parameter groups have changed since compiling: compile again")
        if self._optimizer.state is not self._state and self._optimizer.state:
            raise Error("the optimizer has loaded a state since compiling: load it first, and then compile")
        for index, (group, compiled) in enumerate(zip(groups, self._compiled, strict=True)):
            for name, value in self._constants(group).items():
                if value != compiled[name]:
                    raise Error(
                        f"the {name} of parameter group {index} has changed from {compiled[name]} to "
                        f"{value}, and a plan follows only lr, momentum and betas[0]: compile again"
                    )
        if (unfrozen := [x.requires_grad for x in self._held]) != self._unfrozen:
            changed = next(x for x, a, b in zip(self._held, unfrozen, self._unfrozen, strict=True) if a != b)
            raise Error(
                f"the requires_grad of {self._names[changed]!r} has changed since compiling: compile again"
            )
        return self._scheduled(self._rates())

    def set_rate(self, rate: float) -> None:
        """Gives the plan's `lr` this value, and the groups their shares of it."""
        if not 0 <= rate < math.inf:
            raise ValueError(f"the learning rate must be finite and not negative, not {rate}")
        rates = self._shares = self._rates() if any(self._rates()) else self._shares
        first = next(filter(None, rates), 0.0)
        for group, old in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (old / first if first else 1)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Sets the groups from a plan's scheduled states."""
        for index, group in enumerate(self._optimizer.param_groups):
            group["lr"] = float(state["lr"]) * float(state.get(f"param_groups.{index}.lr_factor", 1))
            if (momentum := state.get(f"param_groups.{index}.momentum")) is None:
                continue
            if self._block == "adam":
                group["betas"] = (float(momentum), group["betas"][1])
            else:
                group["momentum"] = float(momentum)

    def note_step(self) -> None:
        """Otherwise a scheduler warns that it was stepped before the optimizer."""
        self._optimizer._opt_called = True
