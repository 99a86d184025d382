"""Each kind of operation along axes with ranges gives what it does at fixed sizes."""

import numpy as np
import pytest

from ranges import compare_sizes

SEQUENCE = """
param b = 2, s = 3
input x: f32[b, s, 4]
input ids: i64[b, s]
"""
SEQUENCE_CASES = {
    "reductions": [
        "sum(x, 1)", "mean(x, [0, 1])", "amax(x - 9, 1)", "amin(x + 9, 0)", "prod(x, 1)", "mean(x)",
        "var(x, 1, correction = 0)", "std(x, [1, 2])", "logsumexp(x, 1)", "argmax(x, 1)", "argmin(ids, 0)",
        "all(ids >= 0, 1)", "any(ids > 99)", "amax(ids - 99, 1)", "count_of(x, [0, 1]) * x",
    ],
    "norms": [
        "softmax(x, 1)", "log_softmax(x, 1)", "softmax(x, 0)", "softmax(x * arange(s)[:, none], 2)",
        "layer_norm(x, [s, 4], elementwise_affine = false)",
        "rms_norm(x, [s, 4], elementwise_affine = false)", "instance_norm(transpose(x))",
        "group_norm(transpose(x), 2, affine = false)", "normalize(x)",
    ],
    "order": [
        "cumsum(x, 1)", "cumsum(ids, 0)", "cumprod(x, 1)", "cummax(x, 1)[1]", "sort(x, 1)[0]",
        "argsort(ids, 1, true)", "topk(x, 1, 1)[0]", "topk(x, min(s, 3), 1, false)[1]", "flip(x, [0, 1])",
        "roll(x, 2, 1)",
    ],
    "slices": [
        "x[:, -1]", "x[-1, 0]", "x[:, s - 1]", "x[:, s // 2]", "x[:, 1:]", "x[:, :-1]", "x[:, -3:]",
        "x[:, ::2]", "x[:, ::-2]", "x[:, :2]", "x[:, 2:5]", "sum(x[:, 1:] - x[:, :-1], 1)",
        "narrow(x, 1, 0, (s + 1) // 2)", "x + weight('table', [9, 4])[:s]", "x[:, :0]",
        "chunk(concat([x, x * 2], 1), 2, 1)[1]",
    ],
    "joins": [
        "concat([x, x * 2], 1)", "concat([ones([b, 1, 4]), x], 1)",
        "concat([x, ones([b, 2, 4]), -x], 1)[:, -3:]", "concat([x, x], 0)", "stack([x, -x], 1)",
        "pad(x, [0, 0, 1, 2], value = 3)", "pad(x, [0, 0, 0, 9 - s])", "pad(x, [0, 0, -s % 4, 0])",
        "pad(transpose(x), [2, 3], 'replicate')", "repeat(x, 2, 3, 1)", "repeat_interleave(x, 2, 1)",
        "repeat(x[:1, :1], b, s, 1)", "zeros([b, 7 - s]) + s",
    ],
    "reshapes": [
        "reshape(x, b * s, 4)", "flatten(x)", "flatten(x, 0)", "reshape(x, s, b, 4)", "reshape(x, 2, -1)",
        "reshape(tanh(reshape(x, -1, 4) @ ones([4, 3])), b, s, 3)", "reshape(transpose(x), b, -1)",
        "flatten(x, 0, 1) * arange(b * s)[:, none]", "cumsum(flatten(ids, 0), 0)",
        "softmax(flatten(x, 0, 1), 0)", "flatten(x, 0, 1) - flatten(transpose(x, 0, 1), 0, 1)",
        "flatten(x, 0, 1)[-1]", "squeeze(x[:, :, :1], 2)",
    ],
    "positions": [
        "x * arange(s)[:, none]", "arange(s, 2 * s)", "tril(x @ transpose(x))", "x / s", "x * s ** -0.5",
        "x + log(s)", "ids % s", "tensor([b, s, 3])", "full([b], s / 3)", "sin(arange(0, s, 0.5))",
        "where(ids < s, s, 0)", "one_hot(ids, 9)", "rand([b, s, 2])",
    ],
    "lookups": [
        "ids |> words: embedding(9, 3)", "gather(x, 1, (ids % s)[:, :, none])", "x[0][ids % s]",
        "index(x, [arange(b), ids[:, 0] % s])", "arange(s + 2)[cumsum(ids * 0 + 1, 1)]",
        "scatter_reduce(zeros([b, 9]), 1, ids, x[:, :, 0], 'sum')",
        "scatter(x[:, :, 0], 1, ids[:, :1] % s, x[:, :1, 1])",
        "scatter_reduce(x[:, :, 0], 1, ids % s, x[:, :, 1], 'amax')", "bincount(flatten(ids, 0), 9)",
    ],
    "products": [
        "transpose(x) @ x", "x @ transpose(x)", "softmax(x @ transpose(x)) @ x", "x[0] @ transpose(x)",
        "einsum('bsd,bse->de', x, x)", "einsum('bsd,td->bst', x, x[0])", "attention(x, x, x)",
        "attention(x, x, x, is_causal = true)", "attention(x, x, x, (ids != 3 or arange(s) == 0)[:, none])",
        "attention(x[:, :1], x, x)", "x |> mix: multihead_attention(2, key_padding_mask = arange(s) > ids)",
        "attention(x, x[:, -2:], x[:, -2:], is_causal = true)",
    ],
    "recurrences": [
        "(x |> a: lstm(3, batch_first = true, bidirectional = true))[0]",
        "(x |> c: gru(3, bidirectional = true))[1]",
        "(x |> d: lstm(3, batch_first = true, lengths = ids[:, 0] % (s + 1)))[2]",
    ],
    "poison": [
        "sum(log(s - arange(s))[:, none] * x, 1)", "mean(x / (s - arange(s))[:, none], 1)",
        "transpose(where(arange(s)[:, none] < s, x, nan)) @ x", "arange(s)[arange(s)] + ids",
        "require(x, arange(s) < s, 'padding was checked')",
        "sum(where(arange(s)[:, none] == s - 1, nan, x)[:, :-1], 1)",
        "attention(x, x, x / (s - cumsum(ones([s, 1]), 0) + 1))", "amax(where(x > 0, inf, -inf), 1)",
        "softmax(x @ transpose(x[:, 4:])) @ x[:, 4:]", "pad(softmax(where(x > 1, x, -inf), 1), [0, 0, 0, 2])",
        "where(arange(s) < ids[:, :, none] + 1, 0, "
        "softmax(where(arange(s) < ids[:, :, none] + 1, -inf, x @ transpose(x)))) @ x",
    ],
    "infinities": [
        "attention(x, x, where(x > 0.5, inf, x))", "attention(x, x, 1 / relu(x))",
        "attention(x, x, log(relu(x)), is_causal = true)[:, -1]",
        "softmax(x @ transpose(x)) @ where(x > 0.5, -inf, x)",
    ],
}  # fmt: skip

