"""Loop and Scan, and the inputs that --set makes known."""

import numpy as np
import pytest

from harness import assert_close
from onnx_text import assert_as_onnxruntime, run_onnxruntime, save
from steps import run_training

X = {"x": np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 2, 3)}
STEP = "(int64 i, bool c, float[2, 3] h) => (bool go, float[2, 3] next, float[2, 3] row)"
CELL = "at = Gather(x, i) sum = Add(at, h) next = Tanh(sum) row = Neg(next)"
CONSTANTS = {"yes": True, "zero": 0, "two": 2, "four": 4, "limit": 1.5, "h0": np.ones((2, 3), np.float32)}


def test_loops_whose_count_is_known(mpc, target):
    body = f"""a, a_rows = Loop(four, yes, h0) <body = g {STEP} {{ {CELL} go = Identity(c) }}>
        b, b_rows = Loop(, yes, h0) <body = g {STEP} {{ {CELL} go = Less(i, two) }}>
        d, d_rows = Loop(zero, yes, h0) <body = g {STEP} {{ {CELL} go = Identity(c) }}>
        empty = SequenceEmpty()
        list = Loop(two, yes, empty) <body = g (int64 i, bool c, seq(float) s) => (bool go, seq(float) t) {{
            at = Gather(x, i) t = SequenceInsert(s, at) go = Identity(c) }}>
        joined = ConcatFromSequence<axis=1>(list)
        nested = Loop(two, yes, h0) <body = g (int64 j, bool k, float[2, 3] outer)
            => (bool on, float[2, 3] out) {{ on = Identity(k)
            out, unused = Loop(four, k, outer) <body = g {STEP} {{ {CELL} go = Identity(c) }}> }}>"""
    path = save(mpc, body, X, "a, a_rows, b, b_rows, d, joined, nested", **CONSTANTS)
    assert_as_onnxruntime(mpc, path, X, target)
    assert mpc.reference(save(mpc, body, X, "d_rows", **CONSTANTS), X)["d_rows"].shape == (0, 2, 3)


STOPS = """y = Loop(n, yes, h0) <body = g (int64 i, bool c, float[2, 3] h) => (bool go, float[2, 3] next) {
    at = Gather(x, i) step = Abs(at) next = Add(h, step)
    top = ReduceMax<keepdims=0>(next) go = Less(top, limit) }>"""


@pytest.mark.parametrize("scale", [1, 0.4, 0.01])
def test_a_loop_may_stop_early_at_run_time(mpc, scale):
    inputs = {"x": X["x"] * np.float32(scale)}
    assert_as_onnxruntime(mpc, save(mpc, STOPS, inputs, n=4, **CONSTANTS), inputs)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (STOPS, "when it stops depends on input 'x', so it needs a count of at most 4096"),
        (
            STOPS.replace("y = Loop(n", "z, y = Loop(four").replace("next) {", "next, float[2, 3] step) {"),
            "the lengths of its stacked outputs are not known",
        ),
        (STOPS.replace("n, yes, h0", "four, yes, h0, h0"), "do not match its own"),
    ],
)
def test_a_loop_that_is_refused(mpc, body, message):
    path = save(mpc, body, X, n=2**62, **CONSTANTS)
    assert message in mpc.error(path, "--target", "host", "-o", "p.plan")


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (18, "Scan(h, x, x) <scan_input_axes=[0, -3], scan_input_directions=[0, 1], scan_output_axes=[-1], "),
        (9, "Scan(h, x, x) <scan_output_directions=[1], "),
        (8, "Scan(, s, t, t) <directions=[1, 0], "),
    ],
)
def test_scan(mpc, opset, node):
    inputs = X | {"h": X["x"][0], "s": X["x"][:2], "t": np.stack([X["x"], -X["x"]])}
    body = f"""y, rows = {node} num_scan_inputs=2, body = g (float[2, 3] u, float[2, 3] a, float[2, 3] b)
        => (float[2, 3] next, float[2, 3] row) {{ m = Mul(u, a) next = Add(m, b) row = Tanh(next) }}>"""
    assert_as_onnxruntime(mpc, save(mpc, body, inputs, "y, rows", opset), inputs)


def test_a_body_s_own_weights_are_trained(mpc):
    body = """y = Loop(two, yes, x) <body = g (int64 i, bool c, float[1, 1] h) => (bool go, float[1, 1] next)
        <float[1, 1] w = {3}> { next = MatMul(h, w) go = Identity(c) }>"""
    inputs = {"x": np.ones((1, 1), np.float32)}
    path = save(mpc, body, inputs, two=2, yes=True)
    options = {"loss": "mse", "optimizer": "sgd(lr=0.01)", "steps": 1, "target": "host"}
    run = run_training(mpc, path, inputs | {"target": 5 * inputs["x"]}, **options)
    stepped = 3 - 0.01 * 2 * (9 - 5) * 6
    assert_close(mpc.reference(path, inputs, weights=run.path)["y"], np.float32([[stepped**2]]), "fp32")


CACHED = """y = If(flag) <then_branch = a () => (r) { r = Concat<axis=0>(x, x) },
    else_branch = b () => (s) { s = Neg(x) }>"""


@pytest.mark.parametrize("flag", [True, False])
def test_set_settles_a_branch(mpc, flag):
    inputs = X | {"flag": np.array([flag])}
    path = save(mpc, CACHED, inputs)
    assert "fix that input with --set flag=true or false" in mpc.error(
        path, "--target", "host", "-o", "p.plan"
    )
    for given in (X, inputs):
        y = mpc.reference(path, given, set={"flag": str(flag).lower()})["y"]
        assert_close(y, run_onnxruntime(path, inputs)["y"], "fp32")
    other = mpc.error("run", path, "--reference", "--set", f"flag={int(not flag)}", *mpc.inputs(inputs))
    assert "at which --set fixes it" in other


def test_set_settles_a_count(mpc):
    inputs = X | {"n": np.array(3)}
    path = save(mpc, STOPS.replace("Less(top, limit)", "Identity(c)"), inputs, **CONSTANTS)
    arguments = [path, "--target", "host", "-o", "p.plan"]
    assert "fix that input with --set n=VALUE" in mpc.error(*arguments)
    assert "no value of its type, i64" in mpc.error(*arguments, "--set", "n=2.5")
    assert "only an input with one element" in mpc.error(*arguments, "--set", "x=1")
    assert_close(mpc.reference(path, X, set={"n": 3})["y"], 1 + abs(X["x"][:3]).sum(0), "fp32")


def test_a_decoder_with_and_without_its_cache(mpc, rng, target):
    """At the default precision."""
    attend = """t = Transpose<perm=[0, 2, 1]>(k) s = MatMul(x, t) p = Softmax(s)
        m = MatMul(p, k) o = MatMul(m, w)"""
    body = f"""y, present = If(cached) <
        then_branch = a () => (o, k) {{ new = MatMul(x, w) k = Concat<axis=1>(past, new) {attend} }},
        else_branch = b () => (o, k) {{ k = MatMul(x, w) {attend} }}>"""
    inputs = {name: rng.standard_normal((1, n, 16), np.float32) for name, n in (("x", 1), ("past", 6))}
    inputs["cached"] = np.array([True])
    path = save(mpc, body, inputs, "y, present", w=rng.standard_normal((16, 16), np.float32) / 4)
    assert_as_onnxruntime(mpc, path, inputs, target, "auto", set={"cached": "true"})
