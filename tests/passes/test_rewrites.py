"""Graphs that a careless rewrite would get wrong: values with several users, and axes of equal size."""

import re

import numpy as np
import pytest

from guarded import labels
from harness import assert_close
from variants import floats, source


def test_rewrites_remember_every_user(variant, rng):
    body = """
      filters = weight("filters", [8, 8, 3, 3])
      block shared(x) { return conv2d(x, 8, 3, padding = 1, bias = false, weight = filters) }
      output first = shared(x) |> a: batch_norm, second = shared(-x) |> b: batch_norm, kept = filters
      output convolved = x |> c: conv2d(8, 1)
      output normed = convolved |> d: batch_norm
      output added = normed + x
      output rectified = relu(added)
      output product = x |> e: linear(8)
      output activated = gelu(product), twice = product + product
      table = weight("table", [8, 8])
      output tied = table[arange(3)] @ transpose(table) + x[0, 0, :3] @ table
    """
    variant.check_against_reference({"x": floats(rng.normal(size=(8, 8, 8, 8)))}, body)


def test_rewrites_mind_the_axis(variant, rng):
    """Every dimension is 8, so an operand on the wrong axis would still fit."""
    lines = []
    for axis in range(4):
        shape = [8 if other == axis else 1 for other in range(4)]
        lines += [
            f'scale, shift = weight("scale{axis}", {shape}, 0, 1), weight("shift{axis}", {shape}, 0, 1)',
            f"output convolved{axis} = relu(c{axis}: conv2d(x, 8, 3, padding = 1) * scale + shift)",
            f"output product{axis} = relu(l{axis}: linear(x, 8) * scale + shift)",
            f"output before{axis} = b{axis}: conv2d(x * scale + shift, 8, 3, padding = 1)",
        ]
    variant.check_against_reference({"x": floats(rng.normal(size=(8, 8, 8, 8)))}, "\n".join(lines))


# Sums of branches, and how many convolutions each needs.
BRANCHES = {
    "branch(3, 1) + branch(1, 0) + norm(x)": 1,
    "norm(x) + branch(1, 0, groups = 2) + branch(3, 1, groups = 2) + branch(3, 1, groups = 2)": 1,
    "x + (branch(3, 1, groups = 8) - norm(x)) * 0.5": 1,
    "branch(3, 1, stride = 2) - branch(7, 3, stride = 2)": 1,
    "branch([1, 3], [0, 1]) + branch(3, 1) + branch([3, 1], [1, 0])": 1,
    "branch(3, 2, dilation = 2) + branch(1, 0)": 1,
    "branch(2, 0, stride = 2) + branch(3, 1, stride = 2)": 1,
    "branch(3, 2, dilation = 2) + branch(3, 1)": 2,
    "branch(2, 1, dilation = 2) + branch(1, 0)": 2,
    "branch([1, 3], [0, 1]) + branch([3, 1], [1, 0])": 2,
    "branch(3, 1, groups = 2) + branch(1, 0)": 2,
    "branch(3, 0) + branch(1, 2, stride = 2)": 2,
    "branch(3, 1) + relu(branch(1, 0))": 2,
    "branch(3, 1) + conv2d(-x, 8, 1)": 2,
    "branch(8, 0) + branch(1, 0)": 2,
}


def test_parallel_branches_join_where_their_taps_do(mpc, target, rng):
    model = """
      input x: f32[2, 8, 8, 8]
      block norm(h) { return (h - weight("mean", [8, 1, 1], 0, 1)) * weight("gain", [8, 1, 1], 0, 1) }
      block branch(size, padding, groups = 1, stride = 1, dilation = 1) {
        h = conv2d(x, 8, size, padding = padding, groups = groups, stride = stride, dilation = dilation)
        return norm(h)
      }
    """ + "\n".join(f"output y{i} = {each}" for i, each in enumerate(BRANCHES))
    model = re.sub(r"(?<!block )(branch|norm)\(", lambda call: f"at{call.start()}: {call[0]}", model)
    inputs = {"x": floats(rng.normal(size=(2, 8, 8, 8)))}
    dump = mpc(*mpc.arguments(model, target="host", dump_after="fold-batch-norm")).stdout
    assert dump.count("= conv(") == sum(BRANCHES.values())
    plan = mpc.compile(model, target=target, precision="fp32")
    steps = mpc.explain(plan, no_variants=True)["steps"]
    assert max(step["notes"].count("a parallel branch was added to its weights") for step in steps) == 1
    outputs = mpc.run(plan, inputs)
    for name, expected in mpc.reference(model, inputs).items():
        assert_close(outputs[name], expected, "fp32")


