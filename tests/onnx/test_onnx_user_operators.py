"""Operators that a user defines as blocks, with --operators."""

import numpy as np
import pytest

from harness import assert_close
from onnx_text import save

X = {"x": np.arange(6, dtype=np.float32).reshape(2, 3) - 2}


def test_inputs_attributes_and_outputs(mpc):
    operators = """
    block `local.Mix`(x: tensor, skipped: tensor = none, times: int = 1, gain = 1, order: ints = none,
                      mode = "", shifts: tensor = none, negate: bool = false, opset = 0, n_outputs = 0) {
      assert(skipped == none and mode == "fast" and opset == 18 and n_outputs == 2)
      y = permute(x * gain + shifts, order) |> repeat(1, times)
      return -y if negate else y, sum(x, 1)
    }
    block `local.Total`(*parts) { return sum(parts) }
    """
    body = """y, s = local.Mix<gain=0.5, order=[1, 0], mode="fast", shifts=[1.0, 2.0, 3.0], negate=1>(x, , n)
              z = local.Total(s, s, s)"""
    outputs = mpc.run(save(mpc, body, X, "y, z", n=2), X, operators=mpc.write(operators), target="host")
    assert_close(outputs["y"], -np.tile((X["x"] * 0.5 + [1, 2, 3]).T, (1, 2)), "fp32")
    assert_close(outputs["z"], 3 * X["x"].sum(1), "fp32")


def test_a_block_replaces_an_operator_or_a_function(mpc):
    functions = '<domain: "local", opset_import: ["": 18]> f (a) => (b) { b = Det(a) }'
    model = save(mpc, "r = Relu(x) y = local.f(r)", X, functions=functions)
    operators = mpc.write("block Relu(x) { return abs(x) }\nblock `local.f`(x) { return x + 1 }")
    assert_close(mpc.reference(model, X, operators=operators)["y"], abs(X["x"]) + 1, "fp32")


def test_the_message_gives_a_block_that_works(mpc):
    model = save(mpc, "y = local.Scale<by=3.0>(x)", X)
    outline = mpc.error(model, "--target", "host", "-o", "p.plan").splitlines()[-1]
    assert outline == "  block `local.Scale`(x0, by) { return ... }"
    operators = mpc.write(outline.replace("...", "x0 * by"))
    assert_close(mpc.reference(model, X, operators=operators)["y"], 3 * X["x"], "fp32")


def test_a_block_trains(mpc):
    model = save(mpc, "y = local.Scale(x, w)", X, w=[1.0, 1.0, 1.0])
    operators = mpc.write("block `local.Scale`(x, weight) { return x * weight }")
    flags = ["--loss", "mse", "--optimizer", "sgd(lr=0.1)", "--steps", "1", "--save", "w.safetensors"]
    mpc(
        "train",
        model,
        "--operators",
        operators,
        "--reference",
        *flags,
        *mpc.inputs(X | {"target": 2 * X["x"]}),
    )
    trained = mpc.reference(model, X, operators=operators, weights="w.safetensors")["y"]
    assert_close(trained, X["x"] * (1 + 0.1 * (X["x"] ** 2).sum(0) / 3), "fp32")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("block `local.F`(x) { return x }", "F node 'n': the attribute 'a' is not supported"),
        ("block `local.F`(x, a) { return a }", "must return a tensor for each output, not the integer 1"),
        ("block `local.F`(x: ints, a) { return x }", "'x' must be known at compile time"),
        ("block `local.F`(x, a) { return x @ x }", "ops.net:1:34: error: matmul"),
        ("block `local.F`(x, a, b) { return x }", "local.F needs the argument 'b' (in n)"),
        ("block `local.F`(x, a) { return linear(x, 2) }", "cannot declare weights or states"),
        ("input y: f32[2]", "has tensors only inside its blocks"),
    ],
)
def test_mistakes(mpc, text, message):
    model = save(mpc, "[n] y = local.F<a=1>(x)", X)
    operators = mpc.write(text, "ops.net")
    assert message in mpc.error(model, "--operators", operators, "--target", "host", "-o", "p.plan")


def test_a_block_s_index_is_checked_only_in_the_branch_taken(mpc):
    inputs = X | {"at": np.array([7, 0]), "take": np.array(False)}
    body = """y = If(take) <then_branch = a () => (r) { r = local.Rows(x, at) },
        else_branch = b () => (s) { s = Neg(x) }>"""
    path, operators = save(mpc, body, inputs), mpc.write("block `local.Rows`(x, at) { return x[at] }")
    assert_close(mpc.run(path, inputs, operators=operators, target="host")["y"], -X["x"], "fp32")
    taken = mpc.inputs(inputs | {"take": np.array(True)})
    assert "'at'" in mpc.error("run", path, "--operators", operators, "--target", "host", *taken)
