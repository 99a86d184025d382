"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import pytest

from harness import assert_close

onnx = pytest.importorskip("onnx")


def signature(name, array):
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    return f"{element}{list(array.shape) if array.ndim else ''} {name}"


def build(body, inputs, outputs="y", opset=18, functions="", **initialisers):
    """`inputs` is arrays by name, or their declarations. `outputs` are names; keywords are initialisers."""
    if isinstance(inputs, dict):
        inputs = ", ".join(signature(name, array) for name, array in inputs.items())
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1, "ai.onnx.ml": 4]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    for name, value in initialisers.items():
        array = np.asarray(value)
        plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.float32(array) if plain_float else array, name)
        )
    return model


def save(mpc, *arguments, **options):
    path = mpc.path(".onnx")
    onnx.save(build(*arguments, **options), path)
    return path


def run_onnxruntime(model, inputs):
    """With its graph optimisations off, which have faults of their own."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_as_onnxruntime(mpc, path, inputs, target="host", precision="fp32", **options):
    expected = run_onnxruntime(path, inputs)
    outputs = mpc.run(path, inputs, target=target, precision=precision, **options)
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        assert outputs[name].dtype == value.dtype, name
        assert_close(outputs[name], value, precision, name)