IMAGE = """
param b = 2, h = 8, w = 8
input x: f32[b, 2, h, w]
"""
IMAGE_CASES = {
    "convolutions": [
        "x |> a: conv2d(3, 3, 1, 1) |> relu |> c: conv2d(2, 3, 2, 1) |> d: conv2d(2, 3, 1, 2, dilation = 2)",
        "x |> e: conv2d(2, 3) |> mean([2, 3])", "x |> f: conv2d(2, [2, 4], padding = 'same', groups = 2)",
        "x |> g: conv2d(2, 3, padding = 1, padding_mode = 'reflect')",
        "x |> i: conv_transpose2d(2, 3, 2, 1, 1)",
        "x[:, :, 0] |> j: conv1d(2, 3, 2, 1) |> k: conv_transpose1d(2, 4, 2)",
        "x |> l: conv2d(2, 1, 2) |> log",
    ],
    "pools": [
        "max_pool2d(x - 9, 3, 2, 1)", "max_pool2d(x, 2, ceil_mode = true)",
        "max_pool2d(x, 3, 2, 1, return_indices = true)[1]",
        "avg_pool2d(x, 3, 2, 1, count_include_pad = false)", "avg_pool2d(x, 3, 3, 1, true)",
        "avg_pool2d(x, 2)", "adaptive_avg_pool2d(x, 1)", "adaptive_avg_pool2d(x, [2, 3])",
        "adaptive_max_pool2d(x, 3)",
    ],
    "resizes": [
        "interpolate(x, scale_factor = 2)", "interpolate(x, scale_factor = 1.5, mode = 'bilinear')",
        "interpolate(x, [13, 2])", "interpolate(x, [2 * h, 14], mode = 'bilinear', align_corners = true)",
        "interpolate(x, scale_factor = 2, mode = 'bicubic')", "pixel_shuffle(concat([x, -x], 1), 2)",
        "pixel_unshuffle(x[:, :, :h // 2 * 2, :w // 2 * 2], 2)", "softmax(flatten(x, 2))",
    ],
}  # fmt: skip


