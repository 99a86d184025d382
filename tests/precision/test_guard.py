"""The run-time guard: inputs that a plan was not compiled with get their answer from its fallback."""

import numpy as np
import pytest

from guarded import FELL_BACK, compile_with, labels, run_plan
from harness import assert_close

MLP = """
param size = 256, bias = true
input x: f32[size, size]
h = x |> a: linear(size, bias) |> relu |> b: linear(size, bias) |> relu |> c: linear(size, bias) |> relu
output y = h |> head: linear(16, bias)
"""

SIZES = [
    pytest.param(("host", 256), id="host"),
    pytest.param(("host", 1024), id="host-1024", marks=pytest.mark.slow),
    pytest.param(("gpu", 256), id="gpu", marks=pytest.mark.gpu),
    pytest.param(("gpu", 1024), id="gpu-1024", marks=pytest.mark.gpu),
]


@pytest.fixture(params=SIZES)
def sized(request):
    """Options that compile MLP for one target and size."""
    place, size = request.param
    return {"target": "host" if place == "host" else None, "set": {"size": size}, "tune": "off"}


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def assert_right(mpc, model, plan, inputs, falls_back, **options):
    __tracebackhide__ = True
    outputs, fell_back = run_plan(mpc, plan, inputs)
    for name, expected in mpc.reference(model, inputs, **options).items():
        assert_close(outputs[name], expected, "auto", name)
    assert fell_back == falls_back


@pytest.mark.parametrize("sample", ["normal", "zeros", "ones", "none"])
def test_a_large_column(mpc, sized, sample, rng):
    size = sized["set"]["size"]
    x = normal(rng, size, size)
    samples = {"normal": {"x": x}, "zeros": {"x": 0 * x}, "ones": {"x": np.ones_like(x)}, "none": {}}
    plan = compile_with(mpc, MLP, samples[sample], **sized)
    assert "fp16: " in mpc("explain", plan).stdout
    assert_right(mpc, MLP, plan, {"x": normal(rng, size, size)}, False, set=sized["set"])
    x[:, 7] = rng.uniform(1e5, 5e5, size)
    assert_right(mpc, MLP, plan, {"x": x}, True, set=sized["set"])


def test_a_large_column_behind_an_argmax(mpc, sized, rng):
    model = MLP.replace("16, bias)", "16, bias) |> argmax(1)")
    size = sized["set"]["size"]
    x = normal(rng, size, size)
    plan = compile_with(mpc, model, {"x": x}, **sized)
    x[np.arange(size), np.arange(size)] = 3e5
    outputs, fell_back = run_plan(mpc, plan, {"x": x})
    assert fell_back
    assert np.mean(outputs["y"] == mpc.reference(model, {"x": x}, set=sized["set"])["y"]) > 0.99


def test_tiny_inputs(mpc, sized, rng):
    size = sized["set"]["size"]
    sized["set"]["bias"] = "false"
    x = normal(rng, size, size)
    plan = compile_with(mpc, MLP, {"x": x}, **sized)
    assert_right(mpc, MLP, plan, {"x": x * 1e-8}, True, set=sized["set"])
    assert_right(mpc, MLP, plan, {"x": 0 * x}, False, set=sized["set"])
    x[:-1] *= 1e-8  # the last row decides the error
    assert_right(mpc, MLP, plan, {"x": x}, False, set=sized["set"])


# A token that the sample lacks has a huge row, so the overflow happens inside the model.
TOKENS = """
input ids: i64[{shape}]
h = ids |> table: embedding(50, 64)
"""
BEHIND_A_TABLE = {
    "relu chain": "h = h |> a: linear(128) |> relu |> b: linear(128) |> relu |> c: linear(8)",
    "saturating activation": "h = h |> a: linear(128) |> tanh |> b: linear(8)",
    "one output under a relu": "h = h |> a: linear(1024) |> b: linear(1024) |> c: linear(1) |> relu",
    "norm": "h = h |> a: linear(128) |> b: linear(128) |> c: layer_norm |> d: linear(8)",
    "attention": "h = h |> a: linear(64) |> b: multihead_attention(2, is_causal = true)",
    "masked attention": "h = h |> a: linear(64) |> b: multihead_attention(4, key_padding_mask = ids == 0)",
    "pool": "h = h |> a: linear(64) |> transpose(1, 2) |> b: conv1d(32, 3, padding = 1) |> max_pool1d(2)",
    "convolutions": "h = h |> a: linear(64) |> reshape(2, 40, 8, 8)"
    " |> b: conv2d(32, 3, stride = 2, padding = 1)"
    " |> relu |> c: conv2d(32, 3, padding = 2, dilation = 2, groups = 2)"
    " |> d: conv_transpose2d(16, 3, stride = 2, padding = 1, output_padding = 1, groups = 2)",
    "dense block": "h = h |> a: linear(64) |> reshape(2, 40, 8, 8) |> b: conv2d(64, 1)\n"
    "for i in range(2) { h = concat([h, h |> n{i}: batch_norm |> relu |> c{i}: conv2d(64, 1)], 1) }\n"
    "h = h |> c: batch_norm |> relu |> d: conv2d(64, 1)",
}


