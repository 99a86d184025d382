"""Scores so large that rounding moves them matter only in rows with a near tie, which a sample may lack."""

import numpy as np

from guarded import compile_with
from harness import assert_close

MODEL = """
input x: f32[4, 64, 256]
h = layer_norm(x, elementwise_affine = false)
q = split_heads(100 * (h |> a: linear(256, false)), 4)
k = split_heads(100 * (h |> b: linear(256, false)), 4)
output y = attention(q, k, split_heads(h |> c: linear(256, false), 4)) |> merge_heads |> d: linear(256, false)
"""


def test_after_a_sample_without_near_ties(mpc, target, rng):
    x = rng.standard_normal((4, 64, 256), np.float32)
    plan = compile_with(mpc, MODEL, {"x": np.repeat(x[:, :1], 64, 1)}, target=target)
    assert_close(mpc.run(plan, {"x": x})["y"], mpc.reference(MODEL, {"x": x})["y"], "auto")
    assert mpc("explain", plan, "--no-variants").stdout.count("fp16: ") == 2
