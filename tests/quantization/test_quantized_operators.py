"""ONNX's operators on quantised tensors, against ONNX Runtime and ONNX's own reference."""

import numpy as np
import pytest

from harness import assert_close
from onnx_text import assert_as_onnxruntime, run_onnxruntime, save
from quantized import codes, ml_dtypes, normal, onnx_reference, scales

NARROW = [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def test_every_type_rounds_alike_by_tensor_channel_and_group(mpc, target, rng):
    """Each is applied to an input, and to a weight that stays narrow. The groups of 5 leave a ragged one."""
    forms = {"tensor": ((), ""), "row": ((7,), "<axis=0>"), "group": ((7, 5), "<axis=1, block_size=5>")}
    forms["even"] = ((4, 24), "<axis=0, block_size=2>")
    x = normal(7, 24) * np.float32(10.0 ** rng.uniform(-4, 1, (7, 24)))
    lines, outputs, constants = [], [], {}
    for dtype in [*NARROW, np.uint16]:
        for form, (shape, how) in forms.items():
            n = f"{np.dtype(dtype).name}_{form}"
            zero = np.zeros(shape, dtype) if "float" in n else codes(dtype, *shape)
            constants |= {f"s_{n}": scales(*shape), f"z_{n}": zero, f"w_{n}": codes(dtype, 7, 24)}
            lines += [
                f"q_{n} = QuantizeLinear{how}(x, s_{n}, z_{n})",
                f"x_{n} = DequantizeLinear{how}(q_{n}, s_{n}, z_{n})",
                f"y_{n} = DequantizeLinear{how}(w_{n}, s_{n}, z_{n})",
            ]
            outputs += [f"x_{n}", f"y_{n}"]
    path = save(mpc, "\n".join(lines), {"x": x}, ", ".join(outputs), opset=21, **constants)
    expected = onnx_reference(path, {"x": x})
    for actual in mpc.run(path, {"x": x}, target=target), mpc.reference(path, {"x": x}):
        for name, value in expected.items():
            np.testing.assert_allclose(actual[name], value, rtol=2e-7, err_msg=name)


@pytest.mark.slow_on_host
def test_fp8_rounds_at_every_tie(mpc, target):
    for dtype in NARROW[-2:]:
        values = np.unique(np.float32(np.arange(256, dtype=np.uint8).view(dtype)))
        values = values[np.isfinite(values)]
        ties = (values[1:] + values[:-1]) / 2
        x = np.concatenate([values, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
        x = np.float32([*x, 1e9, -np.inf, np.nan])
        body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
        path = save(mpc, body, {"x": x}, opset=21, s=1.0, z=np.zeros((), dtype))
        expected = np.float32(np.clip(x, values[0], values[-1]).astype(dtype))
        np.testing.assert_array_equal(mpc.run(path, {"x": x}, target=target)["y"], expected)
        np.testing.assert_array_equal(mpc.reference(path, {"x": x})["y"], expected)


def n_bits(k, n, block, bits, zeros):
    blocks = -(-k // block)
    constants = {"b": codes(np.uint8, n, blocks, block * bits // 8), "s": scales(n * blocks)}
    if zeros == "packed":
        constants["z"] = codes(np.uint8, n * -(-blocks * bits // 8))
    elif zeros == "float":
        constants["z"] = 7 + normal(n * blocks)
    operands = "x, b, s, z" if zeros else "x, b, s"
    return (
        f"y = com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}>({operands})",
        constants,
    )


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed")])
def test_matmul_n_bits(mpc, target, bits, zeros):
    body, constants = n_bits(72, 11, 16, bits, zeros)
    inputs = {"x": normal(2, 19, 72)}
    assert_as_onnxruntime(mpc, save(mpc, body, inputs, **constants), inputs, target)


def test_a_four_bit_weight_keeps_its_size(mpc):
    body, constants = n_bits(1024, 512, 128, 4, "packed")
    path = save(mpc, body, {"x": normal(64, 1024)}, **constants)
    assert mpc.compile(path, target="host", precision="fp16").stat().st_size < 1.2 * 1024 * 512 / 2


def test_dynamic_quantization(mpc, target):
    inputs = {"x": normal(5, 33), "low": -np.abs(normal(40)), "none": np.zeros(3, np.float32)}
    body = " ".join(f"q_{x}, s_{x}, z_{x} = DynamicQuantizeLinear({x})" for x in inputs)
    outputs = ", ".join(f"{part}_{x}" for x in inputs for part in "qsz")
    assert_as_onnxruntime(mpc, save(mpc, body, inputs, outputs), inputs, target)


def test_onnx_runtimes_operators(mpc, target):
    """A result that is quantised may fall on the other side of a tie."""
    inputs = {"x": codes(np.uint8, 2, 4, 6, 6), "m": codes(np.uint8, 5, 24), "f": normal(5, 24)}
    lines = {
        "add": "QLinearAdd(x, s, z, x, t, z, u, z)",
        "mul": "QLinearMul(x, s, z, x, t, z, u, z)",
        "sigmoid": "QLinearSigmoid(x, s, z, t, z)",
        "leaky": "QLinearLeakyRelu<alpha=0.2>(x, s, z, t, z)",
        "pool": "QLinearAveragePool<kernel_shape=[2, 2]>(x, s, z, t, z)",
        "mean": "QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, z)",
        "softmax": "QLinearSoftmax<axis=-1, opset=13>(m, s, z, share, nought)",
        "concat": "QLinearConcat<axis=1>(u, z, x, s, z, x, t, z)",
        "where": "QLinearWhere(chosen, x, s, z, x, t, z, u, z)",
        "conv": "QLinearConv<channels_last=1, pads=[1, 0, 0, 1]>(x, s, z, filters, ws, nought, u, z, c)",
        "largest": "NhwcMaxPool<kernel_shape=[2, 3], pads=[1, 1, 1, 1]>(x)",
        "gemm": "QGemm<alpha=0.5>(m, s, z, w, ws, wz, c, u, z)",
        "to_float": "MatMulIntegerToFloat(m, w, s, ws, z, wz, ws)",
        "dynamic": "DynamicQuantizeMatMul(f, w, ws, wz, ws)",
    }
    constants = {
        "s": 0.021,
        "t": 0.013,
        "u": 0.11,
        "share": 1 / 256,
        "z": np.uint8(119),
        "nought": np.uint8(0),
    }
    constants |= {"w": codes(np.uint8, 24, 9), "ws": scales(9), "wz": codes(np.uint8, 9)}
    constants |= {"chosen": normal(6, 6) > 0, "filters": codes(np.uint8, 9, 6, 2, 2) // 32}
    constants["c"] = np.int32(codes(np.int8, 9))
    body = " ".join(f"{name} = com.microsoft.{line}" for name, line in lines.items())
    path = save(mpc, body, inputs, ", ".join(lines), **constants)
    actual = mpc.run(path, inputs, target=target)
    for name, value in run_onnxruntime(path, inputs).items():
        if value.dtype == np.uint8:
            difference = np.abs(np.int32(actual[name]) - value)
            assert difference.max() <= 1, name
            assert difference.mean() < 0.05, name
        else:
            assert_close(actual[name], value, "fp32", name)


def test_tables_and_matrices_in_blocks(mpc, target):
    """The matrix's blocks cross its rows, and the table's last one is ragged."""
    inputs = {"x": normal(3, 25), "i": np.int64([[4, -1], [0, 4]])}
    gather = "GatherBlockQuantized<block_size=16"
    lines = {
        "fp4": "MatMulBnb4<K=25, N=7, block_size=16, quant_type=0>(x, packed, largest)",
        "nf4": "MatMulBnb4<K=25, N=7, block_size=16, quant_type=1>(x, packed, largest)",
        "nibbles": f"{gather}>(table, i, s, z)",
        "centred": f"{gather}>(bytes, i, s)",
        "shifted": f"{gather}>(bytes, i, s, zeros)",
        "whole": f"{gather}, bits=8>(wide, i, s)",
    }
    constants = {"packed": codes(np.uint8, 88), "largest": scales(11), "s": scales(6, 3)}
    constants |= {"table": codes(ml_dtypes.int4, 6, 40), "z": codes(ml_dtypes.int4, 6, 3)}
    constants |= {
        "bytes": codes(np.uint8, 6, 20),
        "zeros": codes(np.uint8, 6, 2),
        "wide": codes(np.uint8, 6, 40),
    }
    body = " ".join(f"{name} = com.microsoft.{line}" for name, line in lines.items())
    assert_as_onnxruntime(
        mpc, save(mpc, body, inputs, ", ".join(lines), opset=21, **constants), inputs, target
    )


def test_quantised_layers_of_a_transformer(mpc, target):
    inputs = {"ids": np.int32([[1, 5, 2], [0, 3, 3]]), "mask": np.int32([[1, 1, 1], [1, 1, 0]])}
    inputs["x"] = codes(np.uint8, 2, 3, 8)
    body = """
        embedded, lengths = com.microsoft.QEmbedLayerNormalization(
            ids, mask, words, places, kinds, gain, gain, mask, s, t, s, t, s, z, z, z, z, z)
        attended = com.microsoft.QAttention<num_heads=2>(x, w, c, s, ws, lengths, z, wz)
    """
    constants = {name: codes(np.uint8, rows, 8) for name, rows in [("words", 6), ("places", 4), ("kinds", 2)]}
    constants |= {"gain": codes(np.uint8, 8), "s": 0.005, "t": 0.013, "z": np.uint8(119), "c": normal(24)}
    constants |= {"w": codes(np.uint8, 8, 24), "ws": scales(24), "wz": codes(np.uint8, 24)}
    assert_as_onnxruntime(mpc, save(mpc, body, inputs, "embedded, attended", **constants), inputs, target)


def test_a_dynamically_quantised_lstm(mpc, target):
    """mpc rounds the input as ONNX Runtime does, but not the state."""
    inputs = {"x": normal(5, 3, 6), "lengths": np.int32([5, 2, 4])}
    constants = {
        "w": codes(np.uint8, 2, 6, 16),
        "ws": scales(2, 16) / 4,
        "wz": np.full((2, 16), 120, np.uint8),
    }
    constants |= {"r": codes(np.uint8, 2, 4, 16), "rs": scales(2) / 4, "rz": np.uint8([130, 125])}
    layer = 'y, h, c = {}<hidden_size=4, direction="bidirectional">({}, b, lengths{})'
    body = layer.format("com.microsoft.DynamicQuantizeLSTM", "x, w, r", ', "", "", "", ws, wz, rs, rz')
    path = save(mpc, body, inputs, "y, h, c", b=normal(2, 32), **constants)
    rounded = "q, s, z = DynamicQuantizeLinear(x) rounded = DequantizeLinear(q, s, z) "
    floats = {
        name: (np.float32(constants[name]) - constants[name + "z"].reshape(2, 1, -1)).swapaxes(1, 2)
        * constants[name + "s"].reshape(2, -1, 1)
        for name in "wr"
    }
    body = rounded + layer.format("LSTM", "rounded, w, r", "")
    exact = run_onnxruntime(save(mpc, body, inputs, "y, h, c", b=normal(2, 32), **floats), inputs)
    actual = mpc.run(path, inputs, target=target)
    for name, value in run_onnxruntime(path, inputs).items():
        assert_close(actual[name], exact[name], "fp32", name)
        assert_close(actual[name], value, "auto", name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = QuantizeLinear<axis=1>(x, three)", "must be f32[4], not f32[3]"),
        ("y = QuantizeLinear<axis=2>(x, three)", "has no axis 2"),
        ("y = QuantizeLinear<block_size=3>(x, x)", "must be f32[3, 2], not f32[3, 4]"),
        ("y = QuantizeLinear<output_dtype=1>(x, one)", "gives FP8 or integers"),
        ("y = QuantizeLinear<output_dtype=17, saturate=0>(x, one)", "always saturates"),
        ("y = Cast<to=22>(x)", "only QuantizeLinear can give the element type i4"),
        (
            "y = com.microsoft.MatMulNBits<K=4, N=3, block_size=16>(x, x, three)",
            "must be initialisers of uint8",
        ),
    ],
)
def test_refusals(mpc, body, message):
    path = save(mpc, body, {"x": normal(3, 4)}, opset=21, three=scales(3), one=1.0)
    assert message in mpc.error(path, "--target", "host", "-o", "m.plan")
