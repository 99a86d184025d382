"""Traces a model until every size of its ranges is covered.

A trace holds only where its guards do. PyTorch also takes every symbol for a size beyond 1 without recording
that. So a model is traced again at sizes that no trace covers yet, and each trace is one case of the text.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import IsNonOverlappingAndDenseIndicator, Max

from .._native import Error
from . import _symbols
from ._capture import Sizes
from ._dynamic_shapes import Axis
from ._fixed_sizes import line_that_fixes
from ._trace import Trace

Point = Mapping[Any, int]  # a value for each param
Place = tuple[int, int]  # an input and its axis

_MOST_CASES = 16
# An axis without a maximum goes up to the model's own limit, if that is at most _FAR. Or else it goes to the
# first power of two from twice the example's size, and at least to _ROOMY.
_FAR, _ROOMY = 4096, 64


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _is_dense(*layout: Any) -> Any:
    """Of a view's sizes and then its strides: 1 if it spans as many places as it has elements, else 0."""
    sizes, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    gaps = (
        1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) - math.prod(sizes)
    )
    return Max(0, 1 - Max(gaps, -gaps))


def _assumptions(shape_env: Any) -> list[Any]:
    """Whatever the model, PyTorch or a rule has assumed of the sizes."""
    if shape_env is None:  # a trace without inputs
        return []
    found = [guard.expr for guard in shape_env.guards]
    found += [each.expr for deferred in shape_env.deferred_runtime_asserts.values() for each in deferred]
    for name, bounds in shape_env.var_to_range.items():
        found += [name >= bounds.lower] if bounds.lower.is_Integer else []
        found += [name <= bounds.upper] if bounds.upper.is_Integer else []
    replaced = (
        shape_env.replace(each).replace(IsNonOverlappingAndDenseIndicator, _is_dense) for each in found
    )
    return [each for each in replaced if not any(map(shape_env.is_unbacked_symint, each.free_symbols))]


class Case:
    """The traces at one set of sizes, one for each mode, and the conditions under which they hold."""

    def __init__(self, traces: Sequence[Trace], sizes: Mapping[Place, Any]) -> None:
        self.traces = traces
        self.meanings: list[dict[Any, Any]] = []  # of each trace's symbols, in terms of the params
        conditions = []
        for trace in traces:
            pairs = [(_expression(trace.shapes[i][axis]), size) for (i, axis), size in sizes.items()]
            meaning = {traced: size for traced, size in reversed(pairs) if traced.is_Symbol}
            self.meanings.append(meaning)
            conditions += [sympy.Eq(size, traced.xreplace(meaning)) for traced, size in pairs]
            conditions += [each.xreplace(meaning) for each in _assumptions(trace.shape_env)]
        self.conditions = [each for each in dict.fromkeys(conditions) if each.free_symbols]

    def pins(self) -> dict[Any, Any]:
        """The params that have one value here, or follow from the others."""
        pins: dict[Any, Any] = {}
        for equation in (each.xreplace(pins) for each in self.conditions):
            if isinstance(equation, sympy.Eq) and equation.lhs.is_Symbol:
                pins[equation.lhs] = equation.rhs
        return pins


@dataclass
class Family:
    """The shapes that a text takes."""

    sizes: dict[Place, Any]  # of the dynamic axes, in terms of the params
    example: dict[Any, int]
    ranges: dict[Any, range]
    cases: list[Case]

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        """For shapes of the input tensors that differ from the examples' only in the dynamic axes."""
        point = _solve(self.sizes, shapes)
        return (
            all(point[param] in values for param, values in self.ranges.items())
            and all(_symbols.evaluate(x, point) == shapes[i][axis] for (i, axis), x in self.sizes.items())
            and any(_symbols.hold(case.conditions, point) for case in self.cases)
        )


