"""safetensors files whose weights are FP8, with their scales."""

import json

import numpy as np
import pytest

from harness import assert_close

ml_dtypes = pytest.importorskip("ml_dtypes")

RANDOM = np.random.default_rng(0)
SPELLINGS = {"float32": "F32", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
MODEL = "input x: f32[40, 320]\noutput y = x |> fc: linear(192, bias = false)"
X = RANDOM.standard_normal((40, 320), np.float32)


def save(mpc, tensors):
    header, data = {}, b""
    for key, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[key] = {"dtype": SPELLINGS[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path = mpc.path(".safetensors")
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def checkpoint(mpc, key, shape, block, dtype=ml_dtypes.float8_e4m3fn):
    """The file, and the weight that it stands for."""
    codes = (30 * RANDOM.standard_normal((192, 320))).astype(dtype)
    scales = np.asarray(RANDOM.uniform(1e-3, 3e-3, shape), np.float32)
    grid = scales.reshape(len(scales) if shape else 1, -1).repeat(block[0], 0).repeat(block[1], 1)
    path = save(mpc, {"fc.weight": codes} | ({key: scales} if key else {}))
    return path, np.float32(codes) * (grid[:192, :320] if key else 1)


@pytest.mark.parametrize(
    ("key", "shape", "block", "dtype"),
    [
        (None, (), (192, 320), ml_dtypes.float8_e5m2),
        ("fc.scale_weight", (), (192, 320), ml_dtypes.float8_e4m3fn),
        ("fc.weight_scale", (192, 1), (1, 320), ml_dtypes.float8_e4m3fn),
        ("fc.weight_scale", (192, 10), (1, 32), ml_dtypes.float8_e4m3fn),
        ("fc.weight_scale_inv", (2, 3), (128, 128), ml_dtypes.float8_e4m3fn),
    ],
)
def test_scales(mpc, target, key, shape, block, dtype):
    path, weight = checkpoint(mpc, key, shape, block, dtype)
    y = mpc.run(MODEL, {"x": X}, weights=path, target=target, precision="fp32")["y"]
    assert_close(y, X @ weight.T, "fp32")


def test_weights_keep_their_size_unless_they_can_be_replaced(mpc):
    path, weight = checkpoint(mpc, "fc.weight_scale", (192,), (1, 320))
    assert mpc.compile(MODEL, weights=path, target="host", precision="fp16").stat().st_size < 2 * weight.size
    y = mpc.run(MODEL, {"x": X}, weights=path, target="host", precision="fp32", refit=True)["y"]
    assert_close(y, X @ weight.T, "fp32")


def test_scales_that_fit_no_blocks_are_refused(mpc):
    path, _ = checkpoint(mpc, "fc.weight_scale", (7, 1), (28, 320))
    message = mpc.error(*mpc.arguments(MODEL, weights=path, target="host"), "-o", "m.plan")
    assert "'fc.weight_scale' as f32[7, 1], but the weight is f32[192, 320]" in message


@pytest.mark.parametrize("key", ["fc.scale", "fc.weight._scale"])
def test_scales_under_an_unknown_key_are_not_left_out(mpc, key):
    path, _ = checkpoint(mpc, key, (), (192, 320))
    message = mpc.error(*mpc.arguments(MODEL, weights=path, target="host"), "-o", "m.plan")
    assert f"'{key}' beside it; rename that to 'fc.weight_scale'" in message
