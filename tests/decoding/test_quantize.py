"""--quantize. Most weights here lie on the narrow type's grid, so the usual tolerances hold."""

import re

import numpy as np
import pytest

from harness import assert_close
from peer.accuracy import relative_error
from variants import floats

E4M3 = np.array([(m if e == 0 else (8 + m) << (e - 1)) / 512 for e in range(16) for m in range(8)][:-1])


def grid_weights(rng, kind, columns, depth, group):
    """Each group holds the ends of its range, so it gets the scale that it was made with."""
    groups = -(-depth // group)
    shape = (columns, groups, group)
    if kind == "int4":
        levels = rng.integers(0, 16, shape)
        levels[..., :2] = [0, 15]
        levels = (levels - rng.integers(0, 16, (columns, groups, 1))) / 16
    elif kind == "int8":
        levels = rng.integers(-127, 128, shape) / 128
        levels[..., 1] = -127 / 128
    else:
        levels = rng.choice(E4M3, shape) * rng.choice([-1, 1], shape) / 256
        levels[..., 0] = 448 / 256
    scaled = levels * rng.integers(8, 32, (columns, groups, 1)) / 64
    return floats(scaled.reshape(columns, -1)[:, :depth])


# Rows, depth, columns, the group (0 for a whole channel), and whether the weights are widened in registers.
SHAPES = {
    "by channel": (1, 160, 37, 0, True),
    "groups": (3, 2240, 21, 32, True),
    "long groups in stages": (8, 6144, 16, 192, True),
    "several blocks of rows": (27, 128, 50, 64, True),
    "several tiles": (2, 64, 9000, 32, True),
    "many blocks in rounds": (1, 2080, 6400, 32, True),
    "a ragged group": (2, 150, 40, 20, False),
    "many rows": (70, 96, 48, 32, False),
}
QUICK = {
    ("int4", "groups", "fp16"),
    ("int8", "by channel", "fp16"),
    ("int4", "many rows", "fp16"),
}


@pytest.mark.parametrize(
    ("kind", "case", "precision"),
    [
        pytest.param(
            kind, case, precision, marks=[] if (kind, case, precision) in QUICK else pytest.mark.slow_on_host
        )
        for kind in ["fp8", "int8", "int4"]
        for case in SHAPES
        for precision in ["fp32", "fp16", "bf16"]
        if case != "many blocks in rounds" or (kind, precision) == ("int4", "fp16")
    ],
)
def test_weights_on_the_grid_are_kept(mpc, rng, target, kind, case, precision):
    rows, depth, columns, group, in_registers = SHAPES[case]
    weight, bias = grid_weights(rng, kind, columns, depth, group or depth), floats(rng.normal(size=columns))
    x = floats(rng.normal(size=(rows, depth)))
    model = f"input x: f32[{rows}, {depth}]\noutput y = x |> fc: linear({columns})"
    options = {"weights": {"fc.weight": weight, "fc.bias": bias}, "quantize": kind, "group_size": str(group)}
    plan = mpc.compile(model, target=target, precision=precision, **options)
    assert_close(mpc.run(plan, {"x": x})["y"], x.astype(float) @ weight.T + bias, precision)
    notes = [note for step in mpc.explain(plan)["steps"] for note in step["notes"]]
    assert any("matrix-vector kernel" in note for note in notes) == in_registers


def test_four_bits_beat_the_grid_that_spans_each_group(mpc, rng):
    weight = floats(rng.normal(size=(64, 64)))
    model = "input x: f32[64, 64]\noutput y = x |> fc: linear(64, bias=false)"
    options = {"target": "host", "precision": "fp32", "quantize": "int4", "weights": {"fc.weight": weight}}
    found = mpc.run(model, {"x": floats(np.eye(64))}, **options)["y"].T
    groups = weight.reshape(-1, 32)
    step = np.ptp(groups, axis=1, keepdims=True) / 15
    plain = (np.rint(groups / step) * step).reshape(weight.shape)
    assert relative_error(found, weight) < relative_error(plain, weight)
    assert np.linalg.norm((found - weight) * weight) < 0.9 * np.linalg.norm((plain - weight) * weight)


@pytest.mark.slow_on_host
@pytest.mark.parametrize("rows", [2, 40])
def test_the_guards_fallback_reads_the_narrow_weights(mpc, rng, target, rows):
    weight = grid_weights(rng, "int4", 4096, 2048, 32)
    model = f"input x: f32[{rows}, 2048]\noutput y = x |> fc: linear(4096, bias=false)"
    plan = mpc.compile(model, target=target, quantize="int4", weights={"fc.weight": weight})
    x = floats(rng.normal(size=(rows, 2048)) * 1e6)
    assert mpc.explain(plan)["steps"][-1]["label"] == "guard"
    assert_close(mpc.run(plan, {"x": x})["y"], x.astype(float) @ weight.T, "fp32")


@pytest.mark.slow_on_host
def test_a_range_of_rows_spans_both_ways_to_widen(mpc, rng, target):
    weight = grid_weights(rng, "int8", 80, 64, 64)
    model = "param rows = 1\ninput x: f32[rows, 64]\noutput y = x |> fc: linear(80, bias=false)"
    options = {
        "precision": "fp16",
        "quantize": "int8",
        "weights": {"fc.weight": weight},
        "set": {"rows": "1..100"},
    }
    plan = mpc.compile(model, target=target, **options)
    for rows in [3, 77]:
        x = floats(rng.normal(size=(rows, 64)))
        assert_close(mpc.run(plan, {"x": x})["y"], x @ weight.T, "fp16")


TIED = """
param rows = 1
input ids: i64[rows]
x = ids |> table: embedding(1000, 256) |> mix: linear(256) |> rms_norm
tie("head.weight", "table.weight")
output y = x |> head: linear(1000, bias=false)
"""


@pytest.mark.parametrize(
    ("kind", "bits"), [("int4", 4.7), pytest.param("fp8", 8.2, marks=pytest.mark.slow_on_host)]
)
def test_every_shape_and_a_tied_table_share_the_narrow_weights(mpc, target, kind, bits):
    plan = mpc.path(".plan")
    options = {"target": target, "precision": "fp16", "quantize": kind, "set": {"rows": "1,64"}}
    summary = mpc(*mpc.arguments(TIED, **options), "-o", plan).stdout
    assert "unshared" not in summary
    stored = float(re.search(r"weights ([\d.]+) KiB", summary)[1]) * 1024
    assert stored < 1256 * 256 * bits / 8 + 4096
    one, many = (mpc.run(plan, {"ids": np.arange(7, 7 + rows)})["y"] for rows in [1, 64])
    assert_close(one, many[:1], "fp16")


@pytest.mark.parametrize("precision", ["auto", pytest.param("fp32", marks=pytest.mark.slow_on_host)])
def test_the_summary_gives_the_measured_error(mpc, rng, target, precision):
    model = "input x: f32[4, 256]\noutput y = x |> a: linear(256) |> gelu |> b: linear(64)"
    inputs, plan = {"x": floats(rng.normal(size=(4, 256)))}, mpc.path(".plan")
    arguments = mpc.arguments(model, target=target, precision=precision, quantize="int4")
    summary = mpc(*arguments, *mpc.inputs(inputs), "-o", plan).stdout
    printed = float(re.search(r"quantized +int4.* error ([\d.e-]+) against FP32", summary)[1])
    error = relative_error(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs)["y"])
    assert 0.02 < error < 0.2
    assert printed == pytest.approx(error, rel=0.1)


