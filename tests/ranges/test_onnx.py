"""ONNX's symbolic dimensions as ranges, against ONNX Runtime."""

import numpy as np
import pytest

from onnx_text import run_onnxruntime, save
from ranges import assert_same_outputs
from steps import run_training

NUMBERS = {
    f"i{name}": np.array([value])
    for name, value in {"0": 0, "1": 1, "2": 2, "3": 3, "m1": -1, "m2": -2}.items()
}
NUMBERS |= {"zero": np.array(0), "one": np.array(1), "two": np.array(2), "far": np.array([2**63 - 1])}
NUMBERS |= {"back": np.array([-(2**63)])}
SIZES = "shape = Shape(x) b = Slice(shape, i0, i1) s = Slice(shape, i1, i2) n = Gather(shape, one) "

# Each gives y, from x [b, s, 4] and ids [b, s].
SEQUENCE_CASES = {
    "reshape": "rows = Mul(b, s) to = Concat<axis=0>(rows, im1) y = Reshape(x, to)",
    "heads": "to = Concat<axis=0>(i0, im1, i2, i2) y = Reshape(x, to)",
    "range": "places = Range(zero, n, one) y = Add(ids, places)",
    "range_down": "y = Range(n, zero, minus)",
    "expand": "to = Concat<axis=0>(b, i1, s, im1) same = Equal(to, im1) fixed = Where(same, i1, to) "
    "axes = Concat<axis=0>(i1, i2) mask = Unsqueeze(ids, axes) y = Expand(mask, fixed)",
    "filled": "filled = ConstantOfShape<value=float[1]{2}>(shape) y = ReduceSum(filled)",
    "table": "y = Slice(table, i0, s, i0)",
    "last": "y = Gather<axis=1>(x, minus)",
    "tail": "y = Slice(x, im2, far, i1)",
    "flip": "y = Slice(x, im1, back, i1, im1)",
    "empty": "none = Slice(ids, i0, i0, i1) wide = Unsqueeze(none, im1) all = Unsqueeze(ids, im1) "
    "y = Concat<axis=1>(wide, all)",
    "number": "real = Cast<to=1>(n) root = Sqrt(real) y = Div(x, root)",
    "size": "y = Size(x)",
    "shape": "y = Identity(shape)",
    "mean": "y = ReduceMean(x, i1)",
    "integer_mean": "y = ReduceMean(ids, i1)",
    "argmax": "y = ArgMax<axis=1, select_last_index=1>(x)",
    "cumsum": "y = CumSum<reverse=1, exclusive=1>(x, one)",
    "softmax": "y = LogSoftmax<axis=1>(x)",
    "top": "k = Min(s, i2) y, places = TopK<axis=1>(x, k)",
    "tile": "times = Concat<axis=0>(i2, s, i1) y = Tile(x, times)",
    "split": "both = Concat<axis=1>(x, x) parts = Concat<axis=0>(s, s) first, y = Split<axis=1>(both, parts)",
    "pad": "rest = Mod(s, i3) amounts = Concat<axis=0>(i1, rest) y = Pad(x, amounts, half, i1)",
    "pad_edge": 'amounts = Concat<axis=0>(i2, i3) y = Pad<mode="edge">(x, amounts, , i1)',
    "triangle": "y = Trilu<upper=0>(ids)",
    "elements": "places = Mod(ids, s) y = GatherElements<axis=1>(ids, places)",
    "tuples": "places = Mod(ids, s) deep = Unsqueeze(places, i2) y = GatherND<batch_dims=1>(x, deep)",
    "branch": "long = Greater(n, two) y = If(long)<then_branch=yes () => (r) { r = Neg(x) }, "
    "else_branch=no () => (r) { r = Abs(x) }>",
    "no_values": "none = Slice(x, i0, i0, i2) y = ReduceMax(none, i2)",
    "trees": 'rows = Flatten<axis=2>(x) y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, '
    'nodes_modes=["BRANCH_LT", "LEAF", "LEAF"], nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], '
    "nodes_featureids=[2, 0, 0], nodes_values=[0.0, 0.0, 0.0], nodes_truenodeids=[1, 0, 0], "
    "nodes_falsenodeids=[2, 0, 0], target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 0], "
    "target_weights=[1.0, 2.0]>(rows)",
    "lstm": 'all, y = LSTM<hidden_size=2, direction="bidirectional">(x, w, r_weight)',
}  # fmt: skip

IMAGE_CASES = {
    "same": 'y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, filters)',
    "transposed": "y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 0]>(x, filters)",
    "max_pool": "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
    "indices": "values, y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)",
    "average": "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)",
    "global": "y = GlobalAveragePool(x)",
    "norm": "y = InstanceNormalization(x, gains, gains)",
    "nearest": 'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , scales)',
    "linear": 'shape = Shape(x) sizes = Mul(shape, factors) y = Resize<mode="linear">(x, , , sizes)',
    "depth": "wide = Concat<axis=1>(x, x) y = DepthToSpace<blocksize=2>(wide)",
}


