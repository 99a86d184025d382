"""Expressions of the .net language, as the rules build them, and the spelling of names and literals."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

DTYPES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}
RESERVED = frozenset({"and", "else", "false", "for", "if", "in", "none", "not", "or", "return", "true"})
# The prelude's variables that the text reads, which no variable of its own may hide.
PREDEFINED = frozenset({*DTYPES.values(), "inf", "nan"})

# A "missing" expression stands for an operator that has no translation, which matters only if it is used.
Form = Literal["input", "weight", "call", "operator", "subscript", "missing", "value"]
_serials = itertools.count()


def _escaped(text: str, specials: str) -> str:
    return "".join(
        each
        if each.isprintable() and each not in specials
        else "".join(f"\\x{byte:02x}" for byte in each.encode(errors="surrogatepass"))
        for each in text
    )


def string(text: str) -> str:
    return '"' + _escaped(text, '"\\{}') + '"'


def identifier(name: str) -> str:
    """Any name as the language spells it."""
    if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and name not in RESERVED:
        return name
    return "`" + _escaped(name, "`\\\"'#") + "`"


def label(path: str) -> str:
    parts = path.split(".")
    return ".".join(part if re.fullmatch(r"\w+", part, re.ASCII) else f"{{{string(part)}}}" for part in parts)


@dataclass(eq=False)
class Weight:
    """A tensor that the model holds. A constant is no part of its state_dict, and may have no name.

    A state is one that changes at inference.
    """

    name: str
    tensor: Any
    kind: Literal["weight", "buffer", "constant", "state"]
    other_names: tuple[str, ...] = ()


def _plain(operand: Any) -> Any:
    if isinstance(operand, list | tuple | range):
        return [_plain(each) for each in operand]
    return operand.source if isinstance(operand, Value) else operand


def _among(operand: Any) -> Iterator["Expression"]:
    if isinstance(operand, Expression):
        yield operand
    elif isinstance(operand, list):
        for each in operand:
            yield from _among(each)


def _operator(spelling: str, reflected: bool = False) -> Callable[["Expression", Any], "Expression"]:
    return lambda self, other: Expression("operator", spelling, (other, self) if reflected else (self, other))


class Expression:
    """A node of the model's graph. The text evaluates them in the order in which they were made."""

    def __init__(
        self, form: Form, name: str, operands: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> None:
        self.form, self.name, self.serial = form, name, next(_serials)
        self.operands: list[Any] = _plain(operands)
        self.keywords = {key: _plain(each) for key, each in (keywords or {}).items()}
        self.path: str | None = None  # of the module that it belongs to
        self.weight: Weight | None = None  # the one whose present value it is
        self.origin: tuple[Value, list[int] | None] | None = None  # what it permutes so, or else reshapes
        self.repeats: Value | None = None  # what it is a broadcast of
        # As an index_put that overwrites, its base, indices and values.
        self.patch: tuple[Value, list[Value | None], Value] | None = None
        self.declares: tuple[Weight, ...] = ()  # as a standard layer does, under the label `path`

    def inputs(self) -> Iterator["Expression"]:
        return _among([*self.operands, *self.keywords.values()])

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __matmul__ = _operator("@")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __iter__ = None

    def __neg__(self) -> "Expression":
        return Expression("operator", "-", (self,))

    def __invert__(self) -> "Expression":
        return Expression("operator", "not", (self,))

    def __getitem__(self, subscripts: Any) -> "Expression":
        return Expression(
            "subscript", "part", (self, *(subscripts if type(subscripts) is tuple else [subscripts]))
        )

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the plan runs")


class Value(Expression):
    """An expression with the shape and type that PyTorch gives it."""

    def __init__(self, source: Expression, like: Any) -> None:
        super().__init__("value", "")
        self.source: Expression = _plain(source)
        self.weight, self.meta = source.weight, like
        self.shape: list[Any] = list(like.shape)
        self.ndim, self.dtype = len(self.shape), like.dtype


class _Prelude:
    """`net.relu(x)` is a call of that block."""

    def __getattr__(self, block: str) -> Callable[..., Expression]:
        return lambda *operands, **keywords: Expression("call", block, operands, keywords)


net = _Prelude()


def spread(x: Value, shape: Sequence[Any]) -> Expression:
    """A broadcast, which an operator that broadcasts by itself can see through."""
    base = x if x.source.repeats is None else x.source.repeats
    expanded = net.expand(base, *shape or [[]])
    expanded.repeats = base
    return expanded


def stored(weight: Weight) -> Expression:
    expression = Expression("weight", weight.name)
    expression.weight = weight
    return expression


def reachable(roots: Sequence[Expression]) -> list[Expression]:
    """The roots and all that they read, in the order of evaluation."""
    found: dict[int, Expression] = {}
    pending = _plain(roots)
    while pending:
        expression = pending.pop()
        if expression.serial not in found:
            found[expression.serial] = expression
            pending += expression.inputs()
    return [found[serial] for serial in sorted(found)]
