"""Counted dimensions in .net files."""

import numpy as np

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
