"""Writes expressions as statements: pipelines, grouped under their modules' labels."""

import collections
import hashlib
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ._symbols import evaluate, spell
from ._syntax import DTYPES, PREDEFINED, RESERVED, Expression, Weight, identifier, label, reachable, string

_WIDTH = 110
_MAX_LITERAL = 256  # elements of a constant that is written out
_PIPE, _NOT, _COMPARISON, _NEGATION, _POWER, _ATOM = 0, 3, 4, 7, 8, 9
_PRECEDENCE = {"or": 1, "and": 2, "+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6, "@": 6, "**": _POWER}
_RESULTS = {"+": "sum", "-": "difference", "*": "product", "/": "quotient", "@": "product", "**": "power"}


@dataclass
class Body:
    """All of a model but the declarations of its inputs."""

    outputs: dict[str, Expression]
    weights: list[Weight]  # declared even if they are not used
    updates: list[tuple[Expression, Expression]] = field(default_factory=list)  # a weight and its next value
    effects: list[Expression] = field(default_factory=list)  # evaluated even if they are not used
    frozen: list[str] = field(default_factory=list)
    states: list[Weight] = field(default_factory=list)  # at inference; declared even if they are not used

    def roots(self) -> list[Expression]:
        return [*self.outputs.values(), *self.effects, *itertools.chain(*self.updates)]

    def at_inference(self) -> "Body":
        """What is left of it where is_training() is false."""
        copies: dict[int, Expression] = {}

        def copied(operand: Any) -> Any:
            if isinstance(operand, list):
                return [copied(each) for each in operand]
            return copies[operand.serial] if isinstance(operand, Expression) else operand

        for each in reachable(list(self.outputs.values())):
            if each.form == "call" and each.name in ("detach", "dropout", "latest"):
                copies[each.serial] = copied(each.operands[0])
                continue
            keywords = {
                key: copied(x) for key, x in each.keywords.items() if key not in ("dropout_p", "training")
            }
            new = copies[each.serial] = Expression(each.form, each.name, copied(each.operands), keywords)
            new.path, new.weight, new.declares = each.path, each.weight, each.declares
        return Body({name: copied(each) for name, each in self.outputs.items()}, self.weights)


class _Text(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class _Statement(NamedTuple):
    expression: Expression
    scope: str
    text: _Text


def _number(value: float) -> _Text:
    if value == -(2**63) and isinstance(value, int):
        return _Text(f"({value + 1} - 1)")
    text = repr(float(value) if isinstance(value, float) or abs(value) >= 2**63 else value)
    return _Text(re.sub(r"e\+?(-?)0*", r"e\1", text), _NEGATION if text[0] == "-" else _ATOM)


def _fingerprint(tensor: Any) -> str:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    digest.update(data)
    return digest.hexdigest()[:12]


def _wrapped(statement: str) -> list[str]:
    """For a long list. No string in it has a space: see `_freezing`."""
    return textwrap.wrap(
        statement, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def _freezing(names: Sequence[str]) -> list[str]:
    """`freeze` takes patterns, in which a backslash makes the next character plain."""
    patterns = [string(re.sub(r"([*?[\\])", r"\\\1", name)).replace(" ", r"\x20") for name in names]
    return _wrapped(f"freeze({', '.join(patterns)})") if names else []


class Writer:
    """`taken` has the names of the model's interface, and `size` gives a symbolic size in its params."""

    def __init__(self, body: Body, taken: Collection[str], size: Callable[[Any], Any]) -> None:
        self._body, self._size = body, size
        self._taken = {*taken, *body.outputs, *PREDEFINED, *RESERVED}
        self._counts: collections.Counter[str] = collections.Counter()
        self._live = reachable(body.roots())
        readers = itertools.chain(*(each.inputs() for each in self._live), body.roots())
        self._uses = collections.Counter(each.serial for each in readers)
        self._declarations = collections.Counter(weight for each in self._live for weight in each.declares)
        self._texts = {
            each.serial: _Text(identifier(each.name)) for each in self._live if each.form == "input"
        }
        self._statements: list[_Statement] = []
        self._inlined: dict[int, _Text] = {}
        self.tensors: dict[str, Any] = {}  # what the text expects of a checkpoint

    def lines(self) -> list[str]:
        body, lines = self._body, [*_freezing(self._body.frozen), *self._declare_weights()]
        computed = [each for each in self._live if each.form not in ("input", "weight")]
        for _, group in itertools.groupby(computed, lambda each: each.path):
            run = list(group)
            for expression in run:
                self._add(expression, alone=len(run) == 1)
        lines += [""] if lines else []
        for scope, statements in itertools.groupby(self._statements, lambda each: each.scope):
            inner = [f"{self._texts[each.expression.serial].text} = {each.text.text}" for each in statements]
            lines += [f"{label(scope)}: {{", *indented(inner), "}"] if scope else inner
        if updates := [f"update({self._of(old).text}, {self._of(new).text})" for old, new in body.updates]:
            lines += updates if body.states else ["if is_training() {", *indented(updates), "}"]
        lines += [f"output {identifier(name)} = {self._of(each).text}" for name, each in body.outputs.items()]
        return self._numbered(lines)

    def _variable(self, hint: str) -> _Text:
        """A mark, since it is not yet known which variables remain."""
        stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_")[:32]
        self._counts[""] += 1
        return _Text(f"\0{stem if stem[:1].isalpha() else 'x' + stem}\0{self._counts['']:x}\0")

    def _numbered(self, lines: Sequence[str]) -> list[str]:
        names: dict[str, str] = {}

        def name(mark: re.Match[str]) -> str:
            while mark[0] not in names:
                self._counts[mark[1]] += 1
                candidate = mark[1] + (f"_{self._counts[mark[1]]}" if self._counts[mark[1]] > 1 else "")
                if candidate not in self._taken:
                    self._taken.add(names.setdefault(mark[0], candidate))
            return names[mark[0]]

        return [re.sub("\0(\\w+)\0\\w+\0", name, line) for line in lines]

    def _declare_weights(self) -> Iterator[str]:
        """Those that no standard layer declares come first, outside of any label."""
        read = [each for each in self._live if each.form == "weight" and each.weight]
        unused = [each for each in self._body.weights if each not in self._declarations]
        self.tensors = {weight.name: weight.tensor for weight in self._body.weights}
        variables: dict[Weight, _Text] = {}
        constants: dict[str, _Text] = {}
        for weight in dict.fromkeys(
            [*(each.weight for each in read if each.weight), *unused, *self._body.states]
        ):
            tensor, name = weight.tensor, weight.name or f"constant.{_fingerprint(weight.tensor)}"
            if name in constants:
                variables[weight] = constants[name]
                continue
            variable = variables[weight] = constants[name] = self._variable(
                "_".join(weight.name.split(".")[-2:]) or "constant"
            )
            self._declarations[weight] += 1
            if literal := self._without_checkpoint(weight):
                yield from _wrapped(f"{variable.text} = {literal}")
                continue
            self.tensors[name] = tensor
            options = "" if tensor.dtype == torch.float32 else f", dtype = {DTYPES[tensor.dtype]}"
            options += "" if weight in self._body.weights else ", persistent = false"
            options += ", writable = true" * (weight.kind == "state")
            kind = "weight" if weight.kind == "weight" else "buffer"
            for each in (name, *weight.other_names):
                if each != name:
                    yield f"tie({string(each)}, {string(name)})"
                yield f"{variable.text} = {kind}({string(each)}, {list(tensor.shape)}{options})"
        self._texts |= {each.serial: variables[each.weight] for each in read if each.weight}

    def _without_checkpoint(self, weight: Weight) -> str | None:
        tensor = weight.tensor.detach()
        if weight.kind == "constant":
            return self._literal(tensor.cpu())
        if weight.kind == "state" and weight not in self._body.weights and not tensor.any():
            return f"state({string(weight.name)}, {list(tensor.shape)}, dtype = {DTYPES[tensor.dtype]})"
        return None

    def _literal(self, tensor: Any) -> str | None:
        """With its constants in the text, a model takes any state_dict of its module for its weights."""
        flat, shape, dtype = tensor.flatten(), list(tensor.shape), DTYPES[tensor.dtype]
        if shape and not tensor.is_floating_point() and flat.min() == flat.max():
            return f"full({shape}, {self._of(flat[0].item()).text}, {dtype})"
        if shape and torch.equal(flat.double(), torch.arange(len(flat), dtype=torch.float64)):
            return f"reshape(arange({len(flat)}, dtype = {dtype}), {shape})"
        return f"tensor({self._of(tensor.tolist()).text}, {dtype})" if len(flat) <= _MAX_LITERAL else None

    def _add(self, expression: Expression, alone: bool) -> None:
        """A module that is one call labels that call. Any other labels a group of statements."""
        scope, name = expression.path or "", ""
        if expression.form == "call" and (alone or expression.declares):
            scope, _, name = scope.rpartition(".")
        self._inlined = {}
        text = self._spell(expression, name)
        operands = list(expression.inputs())[: 1 if expression.form == "subscript" else None]
        # Only the statements just before it move into it, so the order of evaluation stays.
        while operands and self._statements:
            last, operand = self._statements[-1], operands.pop()
            if last.expression is not operand:
                continue
            self._inlined[operand.serial] = last.text
            longer = self._spell(expression, name)
            if self._uses[operand.serial] > 1 or last.scope != scope or len(longer.text) > _WIDTH - 10:
                break
            text = longer
            self._statements.pop()
        self._inlined = {}
        hint = name if name[:1].isalpha() else _RESULTS.get(expression.name, expression.name)
        self._texts[expression.serial] = self._variable(hint if hint[0].isalpha() else "mask")
        self._statements.append(_Statement(expression, scope, text))

    def _spell(self, expression: Expression, name: str) -> _Text:
        if expression.form == "subscript":
            base, *subscripts = expression.operands
            return _Text(f"{self._of(base).within(_ATOM)}[{', '.join(map(self._subscript, subscripts))}]")
        operands = [self._of(each) for each in expression.operands]
        if expression.form == "call":
            return self._call(expression, name, operands)
        if len(operands) == 1:
            precedence = _NOT if expression.name == "not" else _NEGATION
            return _Text(f"{'not ' if precedence == _NOT else '-'}{operands[0].within(_POWER)}", precedence)
        precedence = _PRECEDENCE.get(expression.name, _COMPARISON)
        left = operands[0].within(precedence + (precedence in (_COMPARISON, _POWER)))
        return _Text(f"{left} {expression.name} {operands[1].within(precedence + 1)}", precedence)

    def _call(self, expression: Expression, name: str, operands: Sequence[_Text]) -> _Text:
        keywords = dict(expression.keywords)
        if any(self._declarations[weight] > 1 for weight in expression.declares):
            keywords["shared"] = True
        arguments = [each.text for each in operands]
        arguments += [f"{key} = {self._of(each).text}" for key, each in keywords.items()]
        head = f"{label(name)}: {expression.name}" if name else expression.name
        first = expression.operands[0] if operands else None
        follows_call = (
            isinstance(first, Expression) and first.form == "call" and first.serial in self._inlined
        )
        if not follows_call and not (name and isinstance(first, Expression)):
            return _Text(f"{head}({', '.join(arguments)})")
        rest = f"({', '.join(arguments[1:])})" if arguments[1:] else ""
        piped = operands[0].text if operands[0].precedence == _PIPE else operands[0].within(_ATOM)
        return _Text(f"{piped} |> {head}{rest}", _PIPE)

    def _subscript(self, subscript: Any) -> str:
        if not isinstance(subscript, slice):
            return "..." if subscript is Ellipsis else self._of(subscript).text
        bounds = (subscript.start, subscript.stop, subscript.step)
        return ":".join(
            "" if each is None else self._of(each).text for each in bounds[: 2 + (bounds[2] is not None)]
        )

    def _of(self, operand: Any) -> _Text:
        if isinstance(operand, Expression):
            return self._inlined.get(operand.serial) or self._texts[operand.serial]
        if isinstance(operand, list):
            return _Text(f"[{', '.join(self._of(each).text for each in operand)}]")
        if isinstance(operand, torch.SymInt | torch.SymFloat | torch.SymBool):
            size = self._size(operand.node.expr)
            if size.free_symbols:
                return _Text(spell(size), _ATOM if size.is_Symbol else _PIPE)
            operand = operand.node.pytype(evaluate(size, {}))
        if operand is None or isinstance(operand, bool):
            return _Text(str(operand).lower())
        if isinstance(operand, int | float):
            return _Text("nan") if math.isnan(operand) else _number(operand)
        return _Text(string(operand) if isinstance(operand, str) else DTYPES[operand])


def indented(lines: Sequence[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def declare_input(name: str, dtype: Any, sizes: Sequence[str]) -> str:
    return f"input {identifier(name)}: {DTYPES[dtype]}[{', '.join(sizes)}]"
