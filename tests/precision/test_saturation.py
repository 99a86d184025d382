"""Inputs so large that they saturate a function, which then magnifies the rounding of the weights."""

import numpy as np
import pytest

from guarded import compile_with, run_plan
from harness import assert_close

INPUT = "input x: f32[8, 32, 256]\n"
MLP = "x |> a: linear(256) |> relu |> b: linear(256)"


@pytest.mark.parametrize(
    "output",
    [
        f"{MLP} |> tanh",
        pytest.param("lstm(x, 128)[0]", marks=pytest.mark.slow_on_host),
        pytest.param(f"gru({MLP}, 128, num_layers = 2)[0]", marks=pytest.mark.slow_on_host),
        pytest.param("multihead_attention(x, 4)", marks=pytest.mark.slow_on_host),
    ],
)
def test_the_fallback_has_exact_weights_before_it(mpc, target, rng, output):
    model, x = f"{INPUT}output y = {output}", rng.standard_normal((8, 32, 256), np.float32)
    plan = compile_with(mpc, model, {"x": x}, target=target)
    outputs, fell_back = run_plan(mpc, plan, {"x": x * 1e5})
    assert fell_back
    assert_close(outputs["y"], mpc.reference(model, {"x": x * 1e5})["y"], "auto")


@pytest.mark.parametrize("output", [f"{MLP} |> silu", f"{MLP} |> layer_norm |> tanh"])
def test_other_weights_are_stored_once(mpc, output):
    model = f"{INPUT}output y = {output}"
    guarded, bare = (mpc.compile(model, target="host", disable=each) for each in (None, "guard"))
    assert guarded.stat().st_size - bare.stat().st_size < 256 * 256 * 2
