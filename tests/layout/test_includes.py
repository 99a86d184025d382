"""Folders depend one way: a file includes only from its own layer and those before it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)

SHARED = ["runtime/plan/epilogue", "runtime/plan/bucket"]  # headers of both graphs and plans

# A layer is a folder, or a source file with its header.
LAYERS = [
    *SHARED,
    "base",
    "ir",
    "frontend",
    "passes",
    "runtime",
    "compiler/nvrtc_library",
    "compiler/target",
    "compiler/cache",
    "compiler/plan_writer",
    "compiler/codegen",
    "compiler/select",
    "compiler/autotune",
    "compiler/lower",
    "compiler/compile",
    "compiler/execute",
    "compiler/shapes",
    "compiler/analysis/report",
    "compiler/analysis/calibration",
    "compiler/driver",
    "compiler/cli",
]
# Applications link the runtime without the compiler, and the passes work on a graph from any frontend.
ONLY_FROM = {"runtime": [*SHARED, "runtime"], "passes": [*SHARED, "base", "ir", "passes"]}


def layer_of(path: str) -> str:
    layers = [layer for layer in LAYERS if path.startswith((f"{layer}/", f"{layer}."))]
    assert layers, f"{path} is in no layer: give its folder a place in LAYERS"
    return layers[0]


def may_include(source: str, header: str) -> bool:
    layer = layer_of(source)
    return layer_of(header) in ONLY_FROM.get(layer, LAYERS[: LAYERS.index(layer) + 1])


def includes(folder: str) -> list[tuple[str, str]]:
    """Each source file with each of the tree's headers that it includes, both relative to the root."""
    found = []
    for source in (ROOT / folder).rglob("*.[chly]"):
        for name in INCLUDE.findall(source.read_text()):
            headers = [path.resolve() for path in (source.parent / name, ROOT / name) if path.is_file()]
            found += [(str(source.relative_to(ROOT)), str(path.relative_to(ROOT))) for path in headers[:1]]
    return found


@pytest.mark.parametrize("folder", sorted({layer.split("/")[0] for layer in LAYERS}))
def test_includes_follow_the_order_of_folders(folder):
    found = includes(folder)
    assert found
    assert [
        f"{source} includes {header}" for source, header in found if not may_include(source, header)
    ] == []


def test_the_rule_refuses_an_include_against_the_order():
    assert may_include("compiler/cli/run.c", "compiler/driver.h")
    assert not may_include("compiler/driver.c", "compiler/cli/options.h")
    assert not may_include("runtime/api/plan.c", "base/memory.h")
