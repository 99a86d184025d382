"""Ranges through the commands and the Python package: buckets, messages, `auto` and its guard."""

import json
import re

import numpy as np
import pytest

from guarded import compile_with, run_plan
from harness import assert_close
from ranges import compare_sizes

SIZES = "param batch = 2, seq = 4\n"
MEAN = SIZES + "input x: f32[batch, seq, 8]\noutput y = x - mean(x, 1, true)\n"
TEXT = (
    SIZES
    + """input ids: i64[batch, seq]
h = (ids |> table: embedding(50, 64)) * unsqueeze(where(ids == 49, 3e5, 1.0), -1)
h = h |> a: linear(64) |> b: multihead_attention(2)
output y = h - 0.5 * h[:, -1:] |> c: linear(8)
"""
)
RANGES = {"batch": "1..4", "seq": "1..24"}


def rows(rng, batch, seq):
    return {"x": rng.standard_normal((batch, seq, 8), np.float32)}


def centred(x):
    return x - x.mean(1, keepdims=True)


def buckets_of(mpc, model, **options):
    summary = mpc(*mpc.arguments(model, target="host", **options), "-o", mpc.path(".plan"))
    return re.findall(r"shape +(\S+(?: \S+)*?): ", summary.stdout + summary.stderr)


def test_python_calls_a_plan_at_every_size(mpc, package, rng, target):
    from mpc import Error, load

    plan = load(mpc.compile(MEAN, set={"batch": "1,3", "seq": "2..6,7..12"}, target=target))
    for batch, seq in [(3, 12), (1, 2), (3, 7), (3, 6), (1, 11), (3, 12)]:
        x = rows(rng, batch, seq)["x"]
        assert_close(plan(x), centred(x), "fp32")
    for batch, seq in [(1, 1), (3, 13), (2, 4)]:
        with pytest.raises((Error, ValueError), match=r"x\[1 or 3, 2\.\.12, 8\]"):
            plan(**rows(rng, batch, seq))


def test_a_size_outside_the_range_is_told_the_range(mpc, rng):
    options = {"set": {"batch": "1..4", "seq": "4..12:4"}, "target": "host", "buckets": 1}
    for arguments in [mpc.arguments(MEAN, **options), [mpc.compile(MEAN, **options)]]:
        for point in [(5, 4), (2, 6), (2, 16)]:
            assert "x[1..4, 4..12 in steps of 4, 8]" in mpc.error(
                "run", *arguments, *mpc.inputs(rows(rng, *point))
            )


def test_inputs_must_agree_on_a_size(mpc, rng):
    model = MEAN + "input w: f32[seq]\noutput z = w * 2\n"
    arguments = mpc.arguments(model, set=RANGES, target="host")
    message = mpc.error("run", *arguments, *mpc.inputs(rows(rng, 2, 5) | {"w": np.ones(6, np.float32)}))
    assert "w[" in message


@pytest.mark.parametrize("text", ["9..3", "1..", "1..8:0", "-2..4", "1..8,4..12", "1..x"])
def test_a_bad_range(mpc, text):
    assert text in mpc.error("explain", mpc.write(MEAN), "--target=host", f"--set=seq={text}")


@pytest.mark.parametrize(
    "line",
    [
        "output z = x |> flatten |> head: linear(3)",
        'output z = x + weight("w", [seq, 8])',
        "for i in range(seq) { x = x + i }",
        "output z = x + ones([4, 8])",
    ],
)
def test_a_model_that_cannot_take_a_range_is_told_the_line(mpc, line):
    model = mpc.write(MEAN + line + "\n", "m.net")
    message = mpc.error(model, "--target=host", "--set=seq=1..100", "-o", "m.plan")
    assert "m.net:4" in message
    assert "seq" in message


def test_buckets(mpc):
    wide = SIZES + "input x: f32[batch, seq, 256]\noutput y = x * 2\n"
    assert buckets_of(mpc, wide, set={"seq": "1..4096"}, buckets=2) == ["seq=1..1536", "seq=1537..4096"]
    assert len(buckets_of(mpc, wide, set={"seq": "1..8", "batch": "1,2"})) == 2  # too small to be worth more


