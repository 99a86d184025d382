"""Tells a graph of a training loop from one for inference, and both from what PyTorch must run."""

import inspect
from typing import Any

import torch
from torch.fx import Node


def _records_gradients(graph: Any) -> bool:
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return torch.is_grad_enabled() or bool(switches)


def _needs_gradients(graph: Any) -> bool:
    values = [node.meta.get("example_value") for node in graph.output_node().all_input_nodes]
    return _records_gradients(graph) and any(getattr(each, "requires_grad", False) for each in values)


def _functional_arguments(node: Node) -> dict[str, Any]:
    """By name, for a function of torch.nn.functional that is written in Python."""
    if not inspect.isfunction(node.target) or node.target.__module__ != "torch.nn.functional":
        return {}
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return call.arguments


def _is_in_training_mode(node: Node) -> bool:
    """Dropout that drops, or a batch norm that updates its statistics."""
    if node.target is torch.nn.functional.scaled_dot_product_attention:
        return node.kwargs.get("dropout_p", 0) != 0 or node.args[4:5] not in ((), (0,))
    given = _functional_arguments(node)
    has_effect = given.get("p", given.get("dropout_p", given.get("running_mean"))) not in (None, 0)
    return given.get("training") is True and has_effect


def trains(module: Any) -> bool:
    """Also without gradients, as a frozen backbone or a teacher in training mode does."""
    return _needs_gradients(module.graph) or any(map(_is_in_training_mode, module.graph.nodes))


def has_sparse_gradient(node: Node) -> bool:
    """A plan's gradients are dense, which SparseAdam refuses."""
    is_sparse = _functional_arguments(node).get("sparse") or node.kwargs.get("sparse_grad")
    return bool(is_sparse) and torch.is_grad_enabled()


def call_obstacle() -> str | None:
    """The reason, if any, why no plan can take a call at this moment."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    return None
