"""Library code that branches on the data, and what stands in for it while a model is traced."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

_FINDS_SWITCHES = "torch._export.passes.replace_set_grad_with_hop_pass._is_set_grad_enabled_sub_mod"


@functools.cache
def _define_nms() -> Any:
    """A library's operators last as long as the object."""
    library = torch.library.Library("mpc_importer", "DEF")
    library.define("nms(Tensor boxes, Tensor scores, float threshold, Tensor groups) -> Tensor")
    by_group = sys.modules["torchvision.ops.boxes"]._batched_nms_vanilla
    library.impl(
        "nms",
        lambda boxes, scores, threshold, groups: by_group(boxes, scores, groups, threshold),
        "CompositeExplicitAutograd",
    )

    def shape(boxes: Any, *_: Any) -> Any:
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    torch.library.register_fake("mpc_importer::nms", shape, lib=library)
    return library


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    return torch.ops.mpc_importer.nms(boxes, scores, iou_threshold, idxs)


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _without_recomputing(function: Any, preserves_draws: bool, *arguments: Any) -> Any:
    """A reentrant checkpoint has gradients only if one of its arguments does."""
    if any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments):
        return function(*arguments)
    with torch.no_grad():
        return function(*arguments)


def _switches_gradients(node: Any, omit_if_same_with_ambient: bool = False) -> bool:
    """torch.export looks only at a region's first node. In a block of autocast that is another one, and so it
    drops the no_grad."""
    if node.op != "call_module":
        return False
    region = node.graph.owning_module.get_submodule(node.target).graph
    switches = region.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return any(not omit_if_same_with_ambient or each.args[0] != torch.is_grad_enabled() for each in switches)


@contextlib.contextmanager
def _code_of(function: Any, other: Any) -> Iterator[None]:
    """This reaches a model that has imported the function by name."""
    own, function.__code__ = function.__code__, other.__code__
    try:
        yield
    finally:
        function.__code__ = own


def _without_checkpoints() -> Any:
    """In this thread. A reentrant one is an autograd.Function, but its gradient is that of what it calls."""
    thread, apply = threading.get_ident(), CheckpointFunction.apply
    return mock.patch.object(
        CheckpointFunction,
        "apply",
        lambda *given: (_without_recomputing if threading.get_ident() == thread else apply)(*given),
    )


@contextlib.contextmanager
def showing_inference_mode() -> Iterator[None]:
    """A trace shows `no_grad` but not `inference_mode`, so in this thread the one comes with the other."""
    thread, kind = threading.get_ident(), torch.inference_mode
    enter, leave = kind.__enter__, kind.__exit__
    switches: dict[Any, Any] = {}

    def entered(block: Any) -> None:
        if threading.get_ident() == thread and torch.is_grad_enabled() == block.mode:
            switches[block] = torch.set_grad_enabled(not block.mode)
        enter(block)

    def left(block: Any, *error: Any) -> None:
        leave(block, *error)
        if switch := switches.pop(block, None):
            switch.__exit__(*error)

    with mock.patch.multiple(kind, __enter__=entered, __exit__=left):
        yield


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """torchvision's batched_nms chooses a method by the number of boxes. transformers has several ways to run
    experts, of which one loops over those that have tokens and another copies a weight for each token.

    PyTorch's pools round their sizes with a needless branch, which would tie a trace to odd or even sizes.
    Its transformers read their mask only to find out whether the causal flag can stand for it. Its
    distributions read their arguments only to validate them, which torch.compile switches off too.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch._meta_registrations.div_rtn", operator.floordiv))
        stack.enter_context(
            _code_of(torch.nn.modules.transformer._detect_is_causal_mask, _is_said_to_be_causal)
        )
        stack.enter_context(mock.patch(_FINDS_SWITCHES, _switches_gradients))
        stack.enter_context(mock.patch.object(torch.distributions.Distribution, "_validate_args", False))
        stack.enter_context(_without_checkpoints())
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            _define_nms()
            stack.enter_context(_code_of(boxes.batched_nms, _batched_nms))
        experts = sys.modules.get("transformers.integrations.moe")
        if grouped := getattr(experts, "grouped_mm_experts_forward", None):
            interface = vars(experts)["ALL_EXPERTS_FUNCTIONS"]
            choose = interface.get_interface

            def chosen(name: str | None, default: Any) -> Any:
                return grouped if name in (None, "eager", "auto", "batched_mm") else choose(name, default)

            stack.enter_context(mock.patch.object(interface, "get_interface", chosen))
        yield
