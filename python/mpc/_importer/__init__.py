"""From PyTorch's FX graph to .net text. See docs/internals/importer.md."""

from . import operators as operators  # fills the tables of rules
from ._cases import Family
from ._defined import define
from ._dynamic_shapes import Axis
from ._graphs import refusal
from ._records import opened
from ._rules import Unsupported
from ._symbols import evaluate, symbol
from ._syntax import identifier, string
from ._translation import METADATA, Translation, translate
from .operators.draws import drawing_at_inference

__all__ = [
    "METADATA",
    "Axis",
    "Family",
    "Translation",
    "Unsupported",
    "define",
    "drawing_at_inference",
    "evaluate",
    "identifier",
    "opened",
    "refusal",
    "string",
    "symbol",
    "translate",
]
