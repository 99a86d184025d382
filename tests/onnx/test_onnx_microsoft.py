"""The operators that ONNX Runtime's optimisers write, against ONNX Runtime."""

import re

import numpy as np
import pytest

from harness import assert_close
from onnx_text import assert_as_onnxruntime, run_onnxruntime, save

SHAPES = {
    "x": (2, 5, 16), "skip": (2, 5, 16), "memory": (2, 7, 16), "token": (2, 1, 16),
    "rows": (5, 16), "g": (16,), "b": (16,), "w": (16, 16), "image": (2, 4, 6, 6), "filters": (4, 4, 3, 3),
    "four": (4,), "qkv": (16, 48), "qkv_bias": (48,),
    "past": (2, 2, 2, 3, 8), "cache": (2, 2, 3, 8), "scores": (1, 2, 5, 5), "cos": (12, 4),
    "sin": (12, 4), "narrow": (2, 5, 8), "narrow_token": (2, 1, 8), "one_head": (2, 1, 6, 8),
    "swapped": (5, 2, 16), "wide": (2, 5, 32), "nothing": (2, 1, 0, 8),
}  # fmt: skip
INTEGERS = {
    "ids": [[1, 4, 2], [0, 3, 3]], "used": [[1, 1, 1], [1, 1, 0]], "ends": [5, 3], "spans": [5, 4, 0, 2],
    "mask": [[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]], "pairs": np.triu(np.ones((2, 5, 5))), "prompt_last": [4, 4],
    "last": [5, 3], "next": [6, 6],
}  # fmt: skip
CONSTANTS = {"places": [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7]], "offset": [2]}
CONSTANTS |= {name: np.int32(value) for name, value in {"five": 5, "six": 6, "seven": 7}.items()}
GROUPED = "GroupQueryAttention<num_heads=2, kv_num_heads=1"
# The outputs, and the node.
FUSED = [
    ("y", "Gelu(x)"),
    ("y", "BiasGelu(x, b)"),
    ("y", "FastGelu(x, b)"),
    ("y", "QuickGelu<alpha=1.5>(x)"),
    ("y", 'FusedConv<activation="Relu", pads=[1, 1, 1, 1]>(image, filters, four, image)'),
    ("y", 'FusedConv<activation="Clip", activation_params=[0.0, 0.5], strides=[2, 2]>(image, filters)'),
    ("y", 'FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4]>(image, filters)'),
    ("y", 'FusedConv<activation="LeakyRelu", activation_params=[0.2]>(image, filters)'),
    (
        "y",
        'FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1, alpha=0.5, beta=2.0>(rows, w, b)',
    ),
    (
        "y",
        'FusedGemm<activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.1>(rows, w, b)',
    ),
    ("y", 'FusedGemm<activation="Elu", activation_alpha=1.0, alpha=2.0>(rows, w, b)'),
    ("y", "FusedMatMul<alpha=0.25, transB=1>(x, memory)"),
    ("y", "FusedMatMul<transA=1, transBatchA=1>(swapped, x)"),
    ("y", 'CDist<metric="euclidean">(rows, w)'),
    ("y, , , s", "SkipLayerNormalization<epsilon=1e-5>(x, skip, g, b, g)"),
    ("y, , , s", "SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, skip, g)"),
    ("y, n, s", "EmbedLayerNormalization(ids, used, rows, w, w, g, b, used)"),
    ("y, n", "EmbedLayerNormalization(ids, , rows, w, , g, b, , ids)"),
]
ATTENTION = [
    ("y", "Attention<num_heads=2>(x, qkv, qkv_bias, ends)"),
    ("y", "Attention<num_heads=2, scale=0.2>(x, qkv, qkv_bias, spans)"),
    ("y", "Attention<num_heads=2, qkv_hidden_sizes=[8, 8, 32]>(x, qkv, qkv_bias, pairs, , scores)"),
    ("y", "Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, ends)"),
    ("y, p", "Attention<num_heads=2, unidirectional=1>(x, qkv, qkv_bias, , past)"),
    ("y", "MultiHeadAttention<num_heads=2>(x, skip, skip, qkv_bias, mask, scores)"),
    ("y", "MultiHeadAttention<num_heads=2>(x, memory, memory)"),
    ("y", "MultiHeadAttention<num_heads=2>(x, cache, cache, qkv_bias)"),
    ("y, k, v", "MultiHeadAttention<num_heads=2, unidirectional=1>(x, skip, x, qkv_bias, , , cache, cache)"),
    ("y", "RotaryEmbedding(x, places, cos, sin)"),
    ("y", "RotaryEmbedding<interleaved=1, num_heads=1, rotary_embedding_dim=8>(x, offset, cos, sin)"),
    ("y, k, v", f"{GROUPED}, softcap=1.5>(x, narrow, narrow, nothing, nothing, prompt_last, five)"),
    ("y, k, v", f"{GROUPED}, local_window_size=2>(wide, , , nothing, nothing, prompt_last, five)"),
    ("y, k, v", f"{GROUPED}>(token, narrow_token, narrow_token, one_head, one_head, next, seven)"),
    ("y, k, v", f"{GROUPED}>(token, narrow_token, narrow_token, one_head, one_head, last, six)"),
]