def test_small_and_non_finite_weights_stay_wide(mpc, rng):
    model = (
        "input x: f32[1, 64]\noutput y = x |> a: linear(64, bias=false) |> tanh |> b: linear(8, bias=false)"
    )
    weights = {"a.weight": floats(rng.normal(size=(64, 64))), "b.weight": floats(rng.normal(size=(8, 64)))}
    weights["a.weight"][3, 5] = np.inf
    inputs, plan = {"x": floats(rng.normal(size=(1, 64)))}, mpc.path(".plan")
    arguments = mpc.arguments(model, target="host", precision="fp32", quantize="int4", weights=weights)
    assert "--quantize found no" in mpc(*arguments, "-o", plan).stderr
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs, weights=weights)["y"], "fp32")


@pytest.mark.parametrize(
    ("flags", "message", "status"),
    [
        (["--quantize", "int3"], "fp8, int8 or int4", 2),
        (["--group-size", "32"], "--group-size needs --quantize", 2),
        (["--quantize", "int8", "--refit"], "weights can be replaced", 1),
        (["--quantize", "int8", "--precision", "fp8"], "leave out --quantize", 1),
        (
            ["--quantize", "int8", "--train", "--loss", "mse", "--optimizer", "sgd(lr=0.1)"],
            "is for inference",
            1,
        ),
    ],
)
def test_refusals(mpc, flags, message, status):
    model = mpc.write("input x: f32[1, 64]\noutput y = linear(x, 64)")
    assert message in mpc.error(model, "--target", "host", "-o", "out.plan", *flags, status=status)
