"""Refuses a model whose Python does something at each call that a graph does not show."""

import contextlib
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.autograd.graph import saved_tensors_hooks

from .._native import Error
from . import _schemas
from ._counters import Unreadable
from ._own_gradients import has_hook

_Module = torch.nn.Module  # a TorchScript module refuses its methods
_REMEDY = 'or use torch.compile(model, backend="mpc")'
_DREW = (
    "random or numpy.random drew numbers while the model was traced, and every run would repeat them: pass "
    f"them in, draw them with PyTorch if it trains, {_REMEDY}"
)
_DRAWS = (
    (random, "random"),
    (random, "uniform"),
    *((np.random, name) for name in ("random", "rand", "uniform")),
)
_SEEDS = [
    (each, name) for each in (torch, torch.random, torch.cuda) for name in ("manual_seed", "set_rng_state")
]


def _has_hook(parameter: Any) -> bool:
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return True
    with torch.inference_mode(False):
        return parameter.requires_grad and has_hook(torch.autograd.graph.get_gradient_edge(parameter).node)


def refuse_hooks(model: Any) -> None:
    """Before the trace, which puts fake tensors in place of the parameters."""
    for name, parameter in model.named_parameters():
        if _has_hook(parameter):
            raise Error(f"the parameter {name!r} has a hook on its gradient, which a plan cannot call")
    for path, module in model.named_modules():
        if any(_Module._get_backward_hooks(module)) or _Module._get_backward_pre_hooks(module):
            raise Error(
                f"{f'the module {path!r}' if path else 'the model'} has a backward hook, which a plan cannot "
                f"call: remove it, {_REMEDY}"
            )


def _switches_parameter(function: Any, arguments: Any, keywords: Any) -> bool:
    is_setter = getattr(function, "__self__", None) is torch.Tensor.requires_grad and len(arguments) > 1
    if not is_setter and function is not torch.Tensor.requires_grad_:
        return False
    x, wanted = arguments[0], arguments[1] if len(arguments) > 1 else keywords.get("requires_grad", True)
    return isinstance(x, torch.nn.Parameter) and x.requires_grad != wanted


class _PlainAutograd(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
            raise Error(
                f"the model puts a hook on a gradient, which a plan cannot call: remove it, {_REMEDY}"
            )
        if function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise Error(
                "the model takes gradients inside its forward pass, which a plan cannot differentiate again"
            )
        if _switches_parameter(function, arguments, keywords or {}):
            raise Error(
                "the model changes a parameter's requires_grad inside its forward pass: set it beforehand, "
                f"compute with parameter.detach(), {_REMEDY}"
            )
        return function(*arguments, **keywords or {})


def _refusing_packers() -> Any:
    """Hooks that pack the saved tensors may round them. PyTorch's own, as of a checkpoint, do not."""
    thread, enter = threading.get_ident(), saved_tensors_hooks.__enter__

    def checked(hooks: Any) -> None:
        is_pytorchs = getattr(hooks.pack_hook, "__module__", "").startswith("torch.")
        if threading.get_ident() == thread and not is_pytorchs:
            raise Error("the model has hooks on its saved tensors, which a plan cannot call: remove them")
        enter(hooks)

    return mock.patch.object(saved_tensors_hooks, "__enter__", checked)


def generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def refusing(model: Any) -> Iterator[None]:
    """Around a call of the model. It does nothing unless the call trains parameters."""
    if not (torch.is_grad_enabled() and isinstance(model, torch.nn.Module) and list(model.parameters())):
        yield
        return
    states = generator_states()
    with _PlainAutograd(), _refusing_packers():
        yield
    if generator_states() != states:
        raise Error(_DREW)


@contextlib.contextmanager
def noting_unseeded() -> Iterator[set[int]]:
    """Collects the threads that make a generator of Python's or NumPy's without a seed."""
    threads, seed, bits = set(), random.Random.seed, vars(np.random.bit_generator)["randbits"]

    def noted_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            threads.add(threading.get_ident())
        seed(generator, a, version)

    def noted_bits(count: int) -> Any:
        threads.add(threading.get_ident())
        return bits(count)

    with (
        mock.patch.object(random.Random, "seed", noted_seed),
        mock.patch.object(np.random.bit_generator, "randbits", noted_bits),
    ):
        yield threads


@contextlib.contextmanager
def hiding_draws() -> Iterator[None]:
    """Around a call at inference. LayerDrop, for one, draws in either mode but looks only in training."""
    thread, states = threading.get_ident(), generator_states()

    def hidden(draw: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, **named: (
            Unreadable() if threading.get_ident() == thread else draw(*given, **named)
        )

    with contextlib.ExitStack() as stack, noting_unseeded() as unseeded:
        for module, name in _DRAWS:
            stack.enter_context(mock.patch.object(module, name, hidden(getattr(module, name))))
        try:
            yield
        except Exception as error:
            raise Error(_DREW) from error
    if generator_states() != states or thread in unseeded:
        raise Error(_DREW)


@contextlib.contextmanager
def noting_seeds(note: Callable[[], None]) -> Iterator[None]:
    """In this thread `note` is called with whatever sets the state of PyTorch's generators."""
    thread = threading.get_ident()

    def noted(seed: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **named: Any) -> Any:
            if threading.get_ident() == thread:
                note()
            return seed(*given, **named)

        return call

    with contextlib.ExitStack() as stack:
        for module, name in _SEEDS:
            stack.enter_context(mock.patch.object(module, name, noted(getattr(module, name))))
        yield


def n_draws(program: Any) -> int:
    def draws(node: Any) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            return False
        named = _schemas.by_name(node.target, node.args, node.kwargs)
        return all(named.get(key, True) for key in ("train", "training", "p", "dropout", "dropout_p"))

    parts = (each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    return sum(draws(node) for part in parts for node in part.graph.nodes)


def refuse_seeded_draws(program: Any) -> None:
    """Of a model that sets a generator's state."""
    if n_draws(program):
        raise Error(
            "the model seeds or restores PyTorch's generator, which a plan's draws do not follow: draw those "
            "numbers once, and keep them in a buffer"
        )