def model_of(mpc, rng, nodes):
    lines = [re.sub(r"\w+", rf"\g<0>{i}", outputs) for i, (outputs, _) in enumerate(nodes)]
    body = "\n".join(
        f"{outputs} = com.microsoft.{node}" for outputs, (_, node) in zip(lines, nodes, strict=True)
    )
    inputs = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in SHAPES.items()}
    inputs |= {name: np.int32(values) for name, values in INTEGERS.items()}
    inputs = {name: value for name, value in inputs.items() if re.search(rf"\b{name}\b", body)}
    return save(mpc, body, inputs, ", ".join(re.findall(r"\w+", " ".join(lines))), **CONSTANTS), inputs


@pytest.mark.parametrize("nodes", [FUSED, ATTENTION], ids=["fused", "attention"])
def test_operators(mpc, rng, target, nodes):
    assert_as_onnxruntime(mpc, *model_of(mpc, rng, nodes), target)


def test_grouped_attention_rotates_at_each_row_s_place(mpc, rng):
    inputs = {"q": (2, 1, 32), "k": (2, 1, 16), "past": (2, 1, 6, 16), "cos": (9, 8), "sin": (9, 8)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in inputs.items()}
    body = f"y, pk, pv = com.microsoft.{GROUPED}, do_rotary=1>(q, k, k, past, past, last, six, cos, sin)"
    assert_as_onnxruntime(
        mpc, save(mpc, body, inputs, "y, pk, pv", last=np.int32([5, 2]), **CONSTANTS), inputs
    )


def test_operators_that_only_its_gpu_runs(mpc, rng):
    """Against the nodes that they are fused from."""
    inputs = {"x": (2, 5, 5, 4), "w": (6, 3, 3, 4), "c": (4,), "each": (2, 4), "m": (4, 3)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in inputs.items()}
    fused = """conv = com.microsoft.NhwcConv<pads=[1, 0, 1, 0]>(x, w)
        norm, total = com.microsoft.SkipGroupNorm<groups=2, activation=1>(x, c, c, each, c)
        gated = com.microsoft.BiasSplitGelu(x, c)
        added = com.microsoft.BiasAdd(x, c, x)
        soft = com.microsoft.BiasSoftmax<axis=3, is_inner_broadcast=0>(x, c)
        product = com.microsoft.GemmFastGelu(x, m)"""
    plain = """xt = Transpose<perm=[0, 3, 1, 2]>(x) wt = Transpose<perm=[0, 3, 1, 2]>(w)
        ct = Conv<pads=[1, 0, 1, 0]>(xt, wt) conv = Transpose<perm=[0, 2, 3, 1]>(ct)
        biased = Add(x, c) rows = Unsqueeze(each, middle) total = Add(biased, rows)
        tt = Transpose<perm=[0, 3, 1, 2]>(total) nt = GroupNormalization<num_groups=2>(tt, c, c)
        n = Transpose<perm=[0, 2, 3, 1]>(nt) gate = Sigmoid(n) norm = Mul(n, gate)
        left, right = Split<axis=3, num_outputs=2>(biased) g = Gelu(right) gated = Mul(left, g)
        added = Add(biased, x) soft = Softmax(biased)
        p = MatMul(x, m) product = Gelu<approximate="tanh">(p)"""
    names = "conv, norm, total, gated, added, soft, product"
    outputs = mpc.reference(save(mpc, fused, inputs, names), inputs)
    for name, value in run_onnxruntime(save(mpc, plain, inputs, names, 21, middle=[1, 2]), inputs).items():
        assert_close(outputs[name], value, "fp32", name)


def test_a_layout_for_one_cpu_is_refused_with_advice(mpc):
    path = save(mpc, "y = com.microsoft.nchwc.ReorderInput(x)", "float[1, 8, 2, 2] x")
    assert "optimise it with ORT_ENABLE_EXTENDED" in mpc.error(path, "--target", "host", "-o", "p.plan")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit", "mobilenet_v3"])
def test_optimised_exports(mpc, target, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    from onnx_exports import export

    export(name, "script", mpc.folder)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(mpc.folder / "optimised.onnx")
    onnxruntime.InferenceSession(mpc.folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    inputs = dict(np.load(mpc.folder / "inputs.npz"))
    assert_as_onnxruntime(mpc, mpc.folder / "optimised.onnx", inputs, target)
