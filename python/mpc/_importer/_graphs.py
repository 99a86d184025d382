"""Walks an FX graph: its operators, its blocks under no_grad and autocast, its branches and its numbers."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from . import _complex, _counts, _schemas, _windows
from ._constants import Constants
from ._memory import Cell
from ._rules import Unsupported, aten
from ._syntax import DTYPES, Expression, Value, net, reachable
from ._translator import Translator, cells_in, tensors_in

_higher_order = torch.ops.higher_order
_SYMBOLS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_ARITHMETIC: set[Any] = {
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.floordiv,
    operator.mod,
}
_ARITHMETIC |= {operator.neg, operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
# Beside the pointwise operators, these take a tensor's element for a number.
_TAKE_NUMBERS = {aten.full, aten.full_like, aten.new_full, aten.fill, aten.fill_, aten.scalar_tensor}
_HALVES = (torch.float16, torch.bfloat16)
_DATA_DEPENDENT = "a size or a setting depends on the data"


def _example(node: Any) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", ""))


def _through_end_of_vmap(first: Any, rest: Iterator[Any]) -> list[Any]:
    nodes, depth = [first], 1
    while depth:
        node = next(rest)
        depth += {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}.get(_name(node), 0)
        nodes += [node] if node.op == "call_function" else []
    return nodes


def _returns_operand(operator: Any, traced: Any, result: Any) -> bool:
    """As `x.float()` may. The graph then has the result in place of `x`, so no_grad must not detach it."""
    arguments, keywords = traced
    x = arguments[0] if arguments else None
    if not (isinstance(x, FakeTensor) and isinstance(result, FakeTensor)) or _schemas.written(operator):
        return False
    if len(tensors_in(traced)) > 1 and operator.overloadpacket not in (aten.to, aten.type_as):
        return False
    if x.dtype != result.dtype or not statically_known_true(sym_eq(x.shape, result.shape)):
        return False
    with x.fake_mode, torch.no_grad():
        return operator(*arguments, **keywords) is x


def _describe(target: Any, error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    return _schemas.display_name(target) + (f": {reason}" if reason else "")


def _number(expression: Expression, symbol: Any) -> Cell:
    """A number that is read from a tensor stays a tensor, of Python's width."""
    return Cell(Value(expression, torch.empty((), dtype=_SYMBOLS[type(symbol)], device="meta")))


