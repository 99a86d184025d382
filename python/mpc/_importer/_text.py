"""Joins a model's traces, for training and inference and for each case of its sizes, into one text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from .._native import Error
from ._cases import Case, Explorer, Family
from ._symbols import hold, spell, symbol, union
from ._syntax import RESERVED, string
from ._trace import unique
from ._writer import Body, Writer, declare_input, indented


@dataclass
class Text:
    lines: list[str]
    tensors: dict[str, Any]  # those that it names
    params: dict[str, range | None]
    family: Family


def _choice(branches: Sequence[tuple[str, list[str]]], otherwise: list[str]) -> list[str]:
    lines: list[str] = []
    for condition, body in branches:
        lines += [f"{'} else ' if lines else ''}if {condition} {{", *indented(body)]
    return [*lines, "} else {", *indented(otherwise), "}"] if lines else otherwise


class _Joiner:
    def __init__(self, family: Family) -> None:
        self._family = family
        self.tensors: dict[str, Any] = {}  # that the statements so far name
        traces = family.cases[0].traces
        taken = [*RESERVED, *(name for trace in traces for name in (*trace.inputs, *trace.outputs))]
        self.names: dict[Any, Any] = {}  # the params in the text
        for param in family.example:
            self.names[param] = symbol(unique(str(param), [*taken, *map(str, self.names.values())]))

    def spell(self, expression: Any) -> str:
        return spell(expression.xreplace(self.names))

    def _lines(self, body: Body, meaning: Mapping[Any, Any], pins: Mapping[Any, Any]) -> list[str]:
        taken = [*map(str, self.names.values()), *self._family.cases[0].traces[0].inputs]
        writer = Writer(body, taken, lambda size: size.xreplace(meaning).xreplace(pins).xreplace(self.names))
        lines = writer.lines()
        self.tensors |= writer.tensors
        return lines

    def statements(self, case: Case, pins: Mapping[Any, Any], literal: bool = False) -> list[str]:
        """Of one trace, or of one for training and one for inference. The prelude's layers serve both by
        themselves."""
        traces, meanings = [each.literal if literal else each for each in case.traces], case.meanings
        if len(traces) > 1 and (rewritten := traces[1].captured.rewritten):
            raise Error(
                f"the model's eval() changes {rewritten[0]!r}, so training and inference cannot share its "
                "weights"
            )
        first = self._lines(traces[0].body, meanings[0], pins)
        if len(traces) == 1:
            return first
        second = self._lines(traces[1].body, meanings[1], pins)
        is_same = second == self._lines(traces[0].body.at_inference(), meanings[0], pins)
        return first if is_same else _choice([("is_training()", first)], second)

    def serves(self, general: Case, special: Case, literal: bool = False) -> bool:
        """Whether the two say the same at the sizes of the second."""
        pins = special.pins()
        try:
            return self.statements(general, pins, literal) == self.statements(special, pins, literal)
        except ZeroDivisionError:
            return False

    def text(self, statements: Sequence[str]) -> Text:
        family, trace = self._family, self._family.cases[0].traces[0]
        lines = [f"param {self.names[param]} = {value}" for param, value in family.example.items()]
        for param, values in family.ranges.items():
            name, (low, high) = self.names[param], (values[0], values[-1])
            reason = f'"the model was exported for {name} from {low} to {high}"'
            lines.append(f"assert({name} >= {low} and {name} <= {high}, {reason})")
        places = [i for i, (_, example) in enumerate(trace.captured.inputs) if example.numel()]
        for place, (name, example) in zip(places, trace.examples.items(), strict=True):
            sizes = [
                family.sizes.get((place, axis), sympy.Integer(x)) for axis, x in enumerate(example.shape)
            ]
            lines.append(declare_input(name, example.dtype, [self.spell(each) for each in sizes]))
        params = {str(name): family.ranges.get(param) for param, name in self.names.items()}
        return Text([*lines, "", *statements], self.tensors, params, family)


def _share_states(cases: Sequence[Case]) -> None:
    """What one case writes is no constant in another."""
    states = {weight.name for case in cases for trace in case.traces for weight in trace.body.states}
    for case in cases:
        case.traces = [trace.with_variables(states) for trace in case.traces]


def write(family: Family) -> Text:
    """The cases cover the ranges, so the most general one needs no condition."""
    _share_states(family.cases)
    joiner = _Joiner(family)
    groups: list[list[Case]] = []  # the first of each serves the others
    for case in sorted(family.cases, key=lambda each: len(each.pins())):
        serving = (
            each for literal in (False, True) for each in groups if joiner.serves(each[0], case, literal)
        )
        if group := next(serving, None):
            group.append(case)
        else:
            groups.append([case])
    conditions = [union([case.conditions for case in group], family.ranges) for group in groups[1:]]
    joiner.tensors.clear()
    bodies = [joiner.statements(group[0], {}) for group in groups]
    return joiner.text(_choice(list(zip(map(joiner.spell, conditions), bodies[1:], strict=True)), bodies[0]))


def write_open(explorer: Explorer) -> Text:
    """For a batch without limits. What the trace has assumed of it becomes assertions."""
    ((batch, rows),) = explorer.example.items()
    case = explorer.first()
    joiner = _Joiner(Family(explorer.sizes, explorer.example, {}, [case]))
    lines, single = [], None
    try:
        single = explorer.case_at({batch: 1})
        _share_states([case, single])
    except Error as error:
        if rows == 1:
            raise
        reason = string(f"with a batch of 1, {str(error).splitlines()[0][:200]}")
        lines.append(f"assert({joiner.spell(batch > 1)}, {reason})")
    conditions = [each for each in case.conditions if each != (batch >= 2)]
    reason = '"the model was exported for other batch sizes: export it again with this one"'
    lines += [
        *(f"assert({joiner.spell(each)}, {reason})" for each in conditions),
        *joiner.statements(case, {}),
    ]
    if single and not (hold(conditions, {batch: 1}) and joiner.serves(case, single)):
        lines = _choice([(joiner.spell(sympy.Eq(batch, 1)), joiner.statements(single, {}))], lines)
    return joiner.text(lines)
