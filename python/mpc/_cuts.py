"""Where a graph that trains must be cut, so that autograd sees each output's whole gradient.

A plan is one node for autograd. If it made both features and the logits from them, a hook, `retain_grad` or
`torch.autograd.grad` on the features would miss what comes back from the logits.
"""

import operator
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ._aliases import memory, value_of, written_memory


def _is_differentiable(node: Node) -> bool:
    leaves = tree_leaves(value_of(node))
    return node.target is operator.setitem or any(getattr(each, "requires_grad", False) for each in leaves)


def _visible_outputs(module: Any) -> list[Node]:
    """What one of DDP's buckets only hands to the next never reaches the program."""
    outputs: list[Node] = module.graph.output_node().all_input_nodes
    if not getattr(getattr(module, "compile_subgraph_reason", None), "reason", "").startswith("DDPOptimizer"):
        return outputs
    whole = InstructionTranslator.current_tx().output.graph
    memories = set(map(memory, whole.output_node().all_input_nodes))
    return [node for node in outputs if memory(node) in memories]


def find_cuts(module: Any, nodes: list[Node]) -> set[Node]:
    """The nodes that must begin a part. `nodes` are those that compute, in order."""
    places = {node: place for place, node in enumerate(nodes)}
    last_writes = {written_memory(node): place for node, place in places.items()}
    last_reads = {
        memory(each): places[node]
        for node in filter(_is_differentiable, nodes)
        for each in node.all_input_nodes
    }
    cuts = set()
    for output in _visible_outputs(module):
        if output in places and (shared := memory(output)) and _is_differentiable(output):
            place = max(places[output], last_writes.get(shared, 0)) + 1
            while place < len(nodes) and _takes_apart(nodes[place]):
                place += 1
            if last_reads.get(shared, -1) >= place:
                cuts.add(nodes[place])
    return cuts


def _takes_apart(node: Node) -> bool:
    """A part cannot hand on a tuple."""
    return node.target is operator.getitem and isinstance(value_of(node.all_input_nodes[0]), tuple | list)
