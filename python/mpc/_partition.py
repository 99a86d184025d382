"""Cuts a Dynamo graph around the operators that mpc lacks, so that only those are left to PyTorch, and
where autograd must see between two outputs.

The parts keep the graph's order, so in-place writes and random draws need no further care here.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils.checkpoint import checkpoint

from ._aliases import hidden_writes, memory, value_of
from ._autograd import has_sparse_gradient, trains
from ._blocks import transformed
from ._cuts import find_cuts
from ._importer import refusal
from ._writes import written_arguments

_AUTOCAST = (torch.amp._enter_autocast, torch.amp._exit_autocast)
_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def _switch_regions(nodes: list[Node]) -> list[list[Node]]:
    """The nodes that switch autocast or gradients, each list from a departure to the return."""
    regions: list[list[Node]] = []
    depth, with_gradients = 0, torch.is_grad_enabled()
    for node in nodes:
        is_outside = not depth and with_gradients == torch.is_grad_enabled()
        if node.target is torch._C._set_grad_enabled:
            with_gradients = bool(node.args[0])
        elif node.target in _AUTOCAST:
            depth += 1 if node.target is _AUTOCAST[0] else -1
        else:
            continue
        regions += [[]] * is_outside
        regions[-1].append(node)
    if depth or with_gradients != torch.is_grad_enabled():  # the code after the graph depends on it
        regions[-1].append(nodes[-1].next)
    return regions


def _reads_float(node: Node) -> bool:
    """Dynamo passes a Python float that may change as a tensor, and reads it back."""
    source = node.all_input_nodes[0].meta.get("grapharg") if node.target == "item" else None
    return getattr(source, "pass_arg_as_tensor", False)


def _in_branches(cond: Any) -> list[Node]:
    branches = (cond.graph.owning_module.get_submodule(each.target) for each in cond.args[1:3])
    return [node for branch in branches for node in branch.graph.nodes]


def _reason(node: Node, training: bool) -> str | None:
    """The importer takes some nodes only within their graph."""
    if _reads_float(node) or node.target in (*_AUTOCAST, torch._C._set_grad_enabled):
        return None
    if getattr(node.target, "__module__", None) == "torch.nn.attention":  # sdpa_kernel's, which only chooses
        return None
    if node.target is torch.ops.higher_order.cond:
        return next(iter(_reasons(_in_branches(node), training).values()), None)
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return str(node.target.name())
    if has_sparse_gradient(node):
        return "a sparse gradient"
    return refusal(node, training=training)


def _reasons(nodes: list[Node], training: bool) -> dict[Node, str]:
    known = dict.fromkeys(transformed(nodes), "a transform of torch.func")
    return {node: reason for node in nodes if (reason := known.get(node) or _reason(node, training))}


def _is_uninitialised(node: Node) -> bool:
    return str(getattr(node.target, "__name__", node.target)).startswith(("empty", "new_empty"))


def _is_plain(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor | torch.SymInt | torch.SymFloat | int)


def _is_setting(node: Node) -> bool:
    """As of `sdpa_kernel`. A plan ignores it, so PyTorch must run its counterpart too."""
    is_known = node.target in (*_AUTOCAST, torch._C._set_grad_enabled)
    return not is_known and all(value_of(each) is None for each in (node, *node.all_input_nodes))


def _left_to_pytorch(nodes: list[Node], reasons: dict[Node, str], cuts: set[Node]) -> set[Node]:
    """A part takes only tensors and numbers, and leaves autocast and gradients as it found them."""
    left = {*reasons, *filter(_reads_float, nodes), *filter(_is_setting, nodes)}
    left.update([node for node in nodes if _is_uninitialised(node) and not left.isdisjoint(node.users)])
    places = {node: place for place, node in enumerate(nodes)}
    regions = _switch_regions(nodes)

    def is_cut(first: Node, last: Node) -> bool:
        if last not in places:
            return True
        span = nodes[places[first] : places[last] + 1]
        return not (left.isdisjoint(span) and cuts.isdisjoint(span[1:]))

    known = -1
    while len(left) != known:
        known = len(left)
        for region in regions:
            if is_cut(region[0], region[-1]):
                left.update(node for node in region if node in places)
        for node in nodes:
            if node.users and not _is_plain(node):  # a tuple is taken apart where it is made
                users = [user for user in node.users if user in places]
                if node in left:
                    left.update(users)
                elif users and is_cut(node, max(users, key=places.__getitem__)):
                    left.add(node)
    return left


def _extract(nodes: list[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
    """The nodes as a graph, with its arguments and its results."""
    graph, inside = Graph(), set(nodes)
    outside = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
    arguments = [each for each in outside if each.op != "get_attr"]
    # Its sizes may be symbols that no tensor among those has as a size.
    symbols = {x for node in [*arguments, *nodes] if _is_plain(node) for x in free_symbols(value_of(node))}
    arguments += [
        each
        for each in nodes[0].graph.find_nodes(op="placeholder")
        if isinstance(size := value_of(each), torch.SymInt)
        and size.node.expr in symbols
        and each not in outside
    ]
    copies = {each: graph.placeholder(each.name) for each in arguments}
    for each, copy in copies.items():
        copy.meta = dict(each.meta)
    for node in [*(each for each in outside if each.op == "get_attr"), *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(nodes[0].graph.owning_module, graph), arguments, results


def _computes(nodes: list[Node]) -> bool:
    """Whether a part makes a tensor in new memory. If not, it is only views and sizes."""
    outside = {each for node in nodes for each in node.all_input_nodes} - set(nodes)
    return bool(set(map(memory, nodes)) - set(map(memory, outside)) - {None})


def partition(module: Any, compile_part: Callable[[Any], Any], warn: Callable[[str], None]) -> Any:
    """A callable that gives each part to what `compile_part` made of it, and runs the rest in PyTorch."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    training = trains(module)
    reasons = _reasons(nodes, training)
    reasons |= dict.fromkeys(hidden_writes(nodes), "a write through .data")
    cuts = find_cuts(module, nodes) if training else set()
    if not reasons and not cuts:
        return compile_part(module) if _computes(nodes) or written_arguments(module) else module.forward
    if reasons:
        warn("; ".join(dict.fromkeys(reasons.values())))
    left = _left_to_pytorch(nodes, reasons, cuts)
    runs: list[list[Node]] = []
    for node in nodes:
        if not runs or node in cuts or (node in left) != (runs[-1][0] in left):
            runs.append([])
        runs[-1].append(node)
    graph = Graph()
    copies = {}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            copies[node] = graph.node_copy(node)
    for run in runs:
        if run[0] in left or not _computes(run):
            for node in run:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        part, arguments, results = _extract(run)
        call = graph.call_function(_opaque(compile_part(part)), tuple(copies[each] for each in arguments))
        for index, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, index))
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    for node in graph.find_nodes(op="call_function", target=_CHECKPOINT):
        node.target = _checkpointed
    return GraphModule(module, graph).forward


def _checkpointed(body: Any, *arguments: Any, **_: Any) -> Any:
    """Dynamo's operator only marks its body for AOTAutograd, and by itself would keep all activations."""
    context = {"context_fn": function} if (function := body.meta.get("_checkpoint_context_fn")) else {}
    # The others include buffers that the body writes to, as a checkpoint's own arguments must not be.
    tracked = [each for each in arguments if getattr(each, "requires_grad", False)]
    return checkpoint(lambda *_: body(*arguments), *tracked, use_reentrant=False, **context)


def _opaque(compiled: Any) -> Callable[..., Any]:
    """FX wants a function, with a name."""

    def mpc_part(*arguments: Any) -> Any:
        return compiled(*arguments)

    return mpc_part
