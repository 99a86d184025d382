"""From PyTorch's FX graph to .net text. See docs/internals/importer.md."""

from . import operators as operators  # fills the tables of rules
from ._defined import define
from ._graphs import refusal
from ._rules import Unsupported
from ._syntax import identifier, string
from ._translation import METADATA, Translation, translate
from .operators.draws import drawing_at_inference

__all__ = [
    "METADATA",
    "Translation",
    "Unsupported",
    "define",
    "drawing_at_inference",
    "identifier",
    "refusal",
    "string",
    "translate",
]
