"""Chooses the ranges of sizes for which a Dynamo graph with symbolic sizes is compiled.

Dynamo gives no largest size, and a plan that follows its weights has one program, which costs what its
largest sizes do. So the plans come one at a time, each for the sizes up to some powers of two: its span.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import sympy
import torch

from ._aliases import value_of
from ._context import log
from ._importer import Axis, Family, Translation, evaluate, symbol
from ._layouts import is_dense, memory_order
from ._native import Error

Place = tuple[int, int]  # an argument's position and its axis. A number has the axis 0.
Form = tuple[Any, ...]  # `form_of` each argument, or None where that does not matter
Result = TypeVar("Result")

# Padding is taken to be free while no tensor has more elements than this, or than 1/8 of the largest weight.
_SMALL = 1 << 20
# While it is, a span goes to four times the size, and at least to this.
_ROOMY = 64
# Beyond this many spans, a call takes any that fits, however much it is padded.
_MOST_SPANS = 4
_LARGEST_NUMBER = 1 << 16
_MOST_FORMS = 4096  # whose answers are kept


class TensorForm(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any
    requires_grad: bool


def form_of(argument: Any) -> Any:
    """What a plan for one shape fixes about an input."""
    if not isinstance(argument, torch.Tensor):
        return argument
    return TensorForm(
        argument.shape, argument.stride(), argument.dtype, argument.device, argument.requires_grad
    )


def _shape(entry: Any) -> Sequence[Any]:
    """Of a tensor or its form. A number counts as the size of one axis."""
    return entry.shape if hasattr(entry, "shape") else [entry]


def _expression(size: Any) -> Any:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Sizing:
    """Gives the symbolic numbers of a graph's example values the values that they have in some call."""

    def __init__(self, graph: Any) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.examples = [value_of(node) for node in placeholders]
        self.used = {position for position, node in enumerate(placeholders) if node.users}
        self.sizes: dict[Place, Any] = {}
        self._strides: dict[Place, Any] = {}
        for position, example in enumerate(self.examples):
            strides = example.stride() if isinstance(example, torch.Tensor) else ()
            for table, numbers in ((self.sizes, _shape(example)), (self._strides, strides)):
                table |= {(position, i): _expression(x) for i, x in enumerate(numbers) if _is_symbolic(x)}

    def of(self, form: Form) -> Callable[[Any], Any]:
        # An axis of size 1 may have any stride, so only those count that are symbols of their own.
        known = {x: form[i].strides[axis] for (i, axis), x in self._strides.items() if x.is_Symbol}
        known |= {x: _shape(form[i])[axis] for (i, axis), x in self.sizes.items()}
        given = {expression: sympy.Integer(value) for expression, value in known.items()}

        def value(number: Any) -> Any:
            if not hasattr(number, "node"):
                return number
            if (expression := number.node.expr) not in known:
                if (result := expression.xreplace(given)).free_symbols:
                    raise Error(f"the size {expression} does not follow from its inputs")
                known[expression] = evaluate(result, {})
            return number.node.pytype(known[expression])

        return value


