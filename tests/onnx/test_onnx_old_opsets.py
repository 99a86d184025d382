"""Opsets 7 to 10, against ONNX Runtime."""

import numpy as np
import pytest

from onnx_text import assert_as_onnxruntime, save

EVERY = [
    "Clip<min=-0.5, max=0.25>(x)",
    "Clip<max=0.25>(x)",
    "Dropout<ratio=0.3>(x)",
    "Pad<pads=[0, 0, 1, 2, 0, 1, 0, -1], value=1.5>(x)",
    'Pad<pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect">(x)',
    "Max(x, x, x)",
    "Mean(x, x)",
    "Softmax<axis=2>(x)",
    "ConvTranspose<strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 1]>(x, w)",
    "ConvTranspose<strides=[2, 2], output_shape=[10, 14]>(x, w)",
    'ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w)',
    "AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)",
    "ThresholdedRelu<alpha=0.5>(x)",
]
BEFORE_10 = [
    "Slice<starts=[1, -3], ends=[100, -1], axes=[2, 3]>(x)",
    "Slice<starts=[0, 1], ends=[1, 2]>(x)",
    "Affine<alpha=2.0, beta=1.0>(x)",
    "ScaledTanh<alpha=2.0, beta=0.5>(x)",
    "ParametricSoftplus<alpha=2.0, beta=0.5>(x)",
    "ImageScaler<scale=2.0, bias=[1.0, 2.0, 3.0]>(x)",
    "Crop<border=[1, 2, 3, 1]>(x)",
    "Crop<border=[1, 2, 0, 0], scale=[2, 3]>(x)",
    "DynamicSlice(x, one, three, two)",
]
BY_OPSET = {
    7: [
        *BEFORE_10,
        "Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)",
        'Upsample<scales=[1.0, 1.0, 2.5, 2.0], mode="linear">(x)',
        "BatchNormalization<spatial=1>(x, c, c, c, c)",
        "BatchNormalization<spatial=0>(x, each, each, each, each)",
    ],
    9: [*BEFORE_10, "Upsample(x, up)", "OneHot(two, three, pair)", "Scatter(c, two, half)"],
    10: ["Resize(x, up)", "Resize(x, mixed)", 'Resize<mode="linear">(x, mixed)'],
}


@pytest.mark.parametrize("opset", BY_OPSET)
def test_old_forms(mpc, rng, opset):
    inputs = {"x": rng.standard_normal((2, 3, 5, 7), np.float32)}
    nodes = {f"y{i}": node for i, node in enumerate(EVERY + BY_OPSET[opset])}
    constants = {"w": rng.standard_normal((3, 2, 3, 3), np.float32), "c": [1.0, 2.0, 3.0], "half": [0.5]}
    constants |= {"up": [1, 1, 3, 1.7], "mixed": [1, 1, 0.6, 1.5], "pair": [2.0, 5.0], "one": [1], "two": [2]}
    constants["each"] = rng.random((3, 5, 7), np.float32) + 0.5
    body = "\n".join(f"{name} = {node}" for name, node in nodes.items())
    assert_as_onnxruntime(
        mpc, save(mpc, body, inputs, ", ".join(nodes), opset, three=[3], **constants), inputs
    )
