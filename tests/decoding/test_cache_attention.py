"""Attention of a few queries over a cache, whose rows have lengths that are known only at run time."""

import numpy as np
import pytest

from harness import assert_close
from variants import floats

CAUSAL = "arange({keys}) < (length[:, none, none, none] + arange({tokens})[:, none])"


def attention_model(batch, heads, key_heads, tokens, keys, width, value_width, mask=CAUSAL):
    return f"""
input q: f32[{batch}, {heads}, {tokens}, {width}]
input k: f32[{batch}, {key_heads}, {keys}, {width}]
input v: f32[{batch}, {key_heads}, {keys}, {value_width}]
input length: i64[{batch}]
output y = attention(q, k, v, {mask.format(keys=keys, tokens=tokens)}, enable_gqa=true)
"""


def attention_inputs(rng, lengths, heads, key_heads, tokens, keys, width, value_width):
    batch = len(lengths)
    return {
        "q": floats(rng.normal(size=(batch, heads, tokens, width))),
        "k": floats(rng.normal(size=(batch, key_heads, keys, width))),
        "v": floats(rng.normal(size=(batch, key_heads, keys, value_width))),
        "length": np.array(lengths),
    }


def uses_kernel(mpc, model, **options):
    steps = mpc.explain(model, target="host", **options)["steps"]
    return any("cache attention kernel" in note for step in steps for note in step["notes"])


# Lengths, then heads, heads of keys, tokens, keys, and the widths of a key and a value.
SHAPES = {
    "splits of grouped heads": ([300, 1, 129, 0], 6, 2, 1, 300, 64, 64),
    "odd widths and several tokens": ([17, 35], 3, 3, 3, 37, 13, 21),
    "more queries than a block takes": ([70], 11, 1, 1, 90, 128, 128),
    "the widest head": ([41, 7], 5, 1, 2, 45, 256, 200),
    "one lane for each key": ([1100, 2], 2, 1, 1, 1100, 4, 8),
    "one key": ([1, 0], 2, 2, 1, 2, 16, 16),
}
QUICK = {"splits of grouped heads-fp16", "odd widths and several tokens-fp32"}


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(
            case, precision, marks=[] if f"{case}-{precision}" in QUICK else pytest.mark.slow_on_host
        )
        for case in SHAPES
        for precision in ["fp32", "fp16", "bf16"]
    ],
)
def test_what_lies_beyond_a_rows_length_never_matters(mpc, rng, target, case, precision):
    lengths, *shape = SHAPES[case]
    model = attention_model(len(lengths), *shape)
    inputs = attention_inputs(rng, lengths, *shape)
    expected = mpc.reference(model, inputs)["y"]
    for row, length in enumerate(lengths):
        inputs["k"][row, :, length + shape[2] - 1 :] = np.nan
        inputs["v"][row, :, length + shape[2] - 1 :] = np.inf
    assert_close(mpc.run(model, inputs, target=target, precision=precision)["y"], expected, precision)


def test_an_infinite_value_gives_an_infinity(mpc, rng, target):
    """Idle lanes read the last key again, and the join reads the last block's part again."""
    shape = (2, 1, 1, 300, 64, 64)
    inputs = attention_inputs(rng, [70, 3], *shape)
    inputs["v"][0, 0, 69, 5] = inputs["v"][1, 0, 2, 5] = np.inf
    y = mpc.run(attention_model(2, *shape), inputs, target=target, precision="fp32")["y"]
    assert (y[..., 5] == np.inf).all()
    assert np.isfinite(np.delete(y, 5, -1)).all()


MASKS = {
    "a finite constant": f"where({CAUSAL}, 0.0, -3e38)",
    "a sliding window": f"({CAUSAL}) and arange({{keys}}) >= length[:, none, none, none] - 9",
    "a slope for each head": f"where({CAUSAL}, arange({{keys}}) * arange(4)[:, none, none] * 0.05, -inf)",
}


@pytest.mark.slow_on_host
@pytest.mark.parametrize("mask", MASKS)
def test_any_mask_that_moves_is_taken(mpc, rng, target, mask):
    shape = (4, 2, 1, 200, 32, 32)
    model = attention_model(3, *shape, MASKS[mask])
    inputs = attention_inputs(rng, [200, 0, 131], *shape)
    assert uses_kernel(mpc, model, precision="fp32")
    actual = mpc.run(model, inputs, target=target, precision="fp32")["y"]
    assert_close(actual, mpc.reference(model, inputs)["y"], "fp32")


@pytest.mark.slow_on_host
def test_the_guards_fallback_splits_the_keys_too(mpc, rng, target):
    shape = (8, 2, 1, 600, 64, 64)
    model = attention_model(2, *shape)
    inputs = attention_inputs(rng, [600, 140], *shape)
    plan = mpc.compile(
        f"{model}\noutput z = ones([64, 1024]) * q[0, 0, 0, :, none] |> linear(4096)", target=target
    )
    inputs["v"] *= 1e6
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs)["y"], "fp32")


def test_many_queries_keep_the_tensor_core_kernels(mpc):
    assert uses_kernel(mpc, attention_model(1, 2, 2, 8, 32, 16, 16), precision="fp16")
    assert not uses_kernel(mpc, attention_model(1, 2, 2, 9, 32, 16, 16), precision="fp16")


WRITTEN_CACHE = """
input x: f32[1, 1, 64]
input keys: f32[1, 2, 200, 16]
input at: i64[1]
input mask: bool[1, 1, 1, 200]
output k = index_copy(keys, 2, at, x |> k: linear(32) |> split_heads(2))
output y = attention(x |> q: linear(64) |> split_heads(4), k, k, mask, enable_gqa=true)
"""


@pytest.mark.slow_on_host
def test_a_cache_that_the_caller_keeps_and_masks(mpc, rng, target):
    inputs = {"x": floats(rng.normal(size=(1, 1, 64))), "keys": floats(rng.normal(size=(1, 2, 200, 16)))}
    inputs |= {"at": np.array([150]), "mask": np.arange(200).reshape(1, 1, 1, -1) <= 150}
    assert uses_kernel(mpc, WRITTEN_CACHE, precision="fp32")
    actual = mpc.run(WRITTEN_CACHE, inputs, target=target, precision="fp32")
    for name, expected in mpc.reference(WRITTEN_CACHE, inputs).items():
        assert_close(actual[name], expected, "fp32", name)