@pytest.mark.slow_on_host
def test_a_branch_on_the_size_cuts_the_range(mpc, rng, target):
    model = MEAN + "if seq > 5 { x = x * 2 }\noutput z = x\n"
    assert buckets_of(mpc, model, set={"seq": "1..9"}) == ["seq=1..5", "seq=6..9"]
    compare_sizes(mpc, model, {"seq": "1..9"}, [(5,), (6,)], lambda seq: rows(rng, 2, seq), target=target)


@pytest.mark.slow_on_host
def test_check_bench_and_explain(mpc, rng, target):
    arguments = mpc.arguments(MEAN, set={"batch": "1..4", "seq": "1..6,7..12"}, target=target)
    assert "FAILED" not in mpc("check", *arguments).stdout
    for command in ["bench", "explain"]:
        every = mpc(command, *arguments, "--json").stdout
        assert len(json.loads(every)["shapes"]) == 2
        assert "mpc.sizes" not in every
    one = json.loads(mpc("bench", *arguments, *mpc.inputs(rows(rng, 3, 8)), "--json").stdout)
    assert [shape["input_shapes"] for shape in one["shapes"]] == [{"x": [3, 8, 8]}]
    assert one["batch"] == 3


def test_the_guard_and_index_checks_see_no_padding(mpc, rng, target):
    sample = {"ids": rng.integers(0, 49, (2, 7))}
    plan = compile_with(mpc, TEXT, sample, set=RANGES, buckets=1, target=target)
    assert "fp16: " in mpc("explain", plan).stdout
    for batch, seq, overflows in [(1, 1, False), (3, 13, False), (3, 13, True)]:
        ids = rng.integers(0, 49, (batch, seq))
        ids[-1, -1] = 49 if overflows else 0
        outputs, fell_back = run_plan(mpc, plan, {"ids": ids})
        expected = mpc.reference(TEXT, {"ids": ids}, set={"batch": batch, "seq": seq})
        assert_close(outputs["y"], expected["y"], "auto")
        assert fell_back == overflows
    ids[1, 2] = 50
    assert "50" in mpc.error("run", plan, *mpc.inputs({"ids": ids}))


@pytest.mark.slow_on_host
def test_a_run_leaves_nothing_for_a_smaller_one(mpc, package, rng, target):
    from mpc import load

    model = MEAN + "output z = x |> a: linear(64) |> b: multihead_attention(2) |> sum(1)\n"
    plan = load(mpc.compile(model, set=RANGES, buckets=1, target=target, precision="fp32"))
    x = rows(rng, 2, 5)["x"]
    first = plan(x)
    plan(np.full((4, 24, 8), np.nan, np.float32))
    for again, before in zip(plan(x), first, strict=True):
        np.testing.assert_array_equal(again, before)


@pytest.mark.slow_on_host
def test_new_weights_serve_every_size(mpc, package, rng, target):
    from mpc import load

    model = SIZES + 'input x: f32[batch, seq, 8]\noutput y = sum(x * weight("w", [12, 8])[:seq], 1)\n'
    plan = load(mpc.compile(model, set={"seq": "1..12"}, refit=True, target=target))
    w = rng.standard_normal((12, 8), np.float32)
    plan.load_state_dict({"w": w})
    for seq in [4, 9]:
        x = rows(rng, 2, seq)["x"]
        assert_close(plan(x), (x * w[:seq]).sum(1), "fp32")


@pytest.mark.slow_on_host
def test_gradient_entries(mpc, package, rng, target):
    from mpc import load

    model = SIZES + "input x: f32[batch, seq, 8]\ninput w: f32[8]\noutput y = x * w - mean(x, 1, true)\n"
    plan = load(mpc.compile(model, set=RANGES, gradients=["x", "w"], parameters="w", target=target))
    forward, backward = plan.entries["forward"], plan.entries["backward"]
    for point in [(3, 7), (1, 2)]:
        given = rows(rng, *point) | {
            "w": rng.standard_normal(8, np.float32),
            "y.grad": rows(rng, *point)["x"],
        }
        x, w, dy = given.values()
        assert_close(forward(x, w), x * w - x.mean(1, keepdims=True), "fp32")
        dx, dw = backward(*[given[info.name] for info in backward.inputs])
        assert_close(dx, dy * w - dy.mean(1, keepdims=True), "fp32")
        assert_close(dw, (dy * x).sum((0, 1)), "fp32")
