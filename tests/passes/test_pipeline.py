"""What the passes gain in a whole compile, with the same result. test_pass_cases.py has each one alone."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import assert_close
from variants import assert_matches_reference

IMAGE = "input x: f32[2, 8, 6, 6]\n"
TOKENS = "input x: f32[2, 6, 16]\n"
CONV = "a: conv2d(8, 3, padding = 1)"

# The model, and the kind of each launch: a library's, or k for a loop kernel.
LAUNCHES = {
    "batch norm and relu join the convolution": (
        IMAGE + f"output y = x |> {CONV} |> n: batch_norm |> relu",
        "k conv k",
    ),
    "a residual joins it too": (
        IMAGE + f"h = x |> {CONV}\noutput y = relu((h |> b: conv2d(8, 1)) + h) |> c: conv2d(8, 1)",
        "k conv conv conv k",
    ),
    "a residual and a norm are one kernel": (
        TOKENS + "h = x |> a: linear(16)\noutput y = (h |> b: linear(16)) + h |> n: layer_norm",
        "k matmul matmul k",
    ),
    "a concatenation has no launch": (
        TOKENS + "h = x |> a: linear(16)\n"
        "output y = concat([h |> b: linear(8), h |> c: linear(8) |> relu], -1) |> d: linear(8)",
        "k matmul matmul matmul matmul",
    ),
}

# The pass, a model, and the figure of `explain` that the pass must lower.
GAINS = [
    ("fold-batch-norm", IMAGE + f"output y = x |> {CONV} |> n: batch_norm |> b: conv2d(8, 1)", "launches"),
    ("epilogue", IMAGE + f"output y = x |> {CONV} |> relu |> b: conv2d(8, 1)", "launches"),
    ("fuse", TOKENS + "output y = tanh(x) * x + 1", "launches"),
    ("simplify", TOKENS + "output y = x |> a: linear(8) |> relu |> relu |> b: linear(8)", "launches"),
    ("trim", TOKENS + "output y = (x |> a: linear(16) |> n: layer_norm |> b: linear(8))[:, 2]", "flops"),
    ("reshape-conv", "input x: f32[2, 8, 1, 1]\n" + f"output y = x |> {CONV}", "flops"),
    ("precision", "input x: f32[2, 256]\noutput y = x |> a: linear(256)", "weight_bytes"),
    (
        "memory",
        "input x: f32[512, 64]\nfor i in range(6) { x = softmax(x, i % 2) * 99 }\n"
        "output y = x |> a: linear(8)",
        "arena_bytes",
    ),
]


@pytest.mark.parametrize("case", LAUNCHES)
def test_launches(mpc, case, rng, target):
    model, kinds = LAUNCHES[case]
    plan = mpc.explain(model, precision="fp16", target="host")
    assert " ".join(step["kind"].replace("kernel", "k") for step in plan["steps"]) == kinds
    assert_matches_reference(mpc, model, plan, rng, "fp16", target=target)


def test_a_residual_that_is_stored_anyway_joins_the_matmul(mpc, rng):
    model = TOKENS + "h = x |> a: linear(16)\nh = (h |> b: linear(16)) + h\n"
    model += "output y = (h |> n: layer_norm |> c: linear(16)) * h"
    plan = mpc.explain(model, precision="fp16", target="host")
    assert "b: linear + add" in [step["label"] for step in plan["steps"]]
    assert_matches_reference(mpc, model, plan, rng, "fp16", target="host")


def test_a_weight_gradient_takes_any_number_of_rows_without_a_copy(mpc):
    def launches(rows):
        model = f"input x: f32[{rows}, 256]\noutput y = x |> a: linear(256) |> relu |> b: linear(256)"
        return mpc.explain(model, precision="bf16", target="host", loss="mse", optimizer="sgd(lr=1)")[
            "launches"
        ]

    assert launches(1001) == launches(1000)


@pytest.mark.parametrize("pool", ["2", "3, stride = 2, padding = 1", "3, stride = 2, ceil_mode = true"])
def test_a_relu_before_a_max_pool_is_undone_on_the_pooled_tensor(mpc, pool, target):
    model = IMAGE + f"output y = x |> {CONV} |> relu |> max_pool2d({pool}) |> b: conv2d(8, 1)"
    options = {"precision": "fp32", "loss": "mse", "optimizer": "sgd(lr=0.1)"}
    plan, plain = (mpc.explain(model, target="host", disable=off, **options) for off in (None, "recompute"))
    assert plan["bytes"] < plain["bytes"]
    assert plan["launches"] <= plain["launches"]
    weights = [mpc.path(".safetensors") for _ in range(2)]
    shapes = {port["name"]: port["shape"] for port in plan["inputs"]}
    inputs = {name: np.random.default_rng(1).standard_normal(shapes[name], np.float32) for name in shapes}
    for off, path in zip((None, "recompute"), weights, strict=True):
        arguments = mpc.arguments(model, target=target, disable=off, steps=2, save=path, **options)
        mpc("train", *arguments, *mpc.inputs(inputs))
    assert_close(*(load_file(path)["a.weight"] for path in weights), "fp32")


@pytest.mark.parametrize(("name", "model", "figure"), GAINS, ids=[gain[0] for gain in GAINS])
def test_pass_gains_and_can_be_switched_off(mpc, name, model, figure, rng):
    options = {"precision": "fp16", "target": "host"}
    apart = [] if name == "fuse-epilogue" else ["fuse-epilogue"]  # which would make up for several others
    plan = mpc.explain(model, disable=apart, **options)
    assert plan[figure] < mpc.explain(model, disable=[name, *apart], **options)[figure]
    assert_matches_reference(mpc, model, plan, rng, "fp16", target="host")
    assert_matches_reference(mpc, model, plan, rng, "fp16", target="host", disable=name)


def test_a_patch_convolution_reads_one_row_for_each_patch(mpc, rng, target):
    model = "input x: f32[2, 3, 32, 32]\noutput y = x |> a: conv2d(64, 16, stride = 16)"
    plan = mpc.explain(model, precision="fp16", target="host")
    assert any("f16[2, 768, 2, 2], channels last" in note for note in plan["steps"][0]["notes"])
    assert_matches_reference(mpc, model, plan, rng, "fp16", target=target)


def test_a_large_stem_is_padded_too(mpc):
    model = "input x: f32[16, 3, 224, 224]\noutput y = x |> a: conv2d(64, 3, padding = 1)"
    plan = mpc.explain(model, precision="bf16", target="host")
    assert any("padded from 3 -> 64 to 8 -> 64" in note for step in plan["steps"] for note in step["notes"])


@pytest.mark.parametrize("channels", [96, 97])
def test_layout_copies_do_not_grow_with_depth(mpc, precision, channels):
    model = f"""
      param depth = 1
      input x: f32[8, {channels}, 56, 56]
      for i in range(depth) {{
        x = x |> spatial.{{i}}: conv2d({channels}, 7, padding = 3, groups = {channels}) |> permute(0, 2, 3, 1)
              |> norm.{{i}}: layer_norm |> permute(0, 3, 1, 2) |> mix.{{i}}: conv2d({channels}, 1)
      }}
      output x
    """
    shallow, deep = (
        mpc.explain(model, target="host", precision=precision, set={"depth": depth}) for depth in (2, 8)
    )
    # One launch a layer. Padding 97 channels for the tensor cores splits the norm into statistics and result.
    assert deep["launches"] - shallow["launches"] <= (
        3 if channels % 8 == 0 or precision == "fp32" else 4
    ) * (8 - 2)
    assert sum(step["label"].endswith(("layout", "cast")) for step in deep["steps"]) <= 2  # at the edges