class Span:
    """The shapes that one plan takes. `axes` has a param's name and the largest size for each place."""

    def __init__(
        self, sizing: Sizing, axes: Mapping[Place, tuple[str, int]], form: Form, work: float
    ) -> None:
        self.sizing, self.axes, self.work = sizing, dict(axes), work
        self._form = form
        self._family: Family | None = None
        self._orders: dict[int, Sequence[int]] = {}
        tensors = {x: place for place, x in sizing.sizes.items() if isinstance(form[place[0]], TensorForm)}
        numbers = {i: x for (i, _), x in sizing.sizes.items() if not isinstance(form[i], TensorForm)}
        # Each number that may change is read from a tensor's shape, for which one is made up if need be.
        self._stand_ins = [i for i in numbers if (i, 0) in axes]
        self._reads = {i: tensors[x] for i, x in numbers.items() if x in tensors}
        self._reads |= {i: (i, 0) for i in self._stand_ins}
        self._device = next((each.device for each in form if isinstance(each, TensorForm)), "cpu")

    @property
    def is_compiled(self) -> bool:
        return self._family is not None

    def with_stand_ins(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._stand_ins:
            arguments = list(arguments)
            for position in self._stand_ins:
                arguments[position] = torch.zeros(arguments[position], dtype=torch.uint8, device=self._device)
        return arguments

    def with_numbers(self, arguments: Sequence[Any]) -> list[Any]:
        """The way back, while the graph is traced."""
        numbers = {position: arguments[i].shape[axis] for position, (i, axis) in self._reads.items()}
        return [numbers.get(position, each) for position, each in enumerate(arguments)]

    def axes_of(self, orders: Mapping[int, Sequence[int]]) -> list[Axis]:
        """For the importer. `orders` has the positions of its inputs, each with the order of its axes."""
        self._orders = dict(orders)
        return [
            Axis(*self._traced(x), symbol(name), "auto", high=high) for x, (name, high) in self.axes.items()
        ]

    def _traced(self, place: Place) -> Place:
        position, axis = place
        return list(self._orders).index(position), self._orders[position].index(axis)

    def resizer(self, resize: Callable[[Callable[[Any], Any]], Result]) -> Callable[[Form], Result]:
        """Calls `resize` once for each form, with a function that gives the values of symbolic numbers."""
        sizing = self.sizing
        return functools.lru_cache(_MOST_FORMS)(lambda form: resize(sizing.of(form)))

    def adopt(self, translation: Translation) -> dict[str, Any]:
        """Narrows it to what the trace holds for. Returns the compiler's options."""
        family, known = translation.family, self._family
        if not translation.settings() or (
            known and (known.sizes, known.ranges) != (family.sizes, family.ranges)
        ):
            raise Error("its trace holds for no other sizes")
        self._family = family
        self.axes = {place: x for place, x in self.axes.items() if self._traced(place) in family.sizes}
        return {"set": translation.settings(), "buckets": 1}

    def _outline(self, form: Form) -> list[Any]:
        """All that must not change."""
        outline: list[Any] = []
        for i, entry in enumerate(form):
            sizes = [None if (i, axis) in self.axes else size for axis, size in enumerate(_shape(entry))]
            if isinstance(entry, TensorForm):
                like = torch.empty_strided(entry.shape, entry.strides, device="meta")
                outline.append((sizes, is_dense(like), memory_order(like), entry[2:]))
            elif i in self._stand_ins or (i in self.sizing.used and i not in self._reads):
                outline.append(sizes)
        return outline

    def takes(self, form: Form) -> bool:
        shapes = [
            [_shape(form[i])[axis] for axis in order] if form[i] is not None else ()
            for i, order in self._orders.items()
        ]
        return bool(self._family and self._family.takes(shapes)) and self._outline(form) == self._outline(
            self._form
        )


class Spans:
    """Of one graph. `weights` are the positions of the arguments whose forms Dynamo keeps as they are."""

    def __init__(self, graph: Any, weights: Collection[int]) -> None:
        self._sizing = sizing = Sizing(graph)
        self._others = [i for i in range(len(sizing.examples)) if i not in weights]
        self._blank = [None] * len(sizing.examples)
        axes = {place: x for place, x in sizing.sizes.items() if torch.is_tensor(sizing.examples[place[0]])}
        numbers = {x: place for place, x in sizing.sizes.items() if place[0] in sizing.used}
        self._sizes = axes | {place: x for x, place in numbers.items() if x not in axes.values()}
        self._history: dict[Place, tuple[int, ...]] = dict.fromkeys(self._sizes, ())
        # Without dynamic=True, Dynamo makes a size symbolic only when it has changed or is marked.
        self._all_vary = torch._dynamo.config.assume_static_by_default
        tensors = [value_of(node) for node in graph.graph.nodes if torch.is_tensor(value_of(node))]
        self._counts = {
            sympy.Mul(*map(_expression, x.shape)) for x in tensors if any(map(_is_symbolic, x.shape))
        }
        self._small = max([_SMALL, *(sizing.examples[i].numel() // 8 for i in weights)])
        self._refusals = 0
        self._spans: list[Span] = []
        self._exact: set[Form] = set()
        self._chosen: dict[Form, Span] = {}

    def form_of(self, arguments: Sequence[Any]) -> Form:
        form = self._blank.copy()
        for position in self._others:
            form[position] = form_of(arguments[position])
        return tuple(form)

    def choose(self, form: Form, arguments: Sequence[Any]) -> Span | None:
        """None for a plan of just these shapes. A span that is new must be compiled, or refused."""
        if not self._sizes or form in self._exact:
            return None
        if (span := self._chosen.get(form)) and span.is_compiled:
            return span
        self._spans = [each for each in self._spans if each.is_compiled]
        if len(self._chosen) >= _MOST_FORMS:
            self._chosen.clear()
        if span := self._fitting(form) or self._new(form, arguments):
            self._chosen[form] = span
        elif len(self._exact) < _MOST_FORMS:
            self._exact.add(form)
        return span

    def refuse(self, span: Span, reason: Exception) -> None:
        """The next try takes only the sizes that were seen to change, and there is no third."""
        log.info("mpc: a graph takes no range of sizes, and is compiled for each: %s", reason)
        self._refusals += 1
        self._spans = [each for each in self._spans if each is not span]
        self._chosen = {form: each for form, each in self._chosen.items() if each is not span}

    def forget_weights(self) -> None:
        """From now on they are inputs."""
        self._others, self._spans, self._exact, self._chosen = list(range(len(self._blank))), [], set(), {}

    def close(self) -> None:
        """There is no room for another plan."""
        self._refusals = 2

    def _work(self, form: Form, sizes: Mapping[Place, int]) -> float:
        """The elements of the largest tensor, with other sizes in these places."""
        known = {x: sympy.Integer(sizes.get((i, j), _shape(form[i])[j])) for (i, j), x in self._sizes.items()}
        counts = (each.xreplace(known) for each in self._counts)
        return max((float(each) for each in counts if each.is_number), default=0)

    def _tight(self, form: Form, places: Sequence[Place]) -> dict[Place, int]:
        return {(i, axis): _power_of_two(_shape(form[i])[axis]) for i, axis in places}

    def _fitting(self, form: Form) -> Span | None:
        """The smallest, unless a new one would halve the work."""
        span = next((each for each in sorted(self._spans, key=lambda x: x.work) if each.takes(form)), None)
        if span is None or span.work <= self._small or len(self._spans) >= _MOST_SPANS or self._refusals > 1:
            return span
        return span if span.work < 2 * self._work(form, self._tight(form, list(span.axes))) else None

    def _candidates(self, form: Form) -> list[Place]:
        def may_range(position: int, axis: int) -> bool:
            if isinstance(entry := form[position], TensorForm):
                return entry.shape[axis] > 1 and all(entry.shape)
            return bool(1 < entry <= _LARGEST_NUMBER)

        return [place for place in self._sizes if may_range(*place)]

    def _new(self, form: Form, arguments: Sequence[Any]) -> Span | None:
        if self._refusals > 1:
            return None
        for i, axis in self._history:
            self._history[i, axis] += (_shape(form[i])[axis],)
        candidates = self._candidates(form)
        places = [x for x in candidates if len(set(self._history[x])) > 1]
        if not self._refusals:
            likely = [
                x for x in candidates if self._all_vary or x in places or isinstance(form[x[0]], TensorForm)
            ]
            is_small = self._work(form, self._tight(form, likely)) <= self._small
            places = likely if self._all_vary or is_small else places
        sizes = self._tight(form, places)
        # A batch that changes is often just the last one of an epoch, and two exact plans serve that best.
        is_batch = all(axis == 0 and not _is_marked(arguments[i], axis) for i, axis in places)
        if not places or (is_batch and len(self._exact) < 2 and self._work(form, sizes) > self._small):
            return None
        if len(self._spans) >= _MOST_SPANS:
            sizes = {
                x: max(size, *(each.axes.get(x, ("", 0))[1] for each in self._spans))
                for x, size in sizes.items()
            }
        self._spans.append(self._grown(form, sizes, arguments))
        return self._spans[-1]

    def _grown(self, form: Form, sizes: dict[Place, int], arguments: Sequence[Any]) -> Span:
        """Axes that have always been equal share a param, unless just one of them is a batch."""
        groups: dict[Any, list[Place]] = {}
        for place in sizes:
            is_batch = place[1] == 0 and isinstance(form[place[0]], TensorForm)
            groups.setdefault((self._history[place], is_batch), []).append(place)
        limits = {
            x: _marked_limit(arguments[x[0]], x[1]) or max(_ROOMY, 4 * size) for x, size in sizes.items()
        }
        growing = list(groups.values())
        while growing:
            group = growing.pop(0)
            size = min(2 * sizes[group[0]], max(limits[place] for place in group))
            if size > sizes[group[0]] and self._work(form, sizes | dict.fromkeys(group, size)) <= self._small:
                sizes |= dict.fromkeys(group, size)
                growing.append(group)
        axes = {
            place: (f"size{i}", sizes[place]) for i, group in enumerate(groups.values()) for place in group
        }
        return Span(self._sizing, axes, form, self._work(form, sizes))


def _is_marked(argument: Any, axis: int) -> bool:
    """By torch._dynamo.mark_dynamic."""
    return axis in getattr(argument, "_dynamo_dynamic_indices", ())


def _marked_limit(argument: Any, axis: int) -> int | None:
    return next(
        (each.max for each in getattr(argument, "_dynamo_dynamic_range", ()) if each.dim == axis), None
    )