@pytest.mark.parametrize("layers", BEHIND_A_TABLE)
def test_an_overflow_inside_the_model(mpc, target, layers, rng):
    model = TOKENS.format(shape="2, 40") + "h = h * unsqueeze(where(ids == 49, 3e5, 1.0), -1)\n"
    model += BEHIND_A_TABLE[layers] + "\noutput y = h\n"
    ids = rng.integers(0, 49, (2, 40))
    plan = compile_with(mpc, model, {"ids": ids}, target=target)
    assert_right(mpc, model, plan, {"ids": ids}, False)
    ids[1, 20] = 49
    assert_right(mpc, model, plan, {"ids": ids}, True)


def amplifier(rng, second):
    """Its first layer overflows in one channel, on a token that the sample lacks, and in no loop kernel."""
    table = normal(rng, 50, 64)
    table[:, 0] = 0
    table[49, 0] = 200
    first = normal(rng, 64, 64) / 8
    first[:, 0] = 0
    first[5, 0] = 500
    return {"table.weight": table, "first.weight": first, "second.weight": second}


@pytest.mark.parametrize("signs", ["mixed", "negative"])
def test_an_overflow_that_a_relu_would_hide(mpc, target, signs, rng):
    model = TOKENS.format(shape="128") + (
        "output y = h |> first: linear(64, false) |> second: linear(64, false) |> relu\n"
    )
    second = normal(rng, 64, 64) / 8
    if signs == "negative":
        second[:, 5] = -1e-6
    weights = mpc.weights(amplifier(rng, second))
    ids = rng.integers(0, 49, 128)
    plan = compile_with(mpc, model, {"ids": ids}, target=target, weights=weights)
    scans = [label for label in labels(mpc, plan) if label.endswith("range scan")]
    assert scans == [("first" if signs == "negative" else "second") + ": range scan"]
    ids[3] = 49
    assert_right(mpc, model, plan, {"ids": ids}, True, weights=weights)


def test_the_guard_itself_scans_a_small_output(mpc, target, rng):
    model = (
        TOKENS.format(shape="60") + "output y = h |> first: linear(64, false) |> second: linear(64, false)"
    )
    weights = mpc.weights(amplifier(rng, normal(rng, 64, 64) / 8))
    ids = rng.integers(0, 49, 60)
    plan = compile_with(mpc, model, {"ids": ids}, target=target, weights=weights)
    assert labels(mpc, plan)[-2:] == ["second: linear", "guard"]
    assert_right(mpc, model, plan, {"ids": ids}, False, weights=weights)
    ids[-1] = 49
    assert_right(mpc, model, plan, {"ids": ids}, True, weights=weights)


def test_a_bad_index_is_still_an_error(mpc, target, rng):
    model = TOKENS.format(shape="2, 40") + "output y = exp(h) |> a: linear(128) |> relu |> b: linear(8)"
    plan = mpc.compile(model, target=target)
    assert labels(mpc, plan)[-1] == "guard"
    said = mpc.error("run", plan, *mpc.inputs({"ids": np.full((2, 40), 50)}))
    assert "input 'ids' gives an index outside [0, 50)" in said
    assert FELL_BACK not in said


MASKED = {
    "fused": "output y = x |> a: linear(128) |> b: multihead_attention(2, attn_mask = mask)",
    "plain softmax": """
    h = x |> a: layer_norm |> b: linear(128)
    p = softmax(h @ transpose(h, 1, 2) / 11 + mask, -1)
    output weights = p
    output y = p @ h |> c: linear(128)
    """,
}


@pytest.mark.parametrize("attention", MASKED)
def test_a_mask_of_infinities_needs_no_fallback(mpc, target, attention, rng):
    model = "input x: f32[4, 128, 128]\ninput mask: f32[128, 128]\n" + MASKED[attention]
    plan = mpc.compile(model, target=target)
    for hidden in (-np.inf, -1e9, np.finfo(np.float32).min):
        mask = np.triu(np.full((128, 128), hidden, np.float32), 1)
        assert_right(mpc, model, plan, {"x": normal(rng, 4, 128, 128), "mask": mask}, False)


def test_the_fallback_keeps_hidden_keys_hidden(mpc, target, rng):
    model = """
    input x: f32[4, 70, 128]
    input padding: bool[4, 70]
    output y = x |> a: linear(128) |> b: multihead_attention(1, key_padding_mask = padding)
    """
    plan = mpc.compile(model, target=target)
    inputs = {"x": normal(rng, 4, 70, 128), "padding": np.broadcast_to(np.arange(70) > 0, (4, 70))}
    inputs["x"] *= 1e4
    assert_right(mpc, model, plan, inputs, True)


