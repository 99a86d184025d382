"""`auto` in models with recurrent layers."""

import numpy as np

from guarded import compile_with, run_plan
from harness import assert_close

MODEL = """
input x: f32[6, 16, 40]
input scale: f32[]
y = first: rnn(x, 40, nonlinearity = "relu", h0 = expand(exp(scale), 1, 16, 40))[0]
output best = topk(lstm(y, 136, bidirectional = true)[0], 3)[0]
output states = y
"""


def test_an_overflow_in_the_steps_takes_the_fallback(mpc, target, rng):
    x = np.float32(rng.standard_normal((6, 16, 40)))
    plan = compile_with(mpc, MODEL, {"x": x, "scale": np.float32(2)}, target=target)
    assert mpc("explain", plan).stdout.count("all steps on tensor cores") == 2
    for scale, falls_back in [(1.5, False), (11.2, True)]:
        inputs = {"x": -x, "scale": np.float32(scale)}
        outputs, fell_back = run_plan(mpc, plan, inputs)
        assert fell_back == falls_back
        for name, expected in mpc.reference(MODEL, inputs).items():
            assert_close(outputs[name], expected, "auto", name)


def test_a_recurrence_that_magnifies_rounding_is_widened(mpc, target, rng):
    """With so large a matrix, each step multiplies the error of the one before."""
    model = "input x: f32[40, 8, 64]\noutput y = rnn(x, 64, bias = false)[0]"
    weights = {
        "weight_ih_l0": np.float32(rng.standard_normal((64, 64)) / 16),
        "weight_hh_l0": np.float32(rng.standard_normal((64, 64)) * 0.35),
    }
    inputs = {"x": np.float32(rng.standard_normal((40, 8, 64)))}
    expected = mpc.reference(model, inputs, weights=weights)["y"]
    narrow = mpc.run(model, inputs, weights=weights, target=target, precision="fp16")["y"]
    assert np.linalg.norm(narrow - expected) > 0.01 * np.linalg.norm(expected)
    assert_close(mpc.run(model, inputs, weights=weights, target=target)["y"], expected, "auto")
