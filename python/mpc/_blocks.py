"""The `with` blocks and function transforms in a Dynamo graph, whose nodes change the thread's state.

Such a node must never run without its counterpart, not even to find out whether mpc can compile it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import Node

from ._aliases import memory, written_memory

_OPENING = ("_increment_nesting", "_enter_dual_level", "_saved_tensors_hooks_disable")
_CLOSING = ("_decrement_nesting", "_exit_dual_level", "_saved_tensors_hooks_enable")


def transformed(nodes: list[Node]) -> list[Node]:
    """The nodes of `torch.func`'s transforms and of forward-mode differentiation."""
    found, depth = [], 0
    for node in nodes:
        name = getattr(node.target, "__name__", "")
        depth += name.endswith(_OPENING)
        found += [node] if depth > 0 else []
        depth -= name.endswith(_CLOSING)
    return found


def needs_inference_mode(module: Any, inputs: Sequence[Any]) -> bool:
    """Whether the graph switches it on, and writes to an input that allows that only there."""
    if not module.graph.find_nodes(op="call_function", target=_enter_inference_mode):
        return False
    written = set(map(written_memory, module.graph.nodes))
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return any(
        isinstance(x, torch.Tensor) and x.is_inference() and memory(node) in written for node, x in pairs
    )


def read_inference_mode_as_no_grad(module: Any) -> None:
    """The results are then ordinary tensors, which allow all that inference tensors do."""
    switch, enabled = torch._C._set_grad_enabled, torch.is_grad_enabled()
    outside: dict[Node, bool] = {}
    for node in module.graph.nodes:
        if node.target is _enter_inference_mode:
            outside[node] = enabled
            node.target, node.args = switch, (not node.args[0],)
        elif node.target is _exit_inference_mode:
            node.target, node.args = switch, (outside[node.args[0]],)
        if node.target is switch:
            enabled = bool(node.args[0])
    if outside:
        module.recompile()
