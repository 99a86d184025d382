"""The matrix-vector kernels of a decoder's step, and what fuses into them."""

import numpy as np
import pytest

from harness import MODELS, assert_close
from variants import floats

# Only a step that attends to a cache gets these kernels for wide weights.
CACHE = """
input cache: f32[{rows}, {key_heads}, 24, {head}]
input length: i64[{rows}]
mask = arange(24) < length[:, none, none, none]
"""
LAYER = """
input x: f32[{rows}, 1, {width}]
input angle: f32[{rows}, 1, 1, {head}]
cosine, sine = [cos(angle), sin(angle)]
block heads(x) {{ return transpose(reshape(x, {rows}, 1, -1, {head}), 1, 2) }}
block rotate(x, cosine, sine) {{
  return x * cosine + concat([-x[..., {head} // 2:], x[..., :{head} // 2]], -1) * sine
}}
n = x |> before: {norm}
q = n |> q: linear({width}) |> heads |> rotate(cosine, sine)
output k = n |> k: linear({key_heads} * {head}) |> heads |> rotate(cosine, sine)
output v = n |> v: linear({key_heads} * {head}) |> heads
mixed = attention(q, cache, cache, mask, enable_gqa=true) |> transpose(1, 2) |> reshape({rows}, 1, -1)
h = x + (mixed |> o: linear({width}, bias=false))
m = h |> after: {norm}
gated = silu(m |> gate: linear({hidden}, bias=false)) * (m |> up: linear({hidden}, bias=false))
output y = h + (gated |> down: linear({width}, bias=false))
"""
STEP = """
output unrelated = attention(cache[:, :, :1], cache, cache, mask)
input x: f32[{rows}, {depth}]
"""


def check(mpc, rng, model, precision, **options):
    """Returns the launches."""
    plan = mpc.explain(model, precision=precision, **options | {"target": "host"})
    inputs = {
        port["name"]: rng.integers(1, 25, port["shape"])
        if port["name"] == "length"
        else floats(rng.normal(size=port["shape"]))
        for port in plan["inputs"]
    }
    actual, expected = mpc.run(model, inputs, precision=precision, **options), mpc.reference(model, inputs)
    for name in expected:
        assert_close(actual[name], expected[name], precision, name)
    return plan["steps"]


def kinds(steps):
    notes = [" ".join(step["notes"]) for step in steps]
    return [
        "matvec" if "matrix-vector kernel" in n else "attention" if "cache attention" in n else "other"
        for n in notes
    ]


@pytest.mark.parametrize(
    ("precision", "rows", "norm"),
    [
        ("fp16", 1, "rms_norm"),
        pytest.param("fp32", 3, "layer_norm", marks=pytest.mark.slow_on_host),
        pytest.param("bf16", 8, "rms_norm", marks=pytest.mark.slow_on_host),
        pytest.param("tf32", 2, "rms_norm", marks=pytest.mark.slow_on_host),
    ],
)
def test_a_decoders_layer_takes_five_launches(mpc, rng, target, precision, rows, norm):
    model = (CACHE + LAYER).format(rows=rows, width=96, head=32, key_heads=1, hidden=136, norm=norm)
    steps = check(mpc, rng, model, precision, target=target)
    assert [kind for kind in kinds(steps) if kind != "other"] == [
        "matvec",
        "attention",
        "matvec",
        "matvec",
        "matvec",
    ]
    assert kinds(steps).count("other") == 2  # the mask and the sines


@pytest.mark.slow_on_host
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 8, 1), (5, 200, 37), (8, 5000, 24), (1, 20008, 17), (2, 72, 8501), (7, 40, 70000)],
)
def test_odd_shapes(mpc, rng, target, precision, rows, depth, columns):
    model = (CACHE + STEP).format(rows=rows, depth=depth, head=8, key_heads=1)
    steps = check(
        mpc,
        rng,
        f"{model}output y = x |> rms_norm |> fc: linear({columns}) |> relu",
        precision,
        target=target,
    )
    assert kinds(steps).count("matvec") == 1


# What follows a matmul `h` of 64 columns, and whether it joins the kernel.
EPILOGUES = {
    "neighbours swap": ("flatten(flip(reshape(h, 3, 32, 2), 2)) * h", True),
    "far halves meet": ("h[:, :32] * tanh(h[:, 32:])", True),
    "a window of columns": ("exp(h[:, 11:50])", True),
    "all columns are reversed": ("flip(h, 1) + h", False),
    "rows meet": ("flip(h, 0) + h", False),
    "a softmax": ("softmax(h, 1)", False),
}


@pytest.mark.slow_on_host
@pytest.mark.parametrize("case", EPILOGUES)
def test_only_what_one_block_holds_joins_the_kernel(mpc, rng, target, case):
    expression, joins = EPILOGUES[case]
    model = (CACHE + STEP).format(rows=3, depth=48, head=8, key_heads=1)
    steps = check(mpc, rng, f"{model}h = linear(x, 64)\noutput y = {expression}", "fp32", target=target)
    assert (kinds(steps)[-1] == "matvec") == joins


@pytest.mark.slow_on_host
def test_the_guard_repeats_a_step_whose_operand_overflows(mpc, rng, target):
    model = (CACHE + STEP).format(rows=2, depth=1024, head=8, key_heads=1)
    model += "output y = x |> a: linear(2048) |> exp |> b: linear(2048)"
    plan = mpc.compile(model, target=target)
    inputs = {"x": floats(rng.normal(size=(2, 1024)) * 8), "cache": floats(rng.normal(size=(2, 1, 24, 8)))}
    inputs["length"] = np.array([3, 24])
    assert mpc.explain(plan)["steps"][-1]["label"] == "guard"
    assert_close(mpc.run(plan, inputs)["y"], mpc.reference(model, inputs)["y"], "fp16")


@pytest.mark.slow_on_host
def test_a_plan_with_replaceable_weights(mpc, rng, target):
    model = (CACHE + LAYER).format(rows=2, width=64, head=16, key_heads=2, hidden=72, norm="rms_norm")
    assert kinds(check(mpc, rng, model, "fp16", target=target, refit=True)).count("matvec") == 4


def test_other_models_keep_their_libraries(mpc):
    steps = mpc.explain("input x: f32[1, 512]\noutput y = linear(x, 512)", target="host", precision="fp16")[
        "steps"
    ]
    assert "matvec" not in kinds(steps)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_each_layer_of_llama_stores_its_residual_and_writes_its_cache_in_five_launches(mpc, quantize):
    sizes = {"depth": 3, "width": 64, "heads": 4, "kv_heads": 2, "hidden": 96, "vocabulary": 128}
    options = {"target": "host", "precision": "fp16", "quantize": quantize, "no_variants": True}
    steps = mpc.explain(MODELS / "llama.net", entry="decode", set=sizes, **options)["steps"]
    last = [step for step in steps if step["label"].startswith("model.layers.2.")]
    assert kinds(last) == ["matvec", "attention", "matvec", "matvec", "matvec"]
    assert [step["label"].count("linear") for step in last] == [3, 0, 1, 2, 1]
