"""What the nodes of a Dynamo graph share and write, as their example values show it."""

import operator
from typing import Any

import torch
from torch._C import _functorch
from torch.fx import Node

from ._layouts import memory_of

_DATA = torch._C._autograd._get_data_attr


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def memory(node: Node) -> int | None:
    value = value_of(node)
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        value = _functorch.get_unwrapped(value)
    return memory_of(value) if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def written_memory(node: Node) -> int | None:
    """An operator that writes in place returns its very operand. So do a few that do nothing."""
    if node.target is operator.setitem:
        return memory(node.all_input_nodes[0])
    return memory(node) if any(value_of(each) is value_of(node) for each in node.all_input_nodes) else None


def read_data_as_detach(module: Any) -> None:
    """The two differ only in whether autograd notices a write."""
    reads = module.graph.find_nodes(op="call_function", target=_DATA)
    written = set(map(written_memory, module.graph.nodes)) if reads else set()
    for node in reads:
        if memory(node) not in written:
            node.target = torch.detach
    if reads:
        module.recompile()


def hidden_writes(nodes: list[Node]) -> list[Node]:
    """Each `.data` that `read_data_as_detach` has left, and the writes to its memory."""
    hidden = {memory(node) for node in nodes if node.target is _DATA} - {None}
    return [node for node in nodes if node.target is _DATA or (hidden and written_memory(node) in hidden)]
