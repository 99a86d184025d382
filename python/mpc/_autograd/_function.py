"""The autograd node of a call, and the pool of contexts from which each call takes one."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ._build import Ports
from ._passes import Passes, Signature

_address = torch.Tensor.data_ptr


class Pool:
    """Grows to the number of forward passes that wait for their backward passes at one time."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.idle = [Passes(signature)]
        self._lock = threading.RLock()

    def take(self, addresses: list[int]) -> Passes:
        """Modules of one class share a graph, so it prefers a context that has these weights already."""
        with self._lock:
            found = next((each for each in self.idle if each.addresses == addresses), None)
            if found is None and not self.idle:
                return Passes(self.signature)
            found = found or self.idle[0]
            self.idle.remove(found)
            return found


class _Call:
    """Holds a context from a forward pass until its last backward pass, or until its node dies."""

    passes: Passes | None = None

    def __init__(self, pool: Pool, inputs: Sequence[Any]) -> None:
        self.pool, signature = pool, pool.signature
        self.addresses = list(map(_address, map(inputs.__getitem__, signature.weights)))
        self.saved = [inputs[index] for index in signature.saved]
        self.marks = self._marks()
        self.passes = pool.take(self.addresses)

    def _marks(self) -> list[Any]:
        return [[each._version for each in self.saved], list(map(_address, self.saved))]

    def resume(self) -> Passes:
        if self.passes is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but mpc has freed its saved tensors. "
                "Specify retain_graph=True in the first call."
            )
        if self._marks() != self.marks:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                "operation: a parameter or buffer has changed since mpc's forward pass"
            )
        return self.passes

    def end(self) -> None:
        passes, self.passes, self.saved = self.passes, None, []
        if passes is not None:
            self.pool.idle.append(passes)

    __del__ = end


class MpcFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pool: Pool, ports: Ports, inputs: Sequence[Any], *_: Any) -> tuple[Any, ...]:
        """Autograd spends time on each tensor argument, so only the `differentiated` inputs follow again."""
        signature = pool.signature
        call = ctx.call = _Call(pool, inputs)
        assert call.passes is not None
        outputs = call.passes.forward(ports, inputs, call.addresses)
        if signature.updated:
            torch.autograd.graph.increment_version([inputs[index] for index in signature.updated])
        differentiable = signature.built.differentiable
        if not any(differentiable):  # no backward pass will report them
            call.passes.wait_for_checks()
        plain = zip(outputs, signature.returned, strict=True)
        ctx.mark_non_differentiable(*(output for output, index in plain if not differentiable[index]))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        """Dynamo would trace it, when a compiled function calls `backward()`."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "mpc's backward pass cannot be differentiated, as create_graph=True asks: "
                "call the module itself there, not the one from torch.compile"
            )
        gradients = ctx.call.resume().backward(incoming)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call.end()
        return (None, None, None, *map(gradients.get, ctx.call.pool.signature.built.differentiated))