def compare(mpc, path, ranges, all_inputs, **options):
    __tracebackhide__ = True
    plan = mpc.compile(path, set=ranges, buckets=1, precision="fp32", **options) if options else None
    for inputs in all_inputs:
        outputs = mpc.run(plan, inputs) if plan else mpc.reference(path, inputs, set=ranges, buckets=1)
        assert_same_outputs(outputs, run_onnxruntime(path, inputs), "fp32", inputs["x"].shape)


@pytest.mark.parametrize("case", SEQUENCE_CASES)
def test_sequence_operators(mpc, rng, case):
    floats = {"table": (9, 2), "w": (2, 8, 4), "r_weight": (2, 8, 2)}
    floats = {name: rng.standard_normal(shape, np.float32) for name, shape in floats.items()}
    path = save(
        mpc,
        SIZES + SEQUENCE_CASES[case],
        "float[B, S, 4] x, int64[B, S] ids",
        half=0.5,
        minus=np.array(-1),
        **NUMBERS,
        **floats,
    )
    inputs = [
        {"x": rng.standard_normal((b, s, 4), np.float32), "ids": rng.integers(0, 9, (b, s))}
        for b, s in [(1, 1), (2, 5)]
    ]
    compare(mpc, path, {"B": "1..3", "S": "1..7"}, inputs)


@pytest.mark.parametrize("case", IMAGE_CASES)
def test_image_operators(mpc, rng, case):
    constants = {"filters": rng.standard_normal((2, 2, 3, 3), np.float32), "gains": [0.5, 2.0]}
    constants |= {"scales": [1, 1, 2, 1.5], "factors": np.array([1, 1, 2, 3])}
    path = save(mpc, IMAGE_CASES[case], "float[B, 2, H, W] x", **constants)
    inputs = [{"x": rng.standard_normal(shape, np.float32)} for shape in [(1, 2, 3, 4), (2, 2, 6, 9)]]
    compare(mpc, path, {"B": "1..3", "H": "3..10", "W": "3..11"}, inputs)


def test_a_past_may_be_empty_and_a_dimension_may_name_another(mpc, rng, target):
    body = "y, keys, values = Attention<is_causal=1>(x, x, x, , past, past)"
    path = save(mpc, body, "float[B, 2, S, 8] x, float[C, 2, P, 8] past", "y, keys", opset=23)
    inputs = [
        {
            "x": rng.standard_normal((b, 2, s, 8), np.float32),
            "past": rng.standard_normal((b, 2, p, 8), np.float32),
        }
        for b, s, p in [(2, 3, 0), (1, 1, 4)]
    ]
    compare(mpc, path, {"B": "1..2", "C": "B", "S": "1..4", "P": "0..6"}, inputs, target=target)


def test_an_operator_that_cannot_follow_a_range_is_named(mpc):
    path = save(mpc, "[pick] y = NonZero(x)", "float[S] x")
    error = mpc.error(path, "--set", "S=1..8", "-o", "m.plan")
    assert "NonZero node 'pick'" in error
    assert "list the sizes" in error


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("y = Attention(x, x, x)", "float[1, 2, 3, N] x"),
        ("y = ConvTranspose(x, w)", "float[1, 2, 3, 3] x, float[2, 2, N, N] w"),
        ("y = ConvTranspose(x, w)", "float[1, N, 3, 3] x, float[N, 2, 2, 2] w"),
    ],
    ids=["head_size", "window", "channels"],
)
def test_a_capacity_never_stands_for_a_size(mpc, body, inputs):
    path = save(mpc, body, inputs, opset=23)
    error = mpc.error(path, "--set", "N=2..8", "--target", "host", "-o", "m.plan")
    assert "list the sizes" in error


def test_a_global_maximum_trains(mpc, rng):
    body = "h = Conv(x, w) pooled = GlobalMaxPool(h) y = Flatten(pooled)"
    path = save(mpc, body, "float[2, 2, H, W] x", w=rng.standard_normal((3, 2, 2, 2), np.float32))
    batch = {"x": rng.standard_normal((2, 2, 4, 3), np.float32), "target": np.array([0, 2])}
    options = {"loss": "cross_entropy", "optimizer": "sgd(lr = 0.5)", "steps": 1, "reference": True}
    ranged = run_training(mpc, path, batch, set={"H": "2..6", "W": "2..6"}, buckets=1, **options)
    fixed = run_training(mpc, path, batch, set={"H": 4, "W": 3}, **options)
    assert_same_outputs(ranged.weights, fixed.weights, "fp32", "the weights")
