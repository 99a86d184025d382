"""The importer's operator tables, read from its source. Run it to print docs/reference/onnx.md's table."""

import re
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "frontend" / "onnx" / "operators"
ROW = re.compile(r'^    \{"(\w+)", (\d+), ([^}]*)\},$', re.MULTILINE)
BLOCK = re.compile(r"^block `?((?:[a-z]+\.)*[A-Z]\w*)`?\((.*?)\) \{", re.MULTILINE | re.DOTALL)


@dataclass
class Operator:
    family: str
    since: int
    known: list  # the positions of the inputs that are needed at compile time


def schema(name):
    """None for an operator that ONNX does not define."""
    from onnx import defs

    domain, _, kind = name.rpartition(".")
    return defs.get_schema(kind, domain=domain) if defs.has(kind, domain) else None


def known_parameters(name, parameters):
    """A block needs the values of the inputs that it takes as numbers."""
    inputs = re.sub(r"\[.*?\]", "", parameters).split(",")[: len(schema(name).inputs) if schema(name) else 0]
    return [i for i, each in enumerate(inputs) if re.search(r": (int|number|bool|list)", each)]


def read_operators():
    operators = {}
    for path in sorted(SOURCES.glob("*.c")):
        for name, since, rest in ROW.findall(path.read_text()):
            known = re.search(r"\.known = ([^,]*)", rest)
            positions = re.findall(r"\d+", known[1]) if known else []
            operators[name] = Operator(path.stem, int(since), [int(position) for position in positions])
    for path in sorted(SOURCES.glob("*.net")):
        for name, parameters in BLOCK.findall(path.read_text()):
            if not name.startswith("old."):
                operators[name] = Operator(path.stem.replace("_", " "), 0, known_parameters(name, parameters))
    return operators


def documented_table():
    families = {}
    for name, operator in read_operators().items():
        known = ", ".join(f"*{schema(name).inputs[i].name}*" for i in operator.known)
        domain, _, kind = name.rpartition(".")
        families.setdefault(domain or operator.family, []).append(f"{kind} ({known})" if known else kind)
    rows = [f"| {family} | {', '.join(names)} |" for family, names in families.items()]
    return "\n".join(["| Family | Operators |", "| --- | --- |", *rows])


if __name__ == "__main__":
    print(documented_table())