def _solve(sizes: Mapping[Place, Any], shapes: Sequence[Sequence[int]]) -> dict[Any, int]:
    """Each param, from the first axis that is a linear function of it."""
    point: dict[Any, int] = {}
    for (i, axis), size in sizes.items():
        offset, term = size.as_coeff_Add()
        factor, param = term.as_coeff_Mul()
        if param.is_Symbol:
            point.setdefault(param, (shapes[i][axis] - int(offset)) // int(factor))
    return point


def _at(sizes: Mapping[Place, Any], point: Point) -> dict[Place, int]:
    return {place: int(_symbols.evaluate(size, point)) for place, size in sizes.items()}


def _listed(point: Point) -> str:
    return ", ".join(f"{param} = {value}" for param, value in point.items())


class Explorer:
    """`trace` gives the model's traces at some sizes of the dynamic axes. `inputs` are the named examples."""

    def __init__(
        self, trace: Callable[[Sizes], list[Trace]], inputs: Sequence[tuple[str, Any]], axes: Sequence[Axis]
    ) -> None:
        self._trace, self._inputs = trace, inputs
        self._shapes = [tuple(x.shape) for _, x in inputs]
        self._axes = {
            (each.input, each.index): each for each in sorted(axes, key=lambda x: x.kind != "named")
        }
        self.sizes = {place: axis.size for place, axis in self._axes.items()}
        self._check_examples()
        self._first_sizes = _at(self.sizes, self._beyond_one())
        self._traces = self._traces_at(self._first_sizes)
        self._adopt_relations()

    @property
    def example(self) -> dict[Any, int]:
        return _solve(self.sizes, self._shapes)

    def first(self) -> Case:
        return Case(self._traces, self.sizes)

    def _traces_at(self, values: Mapping[Place, int]) -> list[Trace]:
        return self._trace({place: (value, self.sizes[place]) for place, value in values.items()})

    def _name(self, place: Place) -> str:
        return f"axis {place[1]} of {self._inputs[place[0]][0]!r}"

    def _check_examples(self) -> None:
        for (i, axis), size in _at(self.sizes, example := self.example).items():
            if size != self._shapes[i][axis] or min(example.values()) < 1:
                raise ValueError(
                    f"{self._name((i, axis))} has the size {self._shapes[i][axis]} in the example, which is "
                    f"not {self.sizes[i, axis]} for {_listed(example)}"
                )

    def _beyond_one(self) -> Point:
        point = self.example
        for place, size in self.sizes.items():
            if _symbols.evaluate(size, point) == 1 and self._axes[place].high != 1:
                point[next(iter(size.free_symbols))] += 1
        return point

    def _adopt_relations(self) -> None:
        """The axes that were only proposed take the sizes that the first trace has found."""
        traced = {(i, axis): _expression(self._traces[0].shapes[i][axis]) for i, axis in self.sizes}
        meaning = {x: self.sizes[place] for place, x in reversed(traced.items()) if x.is_Symbol}
        for place, size in traced.items():
            if size.is_Integer and self._axes[place].kind != "auto":
                raise Error(
                    f"the model fixes {self._name(place)} at {size}, so that cannot be dynamic. A weight or "
                    "another input of that size does so, and so does len(x) or int() in place of x.shape[0]"
                    + line_that_fixes(self._traces[0].shapes[place[0]][place[1]])
                )
            if size.is_Integer:
                del self.sizes[place]
            elif self._axes[place].kind != "named":
                self.sizes[place] = size.xreplace(meaning)
        self._check_examples()

    def _own(self, param: Any) -> list[Place]:
        return [place for place, size in self.sizes.items() if size.free_symbols == {param}]

    def _declared(self, param: Any) -> range:
        """As far as the limits on its axes let it go. Without a maximum, further than it will."""
        places = self._own(param)
        limits = [self.sizes[x] >= (self._axes[x].low or 1) for x in places]
        limits += [self.sizes[x] <= high for x in places if (high := self._axes[x].high)]
        highs = [self._axes[x].high or 0 for x in places]
        most = 2 * max(*highs, _FAR, *(2 * self._first_sizes[x] for x in places)) + self.example[param]
        values = _symbols.allowed(param, range(1, most), limits)
        return range(values[0], values[-1] + 1)

    def _take_multiples(self) -> None:
        """An automatic axis that the model takes only in steps, as of 16 pixels, counts those steps."""
        conditions = self.first().conditions
        for param in self.example:
            values = _symbols.allowed(param, self._declared(param), conditions)
            step = math.gcd(*(each - values[0] for each in values))
            is_own = all(self._axes[x].kind != "named" for x in self._own(param))
            if step > 1 and is_own and (self.example[param] - values[0]) % step == 0:
                multiple = {param: step * param - -values[0] % step}
                self.sizes = {place: size.xreplace(multiple) for place, size in self.sizes.items()}

    def _reach(self, param: Any, conditions: Sequence[Any]) -> range:
        """The values around the traced one for which the first trace holds."""
        passing = set(_symbols.allowed(param, self._declared(param), conditions))
        low = high = next(x for x in (self.example[param], self.example[param] + 1) if x in passing)
        while low - 1 in passing:
            low -= 1
        while high + 1 in passing:
            high += 1
        return range(low, high + 1)

    def _range(self, param: Any, reach: range) -> range:
        """Limits that were given hold. The others are the model's own."""
        declared, places = self._declared(param), self._own(param)
        low, high = declared[0], declared[-1]
        if not any(self._axes[x].low for x in places) and reach[0] > low + 1:
            low = min(reach[0], self.example[param])
        if not any(self._axes[x].high for x in places):
            size, high = self.sizes[places[0]], reach[-1]
            if _symbols.evaluate(size, {param: high}) > _FAR:
                most = max(_ROOMY, 1 << (2 * self._first_sizes[places[0]] - 1).bit_length())
                high = _symbols.allowed(param, reach, [size <= most])[-1]
        return range(low, high + 1)

    def nearby(self) -> Family:
        """The first trace alone, as far as it holds within the limits."""
        self._take_multiples()
        case = self.first()
        ranges = {param: self._reach(param, case.conditions) for param in self.example}
        case.conditions = _symbols.simplified(case.conditions, ranges)
        return Family(self.sizes, self.example, ranges, [case])

    def everywhere(self) -> Family:
        """Cases for all the sizes within the limits. A least size that was not asked for may be given up."""
        self._take_multiples()
        cases = [self.first()]
        reaches = {param: self._reach(param, cases[0].conditions) for param in self.example}
        ranges = {param: self._range(param, reach) for param, reach in reaches.items()}
        optional = {
            param
            for param, values in ranges.items()
            if values[0] < min(reaches[param][0], self.example[param])
            and not any(self._axes[x].low for x in self._own(param))
        }
        while point := _symbols.uncovered([_symbols.simplified(x.conditions, ranges) for x in cases], ranges):
            try:
                cases.append(self._another(point, cases, ranges))
            except Error:
                if not (
                    param := next((x for x in point if x in optional and point[x] < reaches[x][0]), None)
                ):
                    raise
                ranges[param] = ranges[param][1:]
                cases = [each for each in cases if _symbols.allowed(param, ranges[param], each.conditions)]
        for case in cases:
            case.conditions = _symbols.simplified(case.conditions, ranges)
        return Family(self.sizes, self.example, ranges, cases)

    def case_at(self, point: Point) -> Case:
        return Case(self._traces_at(_at(self.sizes, point)), self.sizes)

    def _another(self, point: Point, cases: Collection[Case], ranges: Mapping[Any, range]) -> Case:
        first = _symbols.simplified(next(iter(cases)).conditions, ranges)
        broken = next(_symbols.spell(each) for each in first if not _symbols.evaluate(each, point))
        advice = f"The example's trace needs {broken}: change dynamic_shapes so that this holds."
        if len(cases) >= _MOST_CASES:
            raise Error(f"the model takes more than {_MOST_CASES} paths within its ranges. {advice}")
        try:
            case = self.case_at(point)
        except Error as error:
            reason = str(error).partition("\nCheck that")[0]
            raise Error(f"with {_listed(point)}, {reason}\n{advice}") from error
        old, new = (
            [(x.dim(), x.dtype) for x in each[0].outputs.values()] for each in (self._traces, case.traces)
        )
        if old != new:
            raise Error(
                f"with {_listed(point)}, the model's outputs differ in number, rank or type. {advice}"
            )
        return case
