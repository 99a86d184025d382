"""A plan's forward and backward pass in one context, which keeps the saved tensors between them."""

from collections.abc import Collection, Sequence
from ctypes import byref, c_int64, c_void_p
from typing import Any

import torch

from .._context import Context
from .._runtime import LOAN_ALIGNMENT, encode
from ._build import Built, Port, Ports
from ._gradients import GradientBlock

FORWARD, BACKWARD = b"forward", b"backward"
_KEY, _UNUSED = b"random.key", b".unused"
# Lending records the CUDA graphs again. Weights that have moved more often than this are copied instead.
_MOST_LOANS = 4


class Signature:
    """What each input and output of the plan is for. Lists hold indices into the inputs or the outputs."""

    def __init__(self, built: Built, weights: Collection[int], has_ranges: bool) -> None:
        entries, inputs = built.plan.entries, built.inputs
        takes = {encode(info.name) for info in entries["backward"].inputs}
        gives = {encode(info.name) for info in entries["backward"].outputs}
        self.built, self.has_ranges = built, has_ranges
        self.is_random = any(encode(info.name) == _KEY for info in entries["forward"].inputs)
        self.has_checks = entries["forward"]._has_checks
        self.weights = [i for i, position in enumerate(built.positions) if position in weights]
        self.data = [i for i, position in enumerate(built.positions) if position not in weights]
        self.reread = takes & {_KEY, *(port.name for port in inputs)}
        self.updated = {
            i: output
            for i, output in built.written.items()
            if i in self.weights and not built.differentiable[output]
        }
        self.returned = [i for i in range(len(built.outputs)) if i not in self.updated.values()]
        # The backward pass needs the old value of a weight that is both read again and written.
        self.copied = {i for i in self.weights if i in built.written and inputs[i].name in self.reread}
        self.saved = [i for i in self.weights if inputs[i].name in self.reread and i not in self.copied]
        outputs = {i: built.outputs[i].gradient().name for i in self.returned}
        self.incoming = [(place, i, outputs[i]) for place, i in enumerate(outputs) if outputs[i] in takes]
        # Each of these flags names some outputs, and says that none of them has a gradient.
        places = {built.outputs[index].name: place for place, index in enumerate(self.returned)}
        self.flags = {
            name: [places[each] for each in name.removesuffix(_UNUSED).split(b",") if each in places]
            for name in takes
            if name.endswith(_UNUSED)
        }
        self.truths = [torch.tensor(each, device=built.device) for each in (False, True) if self.flags]
        gradients = {i: port.gradient() for i, port in enumerate(inputs) if port.gradient().name in gives}
        self.weight_gradients = {i: gradients[i] for i in self.weights if i in gradients}
        self.data_gradients = {i: gradients[i].name for i in self.data if i in gradients}


