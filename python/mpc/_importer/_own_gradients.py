"""Refuses to train through an autograd.Function, or a node of autograd that has a hook. The graph has only
the forward pass, whose derivative may be another."""

from typing import Any
from unittest import mock

import torch
from torch._functorch.autograd_function import AutogradFunctionApply

from .._native import Error
from ._rules import RULES


def _has_rule(name: str) -> bool:
    """Whether it belongs to a library's operator that mpc translates, and so differentiates itself."""
    return name in (f"GeneratedBackwardFor_{str(key).replace('.', '_')}" for key in RULES)


def has_hook(node: Any) -> bool:
    """A node does not show its hooks, but the handle of one more leads to their table."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return any(len(handle.hooks_dict_ref()) > 1 for handle in (before, after))


class OwnGradients:
    def __init__(self) -> None:
        self._in_branch = False

    def watching_branches(self) -> Any:
        """Autograd shows `torch.cond` as one function. Those in its branches show only when applied."""
        apply = AutogradFunctionApply.__call__

        def noted(*arguments: Any, **keywords: Any) -> Any:
            self._in_branch = True
            return apply(*arguments, **keywords)

        return mock.patch.object(AutogradFunctionApply, "__call__", noted)

    def _culprit(self, function: Any) -> str | None:
        if not isinstance(function, torch.autograd.function.BackwardCFunction):
            return None
        name: str = vars(type(function))["_forward_cls"].__name__
        if name == "CondAutogradOp":
            return "a branch of torch.cond" if self._in_branch else None
        return None if _has_rule(name) else name

    def refuse(self, results: list[Any]) -> None:
        pending, seen = [each.grad_fn for each in results], set()
        while pending:
            if (function := pending.pop()) is not None and function not in seen:
                if culprit := self._culprit(function):
                    raise Error(
                        f"the model has a backward pass of its own in {culprit}: write that with plain "
                        'operators and detach(), or use torch.compile(model, backend="mpc")'
                    )
                if has_hook(function):
                    raise Error(
                        f"the model puts a hook on the grad_fn {function.name()}, which a plan cannot call: "
                        'remove it, or use torch.compile(model, backend="mpc")'
                    )
                seen.add(function)
                pending += [each for each, _ in function.next_functions]
