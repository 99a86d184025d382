"""Files whose shapes depend on the data, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from harness import assert_close
from onnx_exports import EXPORTERS, export_module
from onnx_text import run_onnxruntime, save

BOXES = """
    picked = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
    image = Gather<axis = 1>(picked, zero)
    number = Gather<axis = 1>(picked, two)
    place = Concat<axis = 1>(image, number)
    found = GatherND(boxes, place)
    confidence = GatherND(scores, picked)
    size = Shape(found)
    ones = ConstantOfShape<value = float[1] {1}>(size)
    shifted = Add(found, ones)
    rest = Slice(shifted, back, end, zero)
    rows = Gather(size, first)
    numbers = Range(first, rows, one)
    fewer = Min(rows, three)
    k = Unsqueeze(fewer, zero)
    best, order = TopK(confidence, k)
    total = ReduceSum(shifted, zero)
"""
CONSTANTS = {
    "most": [20],
    "overlap": [0.3],
    "least": [0.8],
    "zero": [0],
    "two": [2],
    "back": [-3],
    "end": [2**63 - 1],
}


# torch.export cannot trace batched_nms.
EXPORTS = [*itertools.product(["filtered", "padded"], EXPORTERS), ("every_class", "script")]


def candidates(rng, scale=1):
    boxes = np.concatenate([rng.random((2, 300, 2)), rng.random((2, 300, 2)) / 3], -1)
    return {"boxes": np.float32(boxes), "scores": np.float32(rng.random((2, 3, 300)) * scale)}


def save_boxes(mpc, rng):
    return save(
        mpc,
        BOXES,
        candidates(rng),
        "picked, rest, numbers, best, total",
        first=0,
        one=1,
        three=3,
        **CONSTANTS,
    )


def assert_same_outputs(actual, expected, precision):
    assert {name: y.shape for name, y in actual.items()} == {name: y.shape for name, y in expected.items()}
    for name, y in expected.items():
        if y.size:
            assert_close(actual[name], y, precision, name)


def test_what_follows_a_suppression(mpc, target, rng):
    model = save_boxes(mpc, rng)
    plan = mpc.compile(model, target=target)
    for scale in (1, 0.81, 0.5):
        inputs = candidates(rng, scale)
        assert_same_outputs(mpc.run(plan, inputs), run_onnxruntime(model, inputs), "fp32")


def test_a_capacity_that_is_too_small_fails_the_run(mpc, rng):
    model, few = save_boxes(mpc, rng), candidates(rng, 0.805)
    plan = mpc.compile(model, target="host", set={"capacity": 30})
    assert_same_outputs(mpc.run(plan, few), run_onnxruntime(model, few), "fp32")
    for way in ([plan], [model, "--reference", "--set", "capacity=30"]):
        assert "more entries than the capacity of 30" in mpc.error("run", *way, *mpc.inputs(candidates(rng)))


def test_a_traced_count_must_hold_in_the_run(mpc):
    x = {"x": np.float32([0, 3, 0, 4, 5])}
    model = save(mpc, "places = NonZero(x) y = Reshape(places, traced)", x, traced=[3, 1])
    assert mpc.reference(model, x)["y"].tolist() == [[1], [3], [4]]
    assert "do not fill the shape" in mpc.error("run", model, "--reference", *mpc.inputs({"x": x["x"] + 1}))


def test_a_selection_from_constants_has_a_fixed_shape(mpc):
    x = {"x": np.float32([[1, 2]])}
    model = save(
        mpc,
        "places = NonZero(mask) real = Cast<to = 1>(places) y = Add(x, real)",
        x,
        mask=[True, False, True],
    )
    assert mpc.reference(model, x)["y"].tolist() == [[1, 4]]


@pytest.mark.parametrize(
    "last",
    [
        "Reshape(places, flat)",
        "Tile(places, size)",
        "CumSum<exclusive = 1>(places, flat)",
        "Slice(places, flat, zero, flat, flat)",
        "SplitToSequence<axis = 1>(places)",
    ],
)
def test_what_cannot_follow_a_count_is_refused(mpc, last):
    body = f"places = NonZero(x) size = Shape(places) y = {last}"
    model = save(mpc, body, {"x": np.ones((2, 3), np.float32)}, flat=[-1], zero=[0])
    assert "fixed size first" in mpc.error(model, "--target", "host", "-o", "model.plan")


SPEECH = """
    ends = CumSum(durations, first)
    total = Gather(ends, last)
    frames = Range(first, total, one)
    column = Unsqueeze(ends, second)
    before = Less(frames, column)
    path = Cast<to = 1>(before)
    aligned = MatMul(x, path)
    steps = Transpose<perm = [2, 0, 1]>(aligned)
    states, h = LSTM<hidden_size = 2, direction = "bidirectional">(steps, w, r)
    slow = Resize<mode = "linear">(aligned, "", scales)
    mirrored = Pad<mode = "reflect">(slow, pads)
    hidden = Conv<pads = [1, 2], strides = [2]>(mirrored, filters)
    sound = ConvTranspose<strides = [3], pads = [1, 1]>(hidden, filters)
    channel = Gather<axis = 1>(sound, first)
    spectra = STFT(channel, three, window)