def model_of(header, expressions):
    lines = [f"output y{i} = {text}".replace("'", '"') for i, text in enumerate(expressions)]
    return header + "\n".join(lines) + "\n"


def compare_sequences(mpc, rng, group, points, **options):
    def inputs(b, s):
        return {"x": rng.standard_normal((b, s, 4), np.float32), "ids": rng.integers(0, 9, (b, s))}

    model = model_of(SEQUENCE, SEQUENCE_CASES[group])
    compare_sizes(mpc, model, {"b": "1..3", "s": "1..7"}, points, inputs, **options)


def compare_images(mpc, rng, group, points, **options):
    def inputs(b, h, w):
        return {"x": rng.standard_normal((b, 2, h, w), np.float32)}

    model = model_of(IMAGE, IMAGE_CASES[group])
    compare_sizes(mpc, model, {"b": "1..3", "h": "3..10", "w": "4..11"}, points, inputs, **options)


@pytest.mark.parametrize("group", SEQUENCE_CASES)
def test_masks_of_sequences(mpc, rng, group):
    compare_sequences(mpc, rng, group, [(1, 1), (2, 4), (3, 7), (1, 6)])


@pytest.mark.parametrize("group", IMAGE_CASES)
def test_masks_of_images(mpc, rng, group):
    compare_images(mpc, rng, group, [(1, 3, 4), (2, 6, 9), (3, 10, 11), (1, 7, 6)])


@pytest.mark.slow_on_host
@pytest.mark.parametrize("group", SEQUENCE_CASES)
def test_compiled_sequences(mpc, rng, target, group):
    compare_sequences(mpc, rng, group, [(3, 7), (1, 1), (2, 5)], target=target)


@pytest.mark.slow_on_host
@pytest.mark.parametrize("group", IMAGE_CASES)
def test_compiled_images(mpc, rng, target, group):
    compare_images(mpc, rng, group, [(3, 10, 11), (1, 3, 4), (2, 7, 8)], target=target)


def test_a_mean_of_halves_divides_by_the_exact_size(mpc, target):
    model = "param s = 2\ninput x: f32[s]\noutput y = cast(mean(cast(x, f16)), f32)\n"
    plan = mpc.compile(model, set={"s": "2..70001"}, buckets=1, target=target)
    assert mpc.run(plan, {"x": np.full(66000, 0.5, np.float32)})["y"] == 0.5
    model = model.replace("cast(x, f16)", "compress(cast(x, f16), x > 0)")
    x = np.float32(np.arange(70001) < 66000) / 2
    assert mpc.run(model, {"x": x}, set={"s": 70001}, target=target)["y"] == 0.5


def test_values_behind_a_norm_need_no_mask(mpc):
    spelled = "x * rsqrt(mean(x * x, -1, true) + 1e-6)"
    for values, is_masked in [("x", True), ("layer_norm(x)", False), (spelled, False)]:
        model = f"{SEQUENCE}output y = attention(x, x, {values} |> v: linear(4), is_causal = true)"
        dump = mpc(
            *mpc.arguments(model, set={"s": "2..7"}, buckets=1, target="host", dump_after="raise")
        ).stdout
        assert ("= where(" in dump) == is_masked, values
