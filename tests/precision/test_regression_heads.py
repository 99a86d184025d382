"""Training towards targets that vary little around an offset, such as temperatures in kelvins."""

import numpy as np
import pytest

from guarded import compile_with
from steps import train

ROWS, WIDTH = 256, 256


def network(head):
    return f"""input x: f32[{ROWS}, {WIDTH}]
        h = x |> a: linear({WIDTH}) |> relu |> b: linear({WIDTH}) |> relu
        output y = {head}
        train {{ loss = mse(y); optimizer = sgd() }}"""


@pytest.mark.parametrize(
    ("head", "has_sample"),
    [
        ("c: linear(h, 1)", False),
        (f"c: linear(h, {WIDTH})", False),
        pytest.param(
            "reshape(h, -1, 16, 4, 4) |> c: conv2d(64, 3, padding = 1)", False, marks=pytest.mark.slow_on_host
        ),
        pytest.param(
            "c: linear(h, 100) |> relu |> reshape(-1, 10, 10)", False, marks=pytest.mark.slow_on_host
        ),
        pytest.param(f"c: linear(h, {WIDTH})", True, marks=pytest.mark.slow_on_host),
        pytest.param(
            "reshape(h, -1, 16, 4, 4) |> c: conv2d(4, 1) |> relu", True, marks=pytest.mark.slow_on_host
        ),
    ],
)
def test_a_head_can_come_close_to_its_target(mpc, target, rng, head, has_sample):
    """The plan is compiled untrained, and resumes from a head that has found the offset."""
    model, x = network(head), rng.standard_normal((ROWS, WIDTH), np.float32)
    shape = mpc.reference(model, {"x": x})["y"].shape
    sample = {"x": x, "target": np.float32(290 + rng.standard_normal(shape))}
    plan = compile_with(mpc, model, sample if has_sample else {}, train=True, target=target)
    weights = train(mpc, plan, sample, 1, lr=1e-30).weights
    weights["c.bias"] += np.float32(290.7)
    y = mpc.reference(model, {"x": x}, weights=weights)["y"]
    inputs = {"x": x, "target": np.float32(y + 0.1)}
    start = train(mpc, model, inputs, 1, weights=weights, lr=1e-30, reference=True)
    np.testing.assert_allclose(train(mpc, plan, inputs, 1, resume=start.path).losses, 0.01, rtol=5e-2)


@pytest.mark.parametrize("width", [WIDTH, pytest.param(100, marks=pytest.mark.slow_on_host)])
def test_the_weights_may_hold_the_offset(mpc, target, rng, width):
    """After a sample without one. The operands' rounding errors average out, and the result's would not."""
    model, x = network(f"c: linear(h, {width}, bias = false)"), rng.standard_normal((ROWS, WIDTH), np.float32)
    sample = {"x": x, "target": x[:, :width]}
    plan = compile_with(mpc, model, sample, train=True, target=target)
    weights = train(mpc, plan, sample, 1, lr=1e-30).weights
    weights["b.bias"] += 1
    weights["c.weight"] += rng.uniform(1, 1.3, (width, WIDTH)).astype(np.float32)
    y = mpc.reference(model, {"x": x}, weights=weights)["y"]
    inputs = {"x": x, "target": y}
    start = train(mpc, model, inputs, 1, weights=weights, lr=1e-30, reference=True)
    assert train(mpc, plan, inputs, 1, resume=start.path).losses[0] < 0.01  # BF16 has steps of 2 there


@pytest.mark.parametrize("offset", [1, 290])
def test_a_wide_head_is_widened_only_for_a_target_with_an_offset(mpc, rng, offset):
    x = rng.standard_normal((ROWS, WIDTH), np.float32)
    model = network(f"c: linear(h, {WIDTH})")
    options = {"train": True, "target": "host", "dump_after": "precision"}
    dump = mpc(*mpc.arguments(model, **options), *mpc.inputs({"x": x, "target": x + offset})).stdout
    assert dump.count("math=tf32") == (offset > 1)


@pytest.mark.parametrize(
    ("loss", "is_head"),
    [
        ("mse(y[:, 0], detach(y[:, 1]))", True),
        ("mean(abs(y / target_input(y.shape) - 1))", True),
        ("cross_entropy(y)", False),
    ],
)
def test_other_comparisons_make_a_head_too(mpc, loss, is_head):
    model = network("c: linear(h, 4)").replace("mse(y)", loss)
    steps = mpc.explain(model, train=True, target="host", no_variants=True)["steps"]
    assert any("blur a target" in "".join(step["notes"]) for step in steps) == is_head
