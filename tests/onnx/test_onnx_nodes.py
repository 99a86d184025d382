"""ONNX's own node tests, as the onnx package generates them, on the host target.

A case counts if mpc has its operators and element types. Inputs that mpc needs at compile time become
initialisers. Many cases are joined in one model, which shares the cost of starting mpc and the C compiler.
"""

import importlib
import os
import pkgutil
import re
import subprocess
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from harness import BINARY, ROOT, Mpc
from onnx_operators import documented_table, read_operators
from onnx_text import run_onnxruntime

onnx = pytest.importorskip("onnx")

OPERATORS = read_operators()
TYPE_NAMES = ["FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT64", "INT32", "INT16", "INT8", "UINT8", "BOOL"]
TYPES = {getattr(onnx.TensorProto, name) for name in TYPE_NAMES}
# Only quantised tensors have these, and a plan takes and gives them in a wider type.
CARRIERS = {"float8_e4m3fn": np.float32, "float8_e5m2": np.float32, "int4": np.int8, "uint4": np.uint8}
CARRIERS["uint16"] = np.int32
NARROW_TYPES = {
    getattr(onnx.TensorProto, name) for name in ["FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4", "UINT16"]
}
CASES_PER_MODEL = 48
LEAST_CASES, LEAST_SHARE = 600, 0.98
# No runtime that computes the graph as written gives these cases' expected values. They are compared with
# ONNX Runtime instead, and count as not passed. The inverse DFTs' expected values hold FP32's rounding
# where the answer is 0, by more than their tolerance, so those are compared with float64.
DISPUTED = re.compile(
    r"test_logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    r"|test_dft_inverse(_opset19)?"
)


@dataclass
class Case:
    name: str
    model: object
    inputs: dict
    outputs: dict
    tolerances: dict


def generated_cases():
    """The generators of operators that mpc lacks are left out: some take many seconds."""
    from onnx.backend.test.case import node

    supported = {name.rpartition(".")[2].lower() for name in OPERATORS} | {"rangeop"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.walk_packages(node.__path__, f"{node.__name__}."):
            if module.name.rpartition(".")[2].replace("_", "") in supported:
                importlib.import_module(module.name)
    return node._NodeTestCases


def kind(node):
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def is_supported(model):
    ports = [*model.graph.input, *model.graph.output]
    nodes = list(all_nodes(model.graph))
    casts = [attribute.i for node in nodes for attribute in node.attribute if attribute.name == "to"]
    types = TYPES | NARROW_TYPES if all("uantizeLinear" in node.op_type for node in nodes) else TYPES
    return all(kind(node) in OPERATORS for node in nodes) and types.issuperset(
        [port.type.tensor_type.elem_type for port in ports] + casts
    )


def needed_while_compiling(graph):
    names = set()
    for node in reversed(graph.node):
        known = [0, 1] if node.op_type == "Loop" else OPERATORS[kind(node)].known  # for its stacked outputs
        names.update(name for i, name in enumerate(node.input) if i in known)
        if names.intersection(node.output) and node.op_type not in ("Shape", "Size"):
            names.update(node.input[:1] if node.op_type == "CastLike" else node.input)
    return names


def by_name(ports, values):
    arrays = [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values
    ]
    return {port.name: array for port, array in zip(ports, arrays, strict=True)}


def prepare(test):
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    inputs = by_name(model.graph.input, test.data_sets[0][0])
    outputs = by_name(model.graph.output, test.data_sets[0][1])
    for name in sorted(needed_while_compiling(model.graph) & inputs.keys()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name), name))
    if DISPUTED.fullmatch(test.name) and "dft" in test.name:
        exact = np.fft.ifft(inputs["x"].astype(np.float64) @ [1, 1j], axis=1)
        outputs = {"y": np.float32(np.stack([exact.real, exact.imag], -1))}
    elif DISPUTED.fullmatch(test.name):
        model.ir_version, model.opset_import[0].version = 10, min(model.opset_import[0].version, 22)
        outputs = run_onnxruntime(model.SerializeToString(), inputs)
    return Case(test.name, model, inputs, outputs, dict.fromkeys(outputs, (test.rtol, test.atol)))


