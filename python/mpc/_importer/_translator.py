"""Translates one operator: by its rule, or else by running its decomposition on fake tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from . import _schemas
from ._memory import Cell
from ._rules import DECOMPOSITIONS, RULES, Call, Unsupported, aten
from ._syntax import DTYPES, Expression, Value, Weight, net, stored

# A decomposition may call its own operator with simpler arguments. Deeper than this, it is going in circles.
_MAX_RECURSION = 3
# The arguments whose values are checked at run time.
_INDICES = ("index", "indices", "target")
# Their results are constant wherever they have a derivative.
_FLAT = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign, aten.sgn, aten.angle, aten.fill, aten.zero}
# Views that keep the elements' order, or do nothing.
_RESHAPES = {aten.view, aten.reshape, aten.view_as, aten.reshape_as, aten.flatten, aten.unflatten}
_RESHAPES |= {aten.contiguous, aten.to, aten.alias, aten._reshape_alias}


def tensors_in(tree: Any) -> list[Any]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def cells_in(tree: Any) -> list[Cell]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Cell)]


def _read(tree: Any) -> Any:
    return pytree.tree_map_only(Cell, Cell.read, tree)


def _is_empty(tensor: Any) -> bool:
    return any(statically_known_true(size == 0) for size in tensor.shape)


def _straight_through(old: Value, new: Value) -> Expression:
    """The new values, with the old ones' gradient: a write that autograd does not see."""
    if not old.dtype.is_floating_point or old.weight:
        return new
    return net.detach(new) + net.where(net.abs(old) < torch.inf, old - net.detach(old), 0)


