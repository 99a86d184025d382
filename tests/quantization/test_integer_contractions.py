"""Quantised models multiply their codes: exactly, and however the step is run."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest

import harness
import mpc as package_
from guarded import labels
from harness import assert_close, relative_error
from onnx_text import assert_as_onnxruntime, onnx, run_onnxruntime, save
from pretrained import folder_of
from quantized import codes, ml_dtypes, normal, onnx_reference, scales


def maths(mpc, path, **options):
    """How each contraction with a step of its own multiplies."""
    steps = mpc.explain(path, target="host", no_variants=True, seconds=0.001, **options)["steps"]
    return [step["math"] for step in steps if step["kind"] != "kernel"]


def integer_matmuls(mpc):
    """Every pair of types, with odd sizes, batches, and zero points by tensor, row and column."""
    inputs, constants, lines = {}, {}, []
    for i, (a, b) in enumerate(
        [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8), (np.int8, np.uint8)]
    ):
        inputs[f"a{i}"] = codes(a, *[(19, 45), (2, 33, 32), (2, 3, 7, 20), (1, 1)][i])
        (inputs if i == 2 else constants)[f"b{i}"] = codes(b, *[(45, 24), (32, 16), (3, 20, 5), (1, 9)][i])
        (inputs if i == 0 else constants)[f"za{i}"] = codes(a, *[(), (2, 33, 1), (), ()][i])
        constants[f"zb{i}"] = codes(b, *[(24,), (), (), (9,)][i])
        lines.append(f"y{i} = MatMulInteger(a{i}, b{i}, za{i}, zb{i})")
    given = {name: np.int64(value) for name, value in (inputs | constants).items()}
    expected = {
        f"y{i}": (given[f"a{i}"] - given[f"za{i}"]) @ (given[f"b{i}"] - given[f"zb{i}"]) for i in range(4)
    }
    return save(mpc, " ".join(lines), inputs, ", ".join(expected), **constants), inputs, expected


def integer_convolutions(mpc):
    """Padding must stand for the zero point, be it the lowest code, another, or known only at run time."""
    inputs = {"x": codes(np.uint8, 2, 5, 9, 8), "z": np.uint8(77), "line": codes(np.uint8, 2, 16, 11)}
    constants = {
        "w": codes(np.uint8, 8, 5, 3, 2),
        "zw": np.uint8(101),
        "nought": np.uint8(0),
        "mid": np.uint8(128),
    }
    constants |= {"taps": codes(np.uint8, 3, 16, 3), "each": codes(np.uint8, 5, 1, 3, 3)}
    lines = {
        "late": "<pads=[1, 0, 2, 1], strides=[2, 1]>(x, w, z, zw)",
        "lowest": "<pads=[2, 2, 2, 2], dilations=[2, 3]>(x, w, nought, zw)",
        "middle": "<pads=[1, 1, 1, 1]>(x, w, mid, mid)",
        "along": "<pads=[1, 1]>(line, taps, zw)",
        "depthwise": "<group=5, pads=[1, 1, 1, 1]>(x, each, z, zw)",
    }
    body = " ".join(f"{name} = ConvInteger{line}" for name, line in lines.items())
    path = save(mpc, body, inputs, ", ".join(lines), **constants)
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    return path, inputs, run_onnxruntime(path, inputs)


WAYS = {
    "compiled": ({}, {}),
    "floats": ({"disable": "integer"}, {}),
    "loops": ({"no_libraries": True}, {"MPC_FAMILIES": ""}),
    "eager": ({"eager": True}, {}),
}


@pytest.mark.parametrize("model", [integer_matmuls, integer_convolutions])
@pytest.mark.parametrize(
    "way", [way if way == "compiled" else pytest.param(way, marks=pytest.mark.slow_on_host) for way in WAYS]
)
def test_integer_sums_are_exact(mpc, target, model, way):
    path, inputs, expected = model(mpc)
    options, env = WAYS[way]
    for name, value in mpc.run(path, inputs, target=target, env=env, **options).items():
        assert value.dtype == np.int32
        np.testing.assert_array_equal(value, expected[name], err_msg=name)
    if way == "compiled":
        assert maths(mpc, path) == ["int8"] * 4


def qdq_network(mpc, dtype=np.int8):
    """As static quantisation writes it: pairs around each layer, scales by channel, and biases in i32."""
    is_float = "float" in np.dtype(dtype).name
    constants = {"s": 0.03, "t": 0.05, "z": np.asarray(0 if is_float else 3).astype(dtype)}
    constants["low"] = np.asarray(0 if is_float else ml_dtypes.iinfo(dtype).min).astype(dtype)
    for name, shape in {"a": (16, 3, 3, 3), "b": (24, 16, 3, 3), "c": (10, 24 * 9)}.items():
        constants |= {name: codes(dtype if is_float else np.int8, *shape), f"s{name}": scales(shape[0]) / 10}
    constants["bias"] = np.int32(codes(np.int8, 16))
    body = """
        qx = QuantizeLinear(x, s, z) dx = DequantizeLinear(qx, s, z) da = DequantizeLinear<axis=0>(a, sa)
        shift = DequantizeLinear<axis=0>(bias, sa)
        h = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(dx, da, shift) r = Relu(h)
        qh = QuantizeLinear(r, t, low) dh = DequantizeLinear(qh, t, low) db = DequantizeLinear<axis=0>(b, sb)
        g = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(dh, db)
        qg = QuantizeLinear(g, t, z) dg = DequantizeLinear(qg, t, z)
        flat = Flatten(dg) dc = DequantizeLinear<axis=0>(c, sc) y = Gemm<transB=1>(flat, dc)"""
    inputs = {"x": normal(3, 3, 12, 12)}
    return save(mpc, body, inputs, opset=21, **constants), inputs


def test_pairs_become_integer_contractions_and_auto_leaves_their_roundings(mpc, target):
    path, inputs = qdq_network(mpc)
    assert maths(mpc, path) == ["int8"] * 3
    assert_close(mpc.run(path, inputs, target=target)["y"], run_onnxruntime(path, inputs)["y"], "fp32")


def test_requantising_joins_the_tensor_core_kernel(mpc, target, monkeypatch):
    if target == "host":
        monkeypatch.setattr(harness, "BINARY", harness.BINARY.parent / "tests/mpc_emulating")
    mpc.environment |= {"MPC_ALWAYS_FUSE": "1"}
    path, inputs = qdq_network(mpc, np.uint8)
    plan = mpc.compile(path, target=target, tune="off")
    assert any("Conv" in label and "Relu" in label for label in labels(mpc, plan))
    assert_close(mpc.run(plan, inputs)["y"], run_onnxruntime(path, inputs)["y"], "fp32")


@pytest.mark.slow
def test_fp8_pairs(mpc):
    path, inputs = qdq_network(mpc, ml_dtypes.float8_e4m3fn)
    assert maths(mpc, path) == ["fp8"] * 3
    assert_close(mpc.run(path, inputs, target="host")["y"], onnx_reference(path, inputs)["y"], "fp32")


def test_scales_along_k_stay_floats(mpc, target):
    inputs = {"x": normal(40, 32)}
    body = """q = QuantizeLinear(x, s) a = DequantizeLinear(q, s)
        b = DequantizeLinear<axis=0>(w, t) y = MatMul(a, b)"""
    path = save(mpc, body, inputs, s=0.02, w=codes(np.int8, 32, 16), t=scales(32))
    assert_as_onnxruntime(mpc, path, inputs, target)
    assert "int8" not in maths(mpc, path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_kernels_compile(mpc, architecture):
    for path in (
        qdq_network(mpc)[0],
        qdq_network(mpc, ml_dtypes.float8_e4m3fn)[0],
        integer_convolutions(mpc)[0],
    ):
        mpc.compile(path, target=architecture, tune="off")


@pytest.mark.slow
@pytest.mark.large
def test_the_published_int8_minilm(mpc, target):
    """On each input mpc is as near to ONNX Runtime as that is to its own optimised run, or within 1e-2.

    Or else the two first part at a tie: floats that agree to FP32's last bits lie on either side of the
    middle between two codes. Every later layer magnifies that one code, as it does for arithmetic in float64.
    """
    import onnxruntime
    from transformers import AutoTokenizer

    file, length = "onnx/model_quantized.onnx", 24
    folder = folder_of("Xenova/all-MiniLM-L6-v2", ["*.json", file])
    texts = re.findall(r"(?<=\. )[A-Z][a-z ,]{60,220}\.", " ".join(" ".join(topics.values()).split()))
    tokens = AutoTokenizer.from_pretrained(folder)(
        list(dict.fromkeys(texts))[:24],
        padding="max_length",
        max_length=length,
        truncation=True,
        return_tensors="np",
        return_token_type_ids=True,
    )
    model, path = onnx.load(folder / file), mpc.path(".onnx")
    quantisers = [(n.input[0], n.output[0]) for n in model.graph.node if n.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for pair in quantisers for name in pair)
    onnx.save(model, path)
    plan = package_.compile(
        path, set={"batch_size": 2, "sequence_length": length}, device="cpu" if target == "host" else "cuda"
    )
    optimised, result, n_tied = onnxruntime.InferenceSession(folder / file), "last_hidden_state", 0
    for row in range(0, 24, 2):
        inputs = {key: value[row : row + 2] for key, value in tokens.items()}
        plain = run_onnxruntime(path, inputs)
        found = dict(zip(plain, plan(**inputs), strict=True))
        for values, coded in quantisers:
            assert relative_error(found[values], plain[values]) < 1e-6, values
            moved = np.abs(np.int32(found[coded]) - plain[coded])
            if moved.any():
                assert moved.max() == 1, coded
                assert moved.sum() <= 3, coded
                break
        else:
            assert relative_error(found[result], plain[result]) < 1e-6
        allowed = max(1e-2, relative_error(optimised.run(None, inputs)[0], plain[result]))
        n_tied += relative_error(found[result], plain[result]) > allowed
    print(f"{n_tied} of 12 inputs are beyond the bound, each after a tie")
    assert n_tied <= 6
