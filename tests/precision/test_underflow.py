"""Values inside a model that vanish while its inputs stay near the sample's size."""

import numpy as np
import pytest

from guarded import compile_with, run_plan
from harness import assert_close

SIZE = 256
PROLOGUE = f"""input x: f32[{SIZE}, {SIZE}]
input t: f32[{SIZE}, 1]
block layer(x) {{ return linear(x, {SIZE}, bias = false) }}
h = x |> a: layer |> silu |> b: layer
"""
# An output, and whether it is the gate that closes or else half of the rows that shrink.
CASES = {
    "exponential gate": ("h * exp(-t) |> c: layer |> relu |> d: layer", True),
    "sigmoid gate": ("h * sigmoid(-t) |> c: layer", True),
    "layer norm": ("h |> layer_norm(eps = 1e-20) |> c: layer", False),
    "unit length": ("h / maximum(sqrt(sum(h * h, 1, true)), 1e-12) |> c: layer", False),
}


@pytest.mark.parametrize("name", CASES)
def test_what_would_show_keeps_its_digits(mpc, target, rng, name):
    output, is_gate = CASES[name]
    model = f"{PROLOGUE}output y = {output}"
    x, t = rng.standard_normal((SIZE, SIZE), np.float32), np.full((SIZE, 1), 5, np.float32)
    plan = compile_with(mpc, model, {"x": x, "t": t}, target=target)
    shrunk = x * np.float32(np.resize([1, 1e-8], (SIZE, 1)))
    inputs = {"x": x, "t": t + 11} if is_gate else {"x": shrunk, "t": t}
    outputs, fell_back = run_plan(mpc, plan, inputs)
    assert_close(outputs["y"], mpc.reference(model, inputs)["y"], "auto")
    assert not fell_back


@pytest.mark.parametrize(
    ("output", "n_wide"),
    [
        ("h * exp(-t) |> c: layer", 1),
        ("h * sigmoid(3 - t) |> c: layer", 1),
        ("h * sigmoid(gate: linear(h, 1)) |> c: layer", 1),
        ("h * softplus(3 - t) |> c: layer", 1),
        ("h * (1 - t) ** 4 |> c: layer", 1),
        ("log(h * h)", 2),
        ("h |> layer_norm(eps = 1e-12) |> c: layer", 2),
        ("h * t |> c: layer", 0),
        (f"h * exp(-t) |> c: linear({SIZE})", 0),
        ("h + (h * exp(-t) |> c: layer)", 0),
        ("h * sigmoid(h) |> c: layer", 0),
        ("h |> layer_norm |> c: layer", 0),
        (f"h |> c: linear({SIZE}) |> layer_norm(eps = 1e-12)", 0),
    ],
)
def test_what_a_bias_or_an_epsilon_hides_stays_narrow(mpc, output, n_wide):
    plan = mpc.compile(f"{PROLOGUE}output y = {output}", target="host")
    steps = mpc.explain(plan, no_variants=True)["steps"]
    assert sum("tf32: its values can underflow" in "".join(step["notes"]) for step in steps) == n_wide


def test_products_that_shrink_faster_than_the_input_take_the_fallback_sooner(mpc, target, rng):
    model = f"{PROLOGUE}output y = h * h * h * h |> c: layer"
    sample = {"x": rng.standard_normal((SIZE, SIZE), np.float32), "t": np.ones((SIZE, 1), np.float32)}
    plan = compile_with(mpc, model, sample, target=target)
    for scale, falls_back in [(0.3, False), (0.02, True)]:
        inputs = sample | {"x": sample["x"] * np.float32(scale)}
        outputs, fell_back = run_plan(mpc, plan, inputs)
        assert_close(outputs["y"], mpc.reference(model, inputs)["y"], "auto")
        assert fell_back == falls_back