class Walker:
    """`path_of` gives the module that a node belongs to."""

    def __init__(
        self, translator: Translator, path_of: Callable[[Any], str], constants: Constants | None
    ) -> None:
        self._translator, self._path_of, self._constants = translator, path_of, constants
        self._autocast: dict[str, Any] = {}
        self._places: dict[Expression, Cell] = {}

    def run(self, module: Any, arguments: Sequence[Any]) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder")
        known = dict(zip(placeholders, arguments, strict=True))
        attributes = module.graph.find_nodes(op="get_attr")
        known |= {node: operator.attrgetter(node.target)(module) for node in attributes}
        nodes = iter(module.graph.nodes)
        for node in nodes:
            if _name(node) == "_vmap_increment_nesting":
                self._translator.path = self._path_of(node)
                known |= self._vmap(_through_end_of_vmap(node, nodes), known)
            elif node.op == "call_function":
                self._translator.path = self._path_of(node)
                known[node] = self.node(node, *torch.fx.map_arg((node.args, node.kwargs), known.__getitem__))
        return torch.fx.map_arg(module.graph.output_node().args[0], known.__getitem__)

    def _vmap(self, nodes: Sequence[Any], known: Mapping[Any, Any]) -> dict[Any, Any]:
        """Runs the region, so that PyTorch's batching rules turn it into plain operators."""
        inside = set(nodes)
        sources = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
        results = [node for node in nodes if not inside.issuperset(node.users)]

        def run(*arguments: Any) -> list[Any]:
            values = dict(zip(sources, arguments, strict=True))
            try:
                for node in nodes:
                    given, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*given, **keywords)
            finally:  # a failure must not leave the thread inside of a vmap
                torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
            return [values[node] for node in results]

        try:
            cells = self._translator.record(run, [known[each] for each in sources], {}, whole=False)
        except Exception as error:
            missing = Expression("missing", _describe(torch.vmap, error))
            cells = [Cell(Value(missing, _example(node))) for node in results]
        return dict(zip(results, cells, strict=True))

    def node(self, node: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """What cannot be translated gives "missing" expressions, so that all such are found in one walk."""
        try:
            return self._call(node, arguments, keywords)
        except Exception as error:  # PyTorch's decompositions refuse with exceptions of any kind
            given = [part for cell in cells_in((arguments, keywords)) for part in _complex.real_parts(cell)]
            follows = any(free_unbacked_symbols(x.value.meta) or _complex.was_refused(x) for x in given)
            reason = "" if follows else _describe(node.target, error)  # only the first refusal is named
            missing = Expression("missing", reason, [cell.read() for cell in given])
            missing.path = self._translator.path
        if isinstance(node.target, torch._ops.OpOverload):
            named = _schemas.by_name(node.target, arguments, keywords)
            if written := cells_in([named[name] for name in _schemas.written(node.target)]):
                self._translator.effects.append(missing)
                if all(each.alias_info for each in node.target._schema.returns):
                    return written[0] if len(written) == 1 else written
        result = _example(node)
        if type(result) in _SYMBOLS:
            return _number(missing, result)
        return pytree.tree_map_only(torch.Tensor, lambda like: Cell(Value(missing, like)), result)

    def _call(self, node: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        target, result = node.target, _example(node)
        if target is operator.getitem and not isinstance(arguments[0], Cell):
            return arguments[0][arguments[1]]
        if target is _higher_order.wrap_with_set_grad_enabled:
            return self._with_gradients(*arguments)
        if target is _higher_order.wrap_with_autocast:
            return self._with_autocast(*arguments)
        if target is _higher_order.cond:
            return self._cond(result, *arguments)
        if getattr(target, "overloadpacket", None) is aten._assert_async:
            return self._assert(*arguments, **keywords)
        if target is torch._C._set_grad_enabled:
            self._translator.has_gradients = arguments[0]
        if not tensors_in(result) and not (hasattr(target, "_schema") and _schemas.written(target)):
            return self._compute_number(target, arguments, result)
        if not isinstance(target, torch._ops.OpOverload):
            raise Unsupported
        traced = torch.fx.map_arg((node.args, node.kwargs), _example)
        if (
            self._translator.training
            and not self._translator.has_gradients
            and _returns_operand(target, traced, result)
        ):
            return arguments[0]
        counting = _counts.Counting(self._translator, target, traced, result, self._places)
        if counting.applies((arguments, keywords)):
            return counting.translate(arguments, keywords)
        if target.overloadpacket is aten.narrow and isinstance(arguments[2], Cell):
            return _windows.narrow(self._translator, arguments, result)
        if any(
            type(_example(each)) in _SYMBOLS and free_unbacked_symbols(_example(each))
            for each in node.all_input_nodes
        ) and (torch.Tag.pointwise not in target.tags and target.overloadpacket not in _TAKE_NUMBERS):
            raise Unsupported(_DATA_DEPENDENT)
        if cell := _complex.translate(self._translator, target, arguments, keywords, result):
            return cell
        if self._autocast:
            cells = self._translator.record(target, arguments, keywords, autocast=self._autocast)
        else:
            cells = self._translator.apply(target, arguments, keywords, result)
        given = cells_in((arguments, keywords))
        cells = self._as_traced(cells, result, given)
        if isinstance(cells, Cell) and cells not in given and not self._autocast:
            self._simplify(
                cells, target, *pytree.tree_map_only(Cell, Cell.read, (tuple(arguments), dict(keywords)))
            )
        return cells

    def _assert(self, condition: Cell, assert_msg: str = "an assertion of the model failed") -> None:
        holds, taken = net.cast(condition.read(), torch.bool), self._translator.taken
        self._translator.assertions.append((holds if taken is None else holds | ~taken, assert_msg))

    def _simplify(
        self, cell: Cell, target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        if (
            self._constants is None
            or _schemas.written(target)
            or (simpler := self._constants.simplified(target, arguments, keywords, cell.value)) is None
        ):
            return
        cell.value = self._translator.cells(cell.value.meta, [simpler]).value

    def _as_traced(self, cells: Any, result: Any, given: Sequence[Cell]) -> Any:
        """A decomposition may give other strides than the operator, on which a later view relies."""
        for cell, like in zip(cells_in(cells), tensors_in(result), strict=False):
            if cell not in given and cell.value.meta is not like:
                value = cell.read()
                cell.value = Value(value if value.dtype == like.dtype else net.cast(value, like.dtype), like)
        return cells

    def _compute_number(self, target: Any, arguments: Sequence[Any], result: Any) -> Any:
        """One that follows from the shapes is known already, and an assertion about numbers gives none."""
        if type(result) not in _SYMBOLS or not free_unbacked_symbols(result):
            return result
        if size := _counts.number(target, arguments, result):
            return size
        values = [each.read() if isinstance(each, Cell) else each for each in arguments]
        if target in (aten.item.default, aten._local_scalar_dense.default):
            number = net.cast(net.reshape(values[0], []), _SYMBOLS[type(result)])
            has_gradient = self._translator.training and isinstance(result, torch.SymFloat)
            return _number(net.detach(number) if has_gradient else number, result)
        if target not in _ARITHMETIC:
            raise Unsupported(_DATA_DEPENDENT)
        if isinstance(result, torch.SymFloat):
            values = [net.cast(x, torch.float64) if isinstance(x, Value) else x for x in values]
        return _number(target(*values), result)

    def _with_gradients(self, enabled: bool, body: Any, *arguments: Any) -> Any:
        outside, self._translator.has_gradients = self._translator.has_gradients, enabled
        try:
            return self.run(body, arguments)
        finally:
            self._translator.has_gradients = outside

    def _with_autocast(self, kind: str, dtype: Any, enabled: bool, _: Any, body: Any, *arguments: Any) -> Any:
        outside = self._autocast
        self._autocast = {key: each for key, each in outside.items() if key != kind}
        if enabled:
            self._autocast[kind] = dtype
        try:
            return self.run(body, arguments)
        finally:
            self._autocast = outside

    def _cond(self, result: Any, condition: Any, first: Any, second: Any, operands: Sequence[Any]) -> Any:
        if not isinstance(condition, Cell):
            return self.run(first if condition else second, operands)
        chosen = net.reshape(net.cast(condition.read(), torch.bool), [])
        pairs = zip(
            self._branch(chosen, first, operands), self._branch(~chosen, second, operands), strict=True
        )
        if any(free_unbacked_symbols(each) for each in tensors_in(result)):
            raise Unsupported("its branches give different shapes")
        return self._translator.cells(result, [net.where(chosen, a, b) for a, b in pairs])

    def _branch(self, taken: Expression, body: Any, operands: Sequence[Any]) -> list[Value]:
        def shielded(cell: Cell) -> Cell:
            """From the NaN gradients of a branch that is not taken."""
            x = cell.read()
            return (
                Cell(Value(net.where(taken, x, net.detach(x)), x.meta)) if x.dtype.is_floating_point else cell
            )

        outside = self._translator.taken
        self._translator.taken = taken if outside is None else outside & taken
        try:
            given = pytree.tree_map_only(Cell, shielded, operands) if self._translator.training else operands
            return [cell.read() for cell in cells_in(self.run(body, given))]
        finally:
            self._translator.taken = outside


def refusals(roots: Sequence[Expression]) -> dict[str, list[str]]:
    """Each reason why the roots cannot be computed, with the modules where it arises."""
    places: dict[str, list[str]] = {}
    for expression in reachable(roots):
        if expression.form == "missing" and expression.name:
            places.setdefault(expression.name, []).append(expression.path or "")
    return places


def refusal(node: Any, *, training: bool = True) -> str | None:
    """Why one node of an ATen graph or of dynamo's cannot be translated, or None if it can.

    Under autocast its operands may mix 16 bits with 32, which the operator by itself would refuse.
    """
    reason = _refusal(node, _example, training)
    dtypes = {each.dtype for each in tensors_in([_example(each) for each in node.all_input_nodes])}
    is_mixed = torch.float32 in dtypes and not dtypes.isdisjoint(_HALVES)
    return _refusal(node, _widened_example, training) if reason and is_mixed else reason


def _widened_example(node: Any) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x, _example(node)
    )


def _refusal(node: Any, example: Callable[[Any], Any], training: bool) -> str | None:
    if node.op not in ("call_function", "call_method"):
        return "it calls a module" if node.op == "call_module" else None
    arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), example)
    examples = tensors_in((arguments, keywords))
    if unknown := [each.dtype for each in examples if each.dtype not in DTYPES]:
        return f"{_schemas.display_name(node.target)}: mpc has no {unknown[0]}"
    function = node.target
    if node.op == "call_method":
        function = lambda x, *rest, **named: getattr(x, node.target)(*rest, **named)  # noqa: E731
    mode = torch._guards.detect_fake_mode([*examples, *tensors_in(_example(node))])
    translator = Translator(training, mode and mode.shape_env)
    given = pytree.tree_map_only(
        torch.Tensor, lambda x: Cell(Value(Expression("input", ""), x)), (arguments, keywords)
    )
    try:
        # What a rule assumes of a size here must not make Dynamo trace again.
        with mode.shape_env.suppress_guards() if mode and mode.shape_env else contextlib.nullcontext():
            cells = translator.record(function, *given)
    except Exception as error:
        return _describe(node.target, error)
    if isinstance(cells, list | tuple) and all(user.target is operator.getitem for user in node.users):
        cells = [cells[user.args[1]] for user in node.users if user.users]
    return next(iter(refusals([cell.read() for cell in cells_in(cells)])), None)