class Passes:
    def __init__(self, signature: Signature) -> None:
        model = signature.built.plan._context
        self._signature, self._device = signature, signature.built.device
        self._context = Context(model.api, model.plan, model.gpu, [])
        self._api, self._on_host = model.api, model.gpu is None
        self._has_stream = self._device.type == "cuda"
        self._shares_memory = self._on_host or self._has_stream
        self._block: GradientBlock | None = None
        self._copies_gradients = False
        self._lent: set[bytes] = set()
        self._n_loans = 0
        self._rereads_are_bound = False
        self._ports = Ports(signature.built.inputs, signature.built.outputs)  # of the latest forward pass
        self._is_shaped = False
        self.addresses: list[int] | None = None  # of the weights, as they are bound

    def _lend(self, handle: Any, port: Port, address: int) -> bool:
        if not (self._shares_memory and (self._on_host or address % LOAN_ALIGNMENT == 0)):
            return False
        self._api.mpc_lend_buffer(handle, port.name, address, port.size)
        return True

    def _bind_weights(self, handle: Any, addresses: list[int]) -> None:
        signature, api = self._signature, self._api
        self.addresses, self._n_loans = None, self._n_loans + 1
        for index, address in zip(signature.weights, addresses, strict=True):
            port = signature.built.inputs[index]
            may_lend = self._n_loans <= _MOST_LOANS and index not in signature.copied
            if may_lend and self._lend(handle, port, address):
                self._lent.add(port.name)
            else:
                if port.name in self._lent:
                    self._lent.remove(port.name)
                    api.mpc_lend_buffer(handle, port.name, None, 0)
                api.mpc_set_input(handle, port.name, address, port.size)
            if index in signature.updated:
                api.mpc_set_output(
                    handle, signature.built.outputs[signature.updated[index]].name, address, port.size
                )
        self.addresses, self._rereads_are_bound = addresses, False

    def _run(self, handle: Any) -> None:
        if self._has_stream:
            self._api.mpc_enqueue(handle, torch._C._cuda_getCurrentRawStream(self._device.index))
        else:
            self._api.mpc_run(handle)

    def _conform(self, tensor: Any, port: Port) -> Any:
        if tensor.stride() == port.strides and tensor.device == self._device and not tensor.is_neg():
            return tensor
        return port.empty(self._device).copy_(tensor)

    def _set_shapes(self, handle: Any, ports: Ports) -> None:
        self._is_shaped = self._rereads_are_bound = False
        for port in map(ports.inputs.__getitem__, self._signature.data):
            shape = [port.shape[axis] for axis in port.order]
            self._api.mpc_set_input_shape(handle, port.name, (c_int64 * len(shape))(*shape), len(shape))
        self._ports, self._is_shaped = ports, True

    def forward(self, ports: Ports, inputs: Sequence[Any], addresses: list[int]) -> list[Any]:
        signature, api = self._signature, self._api
        handle = self._context.select(FORWARD)
        if signature.has_ranges and not (self._is_shaped and ports is self._ports):
            self._set_shapes(handle, ports)
        if addresses != self.addresses:
            self._bind_weights(handle, addresses)
        alive = []  # until the run is queued; PyTorch's allocator keeps the stream's order after that
        for index in signature.data:
            port = ports.inputs[index]
            alive.append(self._conform(inputs[index], port))
            api.mpc_set_input(handle, port.name, alive[-1].data_ptr(), port.size)
        if signature.is_random:
            alive.append(torch.randint(1 << 62, (), device=self._device))
            api.mpc_set_input(handle, _KEY, alive[-1].data_ptr(), alive[-1].nbytes)
        outputs = []
        for index in signature.returned:
            port = ports.outputs[index]
            outputs.append(port.empty(self._device))
            api.mpc_set_output(handle, port.name, outputs[-1].data_ptr(), port.size)
        self._run(handle)
        return outputs

    def _bind_rereads(self, handle: Any) -> None:
        """The forward pass has left its copies where the backward pass looks for them."""
        sizes = {port.name: port.size for port in self._ports.inputs} | {_KEY: 8}
        own = c_void_p()
        for name in self._signature.reread - self._lent:
            self._api.mpc_input_buffer(handle, name, byref(own))
            self._api.mpc_set_input(handle, name, own, sizes[name])
        self._rereads_are_bound = True

    def _free_block(self, handle: Any) -> GradientBlock:
        """Once the caller is seen to keep gradients from pass to pass, it gets copies of a private block."""
        if self._block is None or (not self._copies_gradients and self._block.is_held()):
            ports = list(self._signature.weight_gradients.values())
            block = GradientBlock(ports, self._device)
            for port, address in zip(ports, block.addresses, strict=True):
                if not self._lend(handle, port, address):
                    self._api.mpc_set_output(handle, port.name, address, port.size)
            self._copies_gradients, self._block = self._block is not None, block
        return self._block

    def wait_for_checks(self) -> None:
        if self._signature.has_checks and self._has_stream:
            self._api.mpc_wait(self._context.ready())

    def backward(self, incoming: Sequence[Any]) -> dict[int, Any]:
        """The gradients by input. An output that the loss does not use has None in `incoming`."""
        signature, api = self._signature, self._api
        handle = self._context.select(BACKWARD)
        if not self._rereads_are_bound:
            self._bind_rereads(handle)
        alive = []
        for place, index, name in signature.incoming:
            port, given = self._ports.outputs[index], incoming[place]
            alive.append(port.empty(self._device).zero_() if given is None else self._conform(given, port))
            api.mpc_set_input(handle, name, alive[-1].data_ptr(), port.size)
        for name, places in signature.flags.items():
            is_unused = all(incoming[place] is None for place in places)
            api.mpc_set_input(handle, name, signature.truths[is_unused].data_ptr(), 1)
        gradients = {}
        for index, name in signature.data_gradients.items():
            port = self._ports.inputs[index]
            gradients[index] = port.empty(self._device)
            api.mpc_set_output(handle, name, gradients[index].data_ptr(), port.size)
        block = self._free_block(handle)
        self.wait_for_checks()  # so that no gradient comes of a bad batch
        self._run(handle)
        found = block.copy() if self._copies_gradients else block.share()
        gradients.update(zip(signature.weight_gradients, found, strict=True))
        used = (i for i, given in zip(signature.returned, incoming, strict=True) if given is not None)
        reached: set[int] = set().union(*map(signature.built.sources.__getitem__, used))
        # An optimizer skips a parameter without a gradient, but decays one whose gradient is zero.
        for index in reached.difference(gradients):  # as through `sign` or `round`
            gradients[index] = self._ports.inputs[index].empty(self._device).zero_()
        return {index: gradients[index] for index in reached}
