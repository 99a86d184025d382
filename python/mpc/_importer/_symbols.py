"""Expressions in the params that stand for sizes: their spelling, and their values over a grid."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from torch.utils._sympy.printers import PythonPrinter

from .._native import Error

# What Python and the .net language have in common.
_WORDS = {"and", "or", "not", "true", "false", "max", "min", "floor", "ceil", "float", "int", "sqrt"}
_RENAMED = {"True": "true", "False": "false", "trunc": "int"}
_MOST_POINTS = 1 << 24


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


# By the names of SymPy's and PyTorch's classes.
_TABLE: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Max": _folding(np.maximum),
    "Min": _folding(np.minimum),
    "And": _folding(np.logical_and),
    "Or": _folding(np.logical_or),
    "Not": np.logical_not,
    "Pow PowByNatural FloatPow": np.power,
    "FloorDiv CleanDiv": np.floor_divide,
    "Mod PythonMod": np.mod,
    "IntTrueDiv FloatTrueDiv": np.divide,
    "floor FloorToInt": np.floor,
    "ceiling CeilToInt": np.ceil,
    "TruncToInt TruncToFloat": np.trunc,
    "RoundToInt": np.round,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "Abs": np.abs,
    "ToFloat Identity": np.positive,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
}
_FUNCTIONS = {name: function for names, function in _TABLE.items() for name in names.split()}


def symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)


def spell(expression: Any) -> str:
    text = re.sub(r"math\.|torch\.sym_", "", PythonPrinter().doprint(expression))
    text = re.sub(r" *(\*+) *", r" \1 ", text)
    text = re.sub(r"\b(True|False|trunc(?=\())", lambda word: _RENAMED[word[0]], text)
    if not set(re.findall(r"\b[A-Za-z_]\w*", text)) <= {*_WORDS, *map(str, expression.free_symbols)}:
        raise Error(f"the size {text} cannot be written in a .net file")
    return text


def evaluate(expression: Any, values: Mapping[Any, Any]) -> Any:
    """The values of the symbols may be arrays, which broadcast."""
    if expression.is_Symbol:
        return values[expression]
    if expression.is_Atom:
        return bool(expression) if expression.is_Boolean else float(expression)
    if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
        raise Error(f"the model depends on {expression}, which mpc cannot check for a range of sizes")
    with np.errstate(all="ignore"):
        return function(*(evaluate(each, values) for each in expression.args))


def grid(axes: Mapping[Any, Sequence[int] | Any]) -> dict[Any, Any]:
    """Every combination of the symbols' values. Doubles hold any product of sizes that a plan can have."""
    if math.prod(map(len, axes.values())) > _MOST_POINTS:
        names = " and ".join(map(str, axes))
        raise Error(f"the model relates {names}, whose ranges are too wide to check together: narrow them")
    return dict(zip(axes, np.ix_(*(np.array(each, np.float64) for each in axes.values())), strict=True))


def hold(conditions: Iterable[Any], points: Mapping[Any, Any]) -> Any:
    """At each point of a grid, whether all of them do."""
    result = np.ones(np.broadcast_shapes(*map(np.shape, points.values())), bool)
    for condition in conditions:
        result &= evaluate(condition, points)
    return result


def allowed(param: Any, values: range, conditions: Iterable[Any]) -> list[int]:
    """The values that pass the conditions on this param alone."""
    own = [each for each in conditions if each.free_symbols == {param}]
    passes = hold(own, grid({param: values}))
    return [int(each) for each in np.array(values)[passes]]


def between(param: Any, values: Sequence[int], known: range) -> list[Any]:
    """The conditions that keep a param of the range `known` from the first to the last of the values."""
    first, last = values[0], values[-1]
    if first == last and len(known) > 1:
        return [sympy.Eq(param, first)]
    return [param >= first] * (first > known[0]) + [param <= last] * (last < known[-1])


def simplified(conditions: Sequence[Any], ranges: Mapping[Any, range]) -> list[Any]:
    """Few conditions that say the same within these ranges, where they hold somewhere."""
    kept, narrowed = [], {}
    for param, known in ranges.items():
        values = narrowed[param] = allowed(param, known, conditions)
        kept += between(param, values, known)
        hull = grid({param: range(values[0], values[-1] + 1)})
        kept += [x for x in conditions if x.free_symbols == {param} and not hold([x], hull).all()]
    for condition in conditions:
        params = sorted(condition.free_symbols, key=str)
        if len(params) > 1 and not hold([condition], grid({x: narrowed[x] for x in params})).all():
            kept.append(condition)
    return kept


def uncovered(regions: Sequence[Sequence[Any]], ranges: Mapping[Any, range]) -> dict[Any, int] | None:
    """The largest sizes that lie in none of the regions, each of which is a list of conditions."""
    conditions = [each for region in regions for each in region]
    axes = {}
    for param, known in ranges.items():
        values, own = np.array(known[::-1]), [x for x in conditions if param in x.free_symbols]
        if all(len(each.free_symbols) == 1 for each in own):  # values that they treat alike count as one
            verdicts = [hold(each, grid({param: values})) for each in ([], *([x] for x in own))]
            values = values[np.sort(np.unique(verdicts, axis=1, return_index=True)[1])]
        axes[param] = values
    points = grid(axes)
    covered = functools.reduce(operator.or_, (hold(region, points) for region in regions))
    if covered.all():
        return None
    place = np.unravel_index(covered.argmin(), covered.shape)
    return {param: int(values[at]) for (param, values), at in zip(axes.items(), place, strict=True)}


def union(regions: Sequence[Sequence[Any]], ranges: Mapping[Any, range]) -> Any:
    """One condition for them all: just what they have in common, if that is enough."""
    common = [each for each in regions[0] if all(each in region for region in regions)]
    if uncovered([*regions, *([sympy.Not(each)] for each in common)], ranges):
        return sympy.Or(*(sympy.And(*region) for region in regions))
    return sympy.And(*common)