def _has_zero_gradient(operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether PyTorch gives the first argument a gradient of zeros, where .net would give it none."""
    if operator.overloadpacket is aten.div:
        return keywords.get("rounding_mode") is not None
    if operator is aten.pow.Tensor_Scalar:
        return bool(arguments[1] == 0)
    return operator.overloadpacket in _FLAT


@dataclass
class _View:
    translator: "Translator"
    operator: Any
    base: Any  # a fake tensor
    rest: Sequence[Any]
    keywords: Mapping[str, Any]
    position: int  # among the operator's results

    def _of(self, base: Any, rest: Sequence[Any]) -> Any:
        return tensors_in(self.operator(base, *rest, **self.keywords))[self.position]

    @functools.cached_property
    def _shares_memory(self) -> bool:
        with self.translator.faking():
            stand_in = functools.partial(self.translator.stand_in, keep_device=True)
            base = stand_in(self.base)
            rest = pytree.tree_map_only(Cell, lambda cell: stand_in(cell.value.meta), self.rest)
            return bool(torch._C._is_alias_of(self._of(base, rest), base))

    def shares_memory(self) -> bool:
        return self._shares_memory

    def take(self, base: Value) -> Value:
        cells = self.translator.record(self.operator, (Cell(base), *self.rest), self.keywords)
        return cells_in(cells)[self.position].value

    def put(self, base: Value, part: Value) -> Value:
        if self.operator.overloadpacket in _RESHAPES:
            return Value(net.reshape(part, base.shape), base.meta)
        if self.operator.overloadpacket is aten.detach:
            return Value(_straight_through(base, part) if self.translator.training else part, base.meta)

        def write(whole: Any, values: Any, *rest: Any) -> Any:
            whole = whole.clone()
            self._of(whole, rest).copy_(values)
            return whole

        # PyTorch's functionalisation knows the inverse of each view. A decomposition has it off.
        arguments = Cell(base), Cell(part), *self.rest
        nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), nothing):
            cell: Cell = self.translator.record(torch.func.functionalize(write), arguments, {}, whole=False)
        return cell.value


class _Recorder(TorchDispatchMode):
    """Translates the operators that a function calls on fake tensors."""

    def __init__(self, translator: "Translator", keep_device: bool) -> None:
        super().__init__()
        self._translator, self._keep_device = translator, keep_device
        self._cells: dict[int, tuple[Any, Cell]] = {}  # by the tensor's id, which the entry keeps in use
        self._tensors: dict[Cell, Any] = {}

    def tensor_of(self, argument: Any) -> Any:
        if isinstance(argument, torch.device) and not self._keep_device:
            return torch.device("cpu")
        if isinstance(argument, Cell) and argument not in self._tensors:
            tensor = self._tensors[argument] = self._translator.stand_in(
                argument.value.meta, self._keep_device
            )
            self._cells[id(tensor)] = tensor, argument
        return self._tensors[argument] if isinstance(argument, Cell) else argument

    def cell_of(self, tensor: Any) -> Cell:
        if id(tensor) in self._cells:
            return self._cells[id(tensor)][1]
        if isinstance(tensor, FakeTensor):
            raise Unsupported("its decomposition uses a tensor of unknown origin")
        return Cell(Value(stored(Weight("", tensor, "constant")), tensor))

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if torch.Tag.inplace_view in operator.tags:  # the cell keeps a tensor of the old shape
            cell = self.cell_of(arguments[0])
            cell.value = Value(cell.read(), self._translator.stand_in(cell.value.meta))
        result = operator(*arguments, **keywords)
        if torch.Tag.data_dependent_output in operator.tags:
            raise Unsupported("it reads a tensor's values while it is traced")
        if tensors := tensors_in(result):
            arguments, keywords = pytree.tree_map_only(torch.Tensor, self.cell_of, (arguments, keywords))
            with unset_fake_temporarily():
                cells = self._translator.apply(operator, arguments, keywords, result)
            self._cells.update({id(x): (x, cell) for x, cell in zip(tensors, cells_in(cells), strict=True)})
        return result


class Translator:
    def __init__(self, training: bool, shape_env: Any = None) -> None:
        self.training = training
        self.has_gradients = True  # false in a block under no_grad
        self.path = ""  # of the module that is running
        self.taken: Expression | None = None  # in a branch of a cond, whether it is the one
        self.effects: list[Expression] = []  # the layers that update their own statistics
        self.assertions: list[tuple[Expression, str]] = []  # what a run must meet, each with its message
        self.weights: dict[str, Value] = {}
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env)
        self._decomposing: list[Any] = []

    @contextlib.contextmanager
    def faking(self, whole: bool = True) -> Iterator[None]:
        """In inference mode, composite operators such as linear are dispatched whole. Many of PyTorch's
        operators take symbolic sizes only in their Python form."""
        shape_env = self._fake_mode.shape_env
        symbolic = (
            enable_python_dispatcher if shape_env and shape_env.var_to_range else contextlib.nullcontext
        )
        with torch.inference_mode(whole), torch.no_grad(), self._fake_mode, symbolic():
            yield

    def stand_in(self, like: Any, keep_device: bool = False) -> Any:
        """On the CPU, so that a decomposition does not depend on where the model is."""
        device = like.device if keep_device else "cpu"
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    def record(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        *,
        whole: bool = True,
        autocast: Mapping[str, Any] | None = None,
    ) -> Any:
        """Calls a function of tensors on cells. `autocast` has the type for each kind of device."""
        recorder = _Recorder(self, keep_device=bool(autocast))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.faking(whole))
            arguments, keywords = pytree.tree_map(recorder.tensor_of, (tuple(arguments), dict(keywords)))
            for kind, dtype in (autocast or {}).items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.enter_context(recorder)
            result = function(*arguments, **keywords)
        return pytree.tree_map_only(torch.Tensor, recorder.cell_of, result)

    def apply(self, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any) -> Any:
        """The cells of an operator's results, which `result` describes. Raises Unsupported."""
        for tensor in tensors_in(result):
            if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
                raise Unsupported(f"mpc has no {tensor.layout if tensor.dtype in DTYPES else tensor.dtype}")
            if free_unbacked_symbols(list(tensor.shape)):
                raise Unsupported("the shape of its result depends on the data")
        if _schemas.written(operator) and (functional := _schemas.functional_form(operator)):
            return self._write(operator, functional, arguments, keywords)
        if not _schemas.written(operator) and all(map(_is_empty, tensors_in(result))):
            return self.cells(result, [net.zeros(list(x.shape), x.dtype) for x in tensors_in(result)])
        cells = self._by_rule(operator, arguments, keywords, result)
        cells = self._decompose(operator, arguments, keywords) if cells is NotImplemented else cells
        if self.training and self.has_gradients and _has_zero_gradient(operator, arguments, keywords):
            return self._depending_on(arguments[0], cells, result)
        return cells

    def _depending_on(self, operand: Any, cell: Cell, result: Any) -> Any:
        """The same values. An optimizer decays a parameter whose gradient is zero, but not one without."""
        if not (isinstance(operand, Cell) and operand.value.dtype.is_floating_point):
            return cell
        never = net.zeros([], torch.bool)
        return self.cells(result, [net.where(never, net.cast(operand.read(), result.dtype), cell.read())])

    def cells(self, result: Any, expressions: Sequence[Expression]) -> Any:
        values = iter(self._values(result, expressions))
        return pytree.tree_map_only(torch.Tensor, lambda _: Cell(next(values)), result)

    def _values(self, result: Any, expressions: Sequence[Expression | None]) -> list[Value]:
        values = []
        for like, given in zip(tensors_in(result), expressions, strict=True):
            expression = Expression("missing", "one of its results") if given is None else given
            if self.training and not self.has_gradients and like.is_floating_point():
                expression = net.detach(expression)
            values.append(Value(expression, like))
            self._place(values[-1].source)
        return values

    def _place(self, expression: Expression) -> None:
        """Puts it in the running module, with all that it reads and that is in none yet."""
        pending = [expression] if expression.path is None else list(expression.inputs())
        while pending:
            if (each := pending.pop()).path is None:
                each.path = self.path
                pending += each.inputs()

    def _by_rule(
        self, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any
    ) -> Any:
        if not (translate := RULES.get(operator) or RULES.get(str(operator))):
            return NotImplemented
        named = _read(_schemas.by_name(operator, arguments, keywords))
        if self.taken is not None:
            named |= {key: pytree.tree_map(self._if_taken, named[key]) for key in _INDICES if key in named}
        call, (operands, options) = (
            Call(operator, result, self.training, self.weights),
            _schemas.for_rule(operator, named),
        )
        given = translate(call, *operands, **options)
        if given is NotImplemented:
            return given
        expressions = list(given) if isinstance(given, list | tuple) else [given]
        for index, each in enumerate(expressions):
            if each is None:
                name = f"{_schemas.display_name(operator)}: its result {index} is not supported"
                expressions[index] = Expression("missing", name)
        for argument, new in call.writes:
            cell = next(each for each in cells_in((arguments, keywords)) if each.value is argument)
            cell.write(*self._values(argument.meta, [new]))
        self.effects += [each for each in expressions if call.writes and each.declares]
        if not _schemas.may_be_view(operator):
            return self.cells(result, expressions)
        base, *rest = arguments
        views = (
            Cell(value, base, _View(self, operator, base.value.meta, rest, keywords, position))
            for position, value in enumerate(self._values(result, expressions))
        )
        return pytree.tree_map_only(torch.Tensor, lambda _: next(views), result)

    def _if_taken(self, index: Any) -> Any:
        """Both branches are computed, and an index in the other one must not fail the run."""
        if not isinstance(index, Value) or index.dtype not in (torch.int64, torch.int32):
            return index
        return Value(net.where(self.taken, index, 0), index.meta)

    def _write(
        self, operator: Any, functional: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        named = _schemas.by_name(operator, arguments, keywords)
        keywords = {key: each for key, each in keywords.items() if key not in _schemas.written(operator)}
        required = [each.name for each in functional._schema.arguments if not each.has_default_value()]
        keywords |= {name: named[name] for name in required[len(arguments) :] if name in named}
        results = self.record(functional, arguments, keywords)
        if torch.Tag.inplace_view in operator.tags:  # it changes the tensor's shape, and not its memory
            return results
        targets = cells_in([named[name] for name in _schemas.written(operator)])
        for target, cell in zip(targets, cells_in(results), strict=True):
            old, new = target.read(), cell.read()
            if new is old:
                continue
            if new.dtype != old.dtype:
                new = self.record(lambda x, dtype=old.dtype: x.to(dtype), [cell], {}).value
            if self.training and not self.has_gradients:
                new = Value(_straight_through(old, new), new.meta)
            target.write(Value(new, new.meta if _is_empty(old.meta) else old.meta))  # out= resizes
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _decompose(self, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._decomposing.count(operator) >= _MAX_RECURSION:
            raise Unsupported
        ways = DECOMPOSITIONS.get(operator), operator.decompose, decomposition_table.get(operator)
        arguments = [
            list(each) if isinstance(each, list) else each for each in arguments
        ]  # FX's are immutable
        self._decomposing.append(operator)
        try:
            for way in filter(None, (*ways, getattr(operator, "impl_aten", None))):
                if (cells := self.record(way, arguments, keywords)) is not NotImplemented:
                    return cells
        finally:
            self._decomposing.pop()
        raise Unsupported