"""


def test_a_length_that_the_model_predicts(mpc, target, rng):
    shapes = {"w": (2, 8, 3), "r": (2, 8, 2), "filters": (3, 3, 4), "window": 4}
    constants = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    constants |= {"first": 0, "last": -1, "one": 1, "three": 3, "second": [1]}
    constants |= {"scales": [1, 1, 2.5], "pads": [0, 0, 2, 0, 0, 3]}
    inputs = {"x": rng.standard_normal((2, 3, 4), np.float32), "durations": np.int64([9, 1, 9, 2])}
    model = save(mpc, SPEECH, inputs, "states, h, sound, spectra", **constants)
    assert "--set capacity=N" in mpc.error("opt", model)
    plan = mpc.compile(model, target=target, set={"capacity": 20})
    assert "more entries than the capacity of 20" in mpc.error("run", plan, *mpc.inputs(inputs))
    for durations in ([1, 0, 1, 1], [3, 1, 4, 2], [5, 5, 5, 5]):
        inputs["durations"] = np.int64(durations)
        assert_same_outputs(mpc.run(plan, inputs), run_onnxruntime(model, inputs), "fp32")


def test_a_slice_whose_bounds_are_data(mpc, rng):
    inputs = {"x": rng.standard_normal((2, 9), np.float32), "start": np.int64([0]), "end": np.int64([0])}
    body = "y = Slice(x, start, end, axes, steps) front = Slice(x, zero, end, axes) total = ReduceSum(front)"
    model = save(mpc, body, inputs, "y, total", axes=[1], steps=[2], zero=[0])
    for start, end in [(1, 6), (-4, 2**63 - 1), (-20, -1), (5, 2)]:
        inputs |= {"start": np.int64([start]), "end": np.int64([end])}
        assert_same_outputs(mpc.reference(model, inputs), run_onnxruntime(model, inputs), "fp32")


def test_operators_take_the_count_and_not_the_capacity(mpc, rng):
    inputs = {"x": rng.standard_normal((2, 3, 9), np.float32), "keep": np.arange(9) % 3 > 0}
    body = """
        s = Compress<axis = 2>(x, keep)
        hot = Hardmax(s)
        matrix = Gather(s, first)
        eye = EyeLike(matrix)
        same, mask = Dropout(s)
        noise = RandomUniformLike<low = 1.0, high = 1.0>(s)
        whole = Cast<to = 6>(noise)
        padded = Pad(whole, pads, seven)
        mean = ReduceMean(padded, axes)
        largest, places = MaxPool<kernel_shape = [1]>(s)
        rows = Transpose<perm = [2, 0, 1]>(s)
        batch = Shape<end = 1>(rows)
        sizes = Concat<axis = 0>(batch, others)
        resized = Resize(rows, "", "", sizes)
    """
    constants = {
        "first": 0,
        "pads": [0, 0, 1, 0, 0, 4],
        "seven": np.int32(7),
        "axes": [1, 2],
        "others": [2, 6],
    }
    model = save(mpc, body, inputs, "hot, eye, mask, padded, mean, places, resized", **constants)
    assert_same_outputs(mpc.reference(model, inputs), run_onnxruntime(model, inputs), "fp32")


@pytest.mark.large
@pytest.mark.slow_on_host
@pytest.mark.parametrize(("ending", "exporter"), EXPORTS)
def test_a_detector_gives_its_final_boxes(mpc, target, rng, ending, exporter):
    from detectors import Detector

    if exporter == "dynamo":
        pytest.importorskip("onnxscript")
    model, inputs = mpc.path(".onnx"), {"x": rng.standard_normal((1, 3, 128, 128), np.float32)}
    expected = export_module(Detector(ending), inputs, model, exporter)
    assert expected[5, 4] > 0
    assert_same_outputs(mpc.run(model, inputs, target=target), {"y": expected}, "auto")


@pytest.mark.large
@pytest.mark.slow_on_host
def test_a_two_stage_detector(mpc, target, rng):
    from detectors import TwoStages

    model, inputs = mpc.path(".onnx"), {"x": rng.standard_normal((1, 3, 64, 64), np.float32)}
    expected = export_module(TwoStages(), inputs, model, "script")
    assert len(expected) == 10
    assert_same_outputs(mpc.run(model, inputs, target=target), {"y": expected}, "auto")