@pytest.mark.parametrize(
    ("channels", "layer"),
    [
        (128, "conv2d(128, 3, padding = 1, groups = 32)"),
        (36, "conv2d(60, 3, groups = 3)"),
        (128, "conv_transpose2d(64, 3, stride = 2, groups = 16)"),
    ],
)
def test_a_nan_stays_in_its_group(mpc, target, channels, layer, rng):
    model = f"input x: f16[8, {channels}, 28, 28]\noutput y = x |> a: {layer} |> relu"
    plan = mpc.compile(model, target=target)
    assert "groups became" in mpc("explain", plan, "--no-variants").stdout
    x = normal(rng, 8, channels, 28, 28).astype(np.float16)
    x[0, 5, 5, 5] = np.nan
    assert_right(mpc, model, plan, {"x": x}, True)


def test_values_behind_a_norm_need_no_guard(mpc):
    model = TOKENS.format(shape="8, 64") + "output y = h |> a: layer_norm |> b: multihead_attention(2)"
    assert "guard" not in labels(mpc, mpc.compile(model, target="sm_90"))


def test_the_weights_are_stored_once(mpc):
    options = {"target": "sm_90", "set": {"size": 1024}}
    guarded, bare = (mpc.compile(MLP, precision=name, **options) for name in ("auto", "fp16"))
    assert labels(mpc, guarded)[-1] == "guard"
    assert "guard" not in labels(mpc, bare)
    assert guarded.stat().st_size < 1.05 * bare.stat().st_size


def test_each_shape_has_its_own_guard(mpc, target, rng):
    model = "param batch = 1\n" + MLP.replace("f32[size, size]", "f32[batch, size]")
    plan = mpc.compile(model, target=target, set={"batch": "128,256"})
    for rows in (100, 256):
        x = normal(rng, rows, 256) * 1e6
        assert_right(mpc, model, plan, {"x": x}, True, set={"batch": rows})


def test_the_guard_can_be_switched_off(mpc):
    assert "guard" not in labels(mpc, mpc.compile(MLP, target="sm_90", disable="guard"))


def test_python_counts_the_runs_and_says_so_once(mpc, package, target, rng):
    import mpc as python_api

    x, model = normal(rng, 256, 256), mpc.write(MLP)
    plan = python_api.load(compile_with(mpc, model, {"x": x}, target=target))
    usual = plan(x)
    assert plan.fallback_runs == 0
    with pytest.warns(UserWarning, match=FELL_BACK) as caught:
        large = [plan(x * 1e6) for _ in range(2)]
    assert (len(caught), plan.fallback_runs) == (1, 2)
    assert_close(large[1], mpc.reference(model, {"x": x * 1e6})["y"], "auto")
    np.testing.assert_array_equal(plan(x), usual)
    assert plan.fallback_runs == 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:mpc. a run's inputs")
def test_queued_runs_on_several_streams_each_get_their_own_answer(mpc, package, rng):
    torch = pytest.importorskip("torch")
    import mpc as python_api

    x, model, options = normal(rng, 1024, 1024), mpc.write(MLP), {"set": {"size": 1024}}
    path = compile_with(mpc, model, {"x": x}, tune="off", **options)
    batches = [x * np.float32(scale) for scale in (1, 1e6, 1e-9)]
    on_gpu = [torch.from_numpy(batch).cuda() for batch in batches]
    plans, streams = [python_api.load(path) for _ in range(4)], [torch.cuda.Stream() for _ in range(4)]
    torch.cuda.synchronize()
    results = []
    for turn in range(60):
        with torch.cuda.stream(streams[turn % 4]):
            results.append(plans[turn % 4](on_gpu[turn % 3]))
    torch.cuda.synchronize()
    expected = [mpc.reference(model, {"x": batch}, **options)["y"] for batch in batches]
    for turn, result in enumerate(results):
        assert_close(result.cpu().numpy(), expected[turn % 3], "auto")
    assert sum(plan.fallback_runs for plan in plans) == 40


def test_a_plan_is_timed_on_inputs_inside_its_range(mpc, target, rng):
    plan = compile_with(mpc, MLP, {"x": normal(rng, 256, 256) / 100}, target=target)
    assert FELL_BACK not in mpc("bench", plan, "--seconds", "0.001").stderr


def test_one_tiny_input_beside_a_zero_and_an_ordinary_one(mpc, target, rng):
    model = """
    input a: f32[256, 256]
    input b: f32[256, 256]
    input c: f32[256, 256]
    output y = a |> first: linear(256, false) |> relu |> second: linear(256, false)
    output z = b * tanh(c + 1) |> third: linear(256, false) |> relu |> fourth: linear(256, false)
    """
    inputs = {name: normal(rng, 256, 256) for name in "abc"}
    plan = compile_with(mpc, model, inputs, target=target)
    inputs["c"] *= 0
    assert_right(mpc, model, plan, inputs, False)
    inputs["b"] *= 1e-8
    assert_right(mpc, model, plan, inputs, True)
