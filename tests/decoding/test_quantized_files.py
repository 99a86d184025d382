"""Weights that a file has quantised go to the matrix-vector kernel as they are, whatever their layout."""

import numpy as np
import pytest

from harness import assert_close
from onnx_text import save
from variants import floats

ml_dtypes = pytest.importorskip("ml_dtypes")


def codes(rng, dtype, shape):
    if np.dtype(dtype).name.startswith("float"):
        return (8 * rng.normal(size=shape)).astype(dtype)
    return rng.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)


def check(mpc, path, inputs, target, precision):
    """Returns how many matrix-vector kernels the plan has."""
    plan = mpc.compile(path, target=target, precision=precision)
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(path, inputs)["y"], precision)
    return sum("matrix-vector kernel: " in step["notes"][-1] for step in mpc.explain(plan)["steps"])


@pytest.mark.parametrize(
    ("bits", "has_zeros"),
    [
        (4, True),
        pytest.param(4, False, marks=pytest.mark.slow_on_host),
        pytest.param(8, True, marks=pytest.mark.slow_on_host),
    ],
)
def test_two_matmul_n_bits_and_their_gate_take_one_launch(mpc, rng, target, bits, has_zeros):
    constants, lines = {}, []
    for name in "gu":
        constants[f"{name}_b"] = codes(rng, np.uint8, (24, 3, 32 * bits // 8))
        constants[f"{name}_s"] = floats(rng.uniform(0.01, 0.03, 24 * 3) * 16 / 2**bits)
        if has_zeros:
            constants[f"{name}_z"] = codes(rng, np.uint8, 24 * -(-3 * bits // 8))
        operands = ", ".join(key for key in constants if key[0] == name)
        lines.append(
            f"{name} = com.microsoft.MatMulNBits<K=96, N=24, bits={bits}, block_size=32>(x, {operands})"
        )
    inputs = {"x": floats(rng.normal(size=(1, 2, 96)))}
    path = save(mpc, " ".join([*lines, "t = Tanh(g) y = Mul(t, u)"]), inputs, **constants)
    assert check(mpc, path, inputs, target, "fp16") == 1
    assert len(mpc.explain(path, target="host", precision="fp16")["steps"]) == 1


SCALES = {"tensor": ((), ""), "channel": ((21,), "<axis=1>"), "group": ((3, 21), "<axis=0, block_size=64>")}


@pytest.mark.slow_on_host
@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
def test_every_type_with_the_columns_innermost(mpc, rng, target, dtype, scales):
    shape, attributes = SCALES[scales]
    constants = {"q": codes(rng, dtype, (192, 21)), "s": floats(rng.uniform(0.01, 0.03, shape))}
    if "int" in dtype:
        constants["z"] = np.asarray(codes(rng, dtype, shape))
    inputs = {"x": floats(rng.normal(size=(3, 192)))}
    body = f"w = DequantizeLinear{attributes}({', '.join(constants)}) y = MatMul(x, w)"
    assert check(mpc, save(mpc, body, inputs, opset=21, **constants), inputs, target, "fp16") == 1


@pytest.mark.slow_on_host
def test_odd_columns_are_not_padded_for_a_gemm(mpc, rng, target):
    constants = {"q": codes(rng, "int8", (1024, 2001)), "s": floats(rng.uniform(0.01, 0.03, 2001))}
    inputs = {"x": floats(rng.normal(size=(32, 1024)))}
    path = save(mpc, "w = DequantizeLinear<axis=1>(q, s) y = MatMul(x, w)", inputs, opset=21, **constants)
    assert check(mpc, path, inputs, target, "fp16") == 1


@pytest.mark.slow_on_host
def test_a_nan_among_fp8_weights_reaches_its_column(mpc, rng, target):
    constants = {"q": codes(rng, "float8_e4m3fn", (64, 8)), "s": floats(0.5)}
    constants["q"][5, 3] = np.nan
    inputs = {"x": floats(rng.normal(size=(1, 64)))}
    path = save(mpc, "w = DequantizeLinear(q, s) y = MatMul(x, w)", inputs, opset=21, **constants)
    assert np.isnan(mpc.run(path, inputs, target=target, precision="fp32")["y"][0]).tolist() == [
        i == 3 for i in range(8)
    ]
