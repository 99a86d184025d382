"""Counted dimensions in .net files."""

import numpy as np
import pytest

from harness import assert_close

SUBSCRIPTS = ["-1", "0", ":-1", "-3:", "1:", "::2", ":1", "-9:2", ":20"]


def test_subscripts_follow_the_count(mpc):
    outputs = "".join(f"output y{i} = rows[{each}]\n" for i, each in enumerate(SUBSCRIPTS))
    model, x = (
        f"input x: f32[9, 2]; rows = compress(x, x[:, 0] > 4)\n{outputs}",
        np.arange(18.0).reshape(9, 2),
    )
    for given in (np.float32(x), np.float32(x - 10)):
        found, rows = mpc.reference(model, {"x": given}), given[given[:, 0] > 4]
        for i, each in enumerate(SUBSCRIPTS):
            bounds = [int(bound) if bound else None for bound in each.split(":")]
            np.testing.assert_array_equal(found[f"y{i}"], rows[slice(*bounds) if ":" in each else bounds[0]])
    assert "index" in mpc.error("run", mpc.write(model), "--reference", *mpc.inputs({"x": np.float32(-x)}))


ALONG_A_COUNT = """
output strided = s |> a: conv1d(2, 3, stride = 2, padding = 2, dilation = 2)
output spread = s |> b: conv_transpose1d(2, 4, 3, 1, 1) |> c: conv1d(2, 3, padding = "same")
y, h = transpose(s, 1, 2) |> d: gru(2, bidirectional = true, batch_first = true)
output steps = y
output last = h
output spectra = stft(s, 4, 2, center = false)
output padded = dft(s[..., none], 5)
output places = max_pool2d(s, [2, 1], return_indices = true)[1]
"""
SELECTED = "input x: f32[2, 3, 12]; input keep: bool[12]; s = compress(x, keep, 2)\n"


def test_layers_along_a_count_see_only_its_entries(mpc, rng):
    x = rng.standard_normal((2, 3, 12), np.float32)
    for count in (4, 7, 12):
        keep = rng.permutation(12) < count
        found = mpc.reference(SELECTED + ALONG_A_COUNT, {"x": x, "keep": keep})
        expected = mpc.reference(f"input s: f32[2, 3, {count}]{ALONG_A_COUNT}", {"s": x[..., keep]})
        for name, y in expected.items():
            np.testing.assert_allclose(found[name], y, atol=1e-12, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "layer",
    [
        "dft(s[..., none])",
        "stft(x, 12, window = s[0, 0])",
        "interpolate(s, size = 5)",
        "adaptive_avg_pool1d(s, 12)",
        "cross_entropy(s, argmax(s, -1), label_smoothing = 0.1)",
    ],
)
def test_a_capacity_never_passes_for_a_size(mpc, layer):
    assert "fixed size first" in mpc.error("opt", mpc.write(f"{SELECTED}output y = {layer}"))


SECOND_STAGE = """
input boxes: f32[1024, 4]; input scores: f32[1024]; input features: f32[1024, 512]; input owners: i64[3000]
kept = nms(concat([boxes[:, :2], boxes[:, :2] + abs(boxes[:, 2:])], 1), scores, 0.3)
hidden = features[kept] |> one: linear(512) |> relu |> two: linear(512)
output y = uncounted(hidden)
output totals = bincount(abs(owners) % 2000, 2000)
"""


def test_the_guard_repeats_a_run_that_selects_and_scatters(mpc, target, rng):
    shapes = {"boxes": (1024, 4), "scores": 1024, "features": (1024, 512)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs["owners"] = rng.integers(0, 2000, 3000)
    plan = mpc.compile(SECOND_STAGE, target=target)
    inputs["features"] *= 1e6
    assert "FP32" in mpc("run", plan, *mpc.inputs(inputs)).stderr
    found, expected = mpc.run(plan, inputs), mpc.reference(SECOND_STAGE, inputs)
    for name, y in expected.items():
        assert_close(found[name], y, "auto", name)


def test_a_random_sample_may_pass_the_capacity(mpc, target):
    model = """input x: f32[2048, 512]
    y = x |> one: linear(512) |> relu |> two: linear(512)
    output z = y * sum(compress(x[:, 0], x[:, 0] > 0, capacity = 8))"""
    plan = mpc.compile(model, target=target)
    x = np.full((2048, 512), -1, np.float32)
    x[:3] = 2
    assert_close(mpc.run(plan, {"x": x})["z"], mpc.reference(model, {"x": x})["z"], "auto")