def random_shape(rng):
    """Of 48 elements, with some axes of size 1."""
    shape = np.ones(rng.integers(2, 6), int)
    for factor in (2, 2, 2, 2, 3):
        shape[rng.integers(len(shape))] *= factor
    return shape.tolist()


def test_chains_of_reshapes_and_transposes(mpc, target, rng):
    x, lines, expected = floats(np.arange(48)), [], []
    for _ in range(60):
        value, text = x, "x"
        for _ in range(3):
            shape = random_shape(rng)
            axes = rng.permutation(len(shape)).tolist()
            value, text = value.reshape(shape).transpose(axes), f"permute(reshape({text}, {shape}), {axes})"
        lines.append(f"flatten({text}, 0)")
        expected.append(value.ravel())
    model = f"input x: f32[48]\noutput y = stack([{', '.join(lines)}])"
    np.testing.assert_equal(mpc.run(model, {"x": x}, target=target)["y"], expected)


def test_outputs_that_need_no_computing_are_written(variant):
    body = """
      output same = x, again = x, turned = transpose(x), part = x[1], fixed = tensor([7.0, 8.0])
      output y = x + 1, twin = y, flat = reshape(y, -1)
    """
    x = floats([[1, 2, 3], [4, 5, 6]])
    plan = variant.mpc.compile(source({"x": x, "unused": x}, body), **variant.options)
    for value in (x, 5 * x):
        expected = {"same": value, "again": value, "turned": value.T, "part": value[1], "fixed": [7, 8]}
        expected |= {"y": value + 1, "twin": value + 1, "flat": value.ravel() + 1}
        np.testing.assert_equal(variant.mpc.run(plan, {"x": value, "unused": x}), expected)


def test_a_step_that_fills_a_concatenation_is_not_named_for_its_reader(mpc, target):
    model = """
      input x: f32[2, 16, 32, 32]
      p = max_pool2d(x, 2)
      output y = last: conv2d(concat([middle: conv2d(p, 16, 3, padding = 1), p], 1), 64, 1)
    """
    assert "max_pool2d" in labels(mpc, mpc.compile(model, target=target, precision="fp16"))


@pytest.mark.large
@pytest.mark.slow_on_host
@pytest.mark.parametrize(("stride", "batch"), [(1, "6"), (2, "6"), (2, "1..6")])
def test_a_large_projection_shortcut_joins_its_block(mpc, target, rng, stride, batch):
    model = f"""
      param batch = 6
      input x: f32[batch, 16, {127 * stride + 1}, {127 * stride + 1}]
      p = relu(stem: conv2d(x, 16, 1))
      h = relu(middle: conv2d(p, 16, 3, stride = {stride}, padding = 1))
      block_result = relu(last: conv2d(h, 128, 1) + shortcut: conv2d(p, 128, 1, stride = {stride}))
      output y = head: conv2d(block_result, 8, 1)
    """
    plan = mpc.compile(model, target=target, set={"batch": batch})
    explained = mpc("explain", plan, "--no-variants").stdout
    assert explained.count("its shortcut's convolution was joined") == explained.count("last: conv2d") > 0
    size = 6 if batch == "6" else 5
    x = floats(rng.normal(size=(size, 16, 127 * stride + 1, 127 * stride + 1)))
    for inputs in ({"x": x}, {"x": 1e6 * x}):  # the fallback has the joined weights too
        expected = mpc.reference(model, inputs, set={"batch": size})
        assert_close(mpc.run(plan, inputs)["y"], expected["y"], "auto")