def joined(cases):
    """One model that holds the cases side by side. They have the same opset."""
    whole = Case("+".join(case.name for case in cases), onnx.ModelProto(), {}, {}, {})
    whole.model.opset_import.extend(cases[0].model.opset_import)
    for case in cases:
        whole.model.graph.MergeFrom(onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}."))
        for part in ("inputs", "outputs", "tolerances"):
            getattr(whole, part).update(
                {f"{case.name}.{key}": value for key, value in getattr(case, part).items()}
            )
    return whole


def storable(array):
    return array.astype((CARRIERS | {"bfloat16": np.float32}).get(array.dtype.name, array.dtype))


def agrees(actual, expected, relative, absolute):
    if actual.shape != expected.shape or actual.dtype != storable(expected).dtype:
        return False
    if actual.dtype.kind != "f":
        return np.array_equal(actual, storable(expected))
    # The expected values of 16-bit cases were rounded after each step, and mpc rounds less often.
    step = {"float16": 2**-10, "bfloat16": 2**-7}.get(expected.dtype.name, 0)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return np.allclose(actual, expected, max(relative, 2 * step), absolute, equal_nan=True)


def run(mpc, cases):
    """mpc's message for each case that it refuses, and the names of the outputs that are wrong."""
    whole = joined(cases)
    own = Mpc(Path(tempfile.mkdtemp(dir=mpc.folder)), None)
    onnx.save(whole.model, own.folder / "model.onnx")
    inputs = own.inputs({name: storable(array) for name, array in whole.inputs.items()})
    command = [BINARY, "run", "model.onnx", "--target", "host", "--precision", "fp32", "--output-dir", "out"]
    result = subprocess.run(
        command + inputs, cwd=own.folder, env=os.environ | mpc.environment, capture_output=True, text=True
    )
    if result.returncode:
        blamed = [case.name for case in cases if f" node '{case.name}." in result.stderr]
        assert result.returncode == 1, f"{whole.name}\n{result.stderr}"
        assert blamed, f"{whole.name}\n{result.stderr}"
        others = [case for case in cases if case.name not in blamed]
        refused, wrong = run(mpc, others) if others else ({}, [])
        return refused | dict.fromkeys(blamed, result.stderr.strip()), wrong
    actual = {unquote(path.stem): np.load(path) for path in (own.folder / "out").iterdir()}
    return {}, [
        name for name, y in whole.outputs.items() if not agrees(actual[name], y, *whole.tolerances[name])
    ]


def in_groups(cases):
    by_opset = {}
    for case in cases:
        by_opset.setdefault(str(case.model.opset_import), []).append(case)
    for alike in by_opset.values():
        yield from (alike[start : start + CASES_PER_MODEL] for start in range(0, len(alike), CASES_PER_MODEL))


@pytest.mark.large
@pytest.mark.parametrize("which", ["single", pytest.param("all", marks=pytest.mark.slow)])
def test_node_cases(mpc, which):
    """Most of the time goes to the cases that repeat another with its operator expanded into others."""
    tests = [test for test in generated_cases() if which == "all" or "_expanded" not in test.name]
    tests = [test for test in tests if "bernoulli" not in test.name]  # they expect NumPy's random numbers
    cases = [prepare(test) for test in tests if is_supported(test.model)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda group: run(mpc, group), in_groups(cases)))
    refused = [message for messages, _ in results for message in messages.values()]
    passed = len(cases) - len(refused) - sum(bool(DISPUTED.fullmatch(case.name)) for case in cases)
    print(f"{passed} of {len(cases)} cases pass. Refused:", *refused, sep="\n")
    wrong = [name for _, names in results for name in names]
    assert not wrong, "\n".join(wrong)
    assert passed >= max(LEAST_CASES, LEAST_SHARE * len(cases))


@pytest.mark.slow
def test_every_case_of_quantisation_passes(mpc):
    tests = [test for test in generated_cases() if re.search("quantizelinear|qlinear|integer", test.name)]
    cases = [prepare(test) for test in tests if is_supported(test.model)]
    assert len(cases) >= 30
    for group in in_groups(cases):
        assert run(mpc, group) == ({}, [])


def test_the_documented_table_is_current():
    assert documented_table() in (ROOT / "docs/reference/onnx.md").read_text(), (
        "run tests/support/onnx_operators.py"
    )
