"""ONNX files as users have them: side files, symbolic dimensions, subgraphs, and what must be refused."""

import os

import numpy as np
import pytest

from onnx_text import build, onnx, save

X = {"x": np.array([[1, 2, 3], [4, 5, 6]], np.float32)}
W = np.array([10, 20, 30], np.float32)


def refusal(mpc, model, *flags):
    return mpc.error("run", model, "--reference", *flags)


def with_side_file(mpc, **entries):
    """models/model.onnx, whose w lies at offset 2 of models/weights.bin unless the entries say otherwise."""
    model = build("y = Add(x, w)", X, w=W)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in ({"location": "weights.bin", "offset": 2, "length": 12} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    folder = mpc.folder / "models"
    folder.mkdir()
    (folder / "weights.bin").write_bytes(b"??" + W.tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_side_file_is_found_beside_the_model(mpc):
    model = with_side_file(mpc).relative_to(mpc.folder)
    (mpc.folder / "weights.bin").write_bytes(bytes(14))
    np.testing.assert_array_equal(mpc.run(model, X, target="host")["y"], X["x"] + W)


def test_links_into_a_download_cache(mpc):
    snapshot = mpc.folder / "snapshot"
    snapshot.mkdir()
    for path in with_side_file(mpc).parent.iterdir():
        (snapshot / path.name).symlink_to(path)
    np.testing.assert_array_equal(mpc.reference(snapshot / "model.onnx", X)["y"], X["x"] + W)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../models-other/weights.bin"}, "outside the model's folder"),
        ({"location": "{other}/weights.bin"}, "outside the model's folder"),
        ({"location": "link/weights.bin"}, "outside the model's folder"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "absent.bin"}, "absent.bin: No such file"),
        ({"offset": 3}, "has 14 bytes, too few for 12 at offset 3"),
        ({"offset": 2**64 - 1}, "too few"),
        ({"offset": -1}, "no count of bytes"),
        ({"length": 8}, "takes 12 bytes, but has 8"),
    ],
)
def test_a_bad_side_file(mpc, entries, message):
    other = mpc.folder / "models-other"
    other.mkdir()
    (other / "weights.bin").write_bytes(bytes(14))
    model = with_side_file(mpc, **{key: str(value).format(other=other) for key, value in entries.items()})
    (model.parent / "link").symlink_to(other)
    os.mkfifo(model.parent / "pipe")
    error = refusal(mpc, model)
    assert "initialiser 'w'" in error
    assert message in error


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "element", ["FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "INT8", "INT16", "INT32", "INT64"]
)
def test_initialisers_of_each_type(mpc, element, raw):
    number = getattr(onnx.TensorProto, element)
    values = np.array([1, -2, 96]).astype(onnx.helper.tensor_dtype_to_np_dtype(number))
    model, path = build("c = Cast<to=1>(w) y = Add(x, c)", X), mpc.path(".onnx")
    model.graph.initializer.append(
        onnx.helper.make_tensor("w", number, [3], values.tobytes() if raw else values, raw)
    )
    onnx.save(model, path)
    np.testing.assert_array_equal(mpc.reference(path, X)["y"], X["x"] + np.array([1, -2, 96]))


def test_weights_replace_initialisers_by_name(mpc):
    model = save(mpc, "s = Mul(x, kept) y = Add(s, w)", X, w=W, kept=[2.0] * 3)
    weights = mpc.weights({"module.w": np.float16([1, 2, 3]), "counter": np.int64([7])})
    result = mpc("run", model, "--reference", "--weights", weights, *mpc.inputs(X))
    np.testing.assert_array_equal(np.load(mpc.folder / "y.npy"), 2 * X["x"] + [1, 2, 3])
    assert "unused key: counter" in result.stderr
    assert "lacks 1 of the model's weights, which keep their values: kept" in result.stderr
    assert "'w' is f32[3] in the model, but f32[2]" in refusal(
        mpc, model, "--weights", mpc.weights({"w": W[:2]})
    )


def test_weights_that_the_exporter_renamed_are_an_error(mpc):
    model = save(mpc, "s = Mul(x, renamed) y = Add(s, w)", X, w=W, renamed=[2.0] * 3)
    error = refusal(mpc, model, "--weights", mpc.weights({"w": W, "scale": W}))
    assert "lacks 1 of the model's weights: renamed; its unused keys are: scale" in error
    complete = mpc.weights({"w": W, "renamed": W, "spare": W})
    assert (
        "unused key: spare" in mpc("run", model, "--reference", "--weights", complete, *mpc.inputs(X)).stderr
    )


def test_symbolic_dimensions(mpc):
    body = """s = Shape(x) b = Gather(s, zero) u = Unsqueeze(b, axes)
              t = Concat<axis=0>(u, rest) y = Reshape(x, t)"""
    model = save(mpc, body, "float[B, ?, 3] x", zero=0, axes=[0], rest=[-1])
    x = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
    np.testing.assert_array_equal(
        mpc.run(model, {"x": x}, target="host", set={"B": 5, "x.1": 2})["y"], x.reshape(5, 6)
    )
    unbound = "'B' (axis 0 of input 'x'), 'x.1' (axis 1 of input 'x'); add --set B=N --set x.1=N"
    assert unbound in refusal(mpc, model)
    assert "no symbolic dimension 'batch' (they have 'B', 'x.1')" in refusal(mpc, model, "--set", "batch=1")
    assert "B=two: a dimension is a whole number" in refusal(mpc, model, "--set", "B=two")


def test_unsupported_operators_are_listed_together(mpc):
    functions = '<domain: "local", opset_import: ["": 18]> f (a) => (b) { [inner] b = Det(a) }'
    body = "[one] a = Unique(x) [two] b = Unique(a) c = vendor.Fused(b) y = local.f(c)"
    lines = refusal(mpc, save(mpc, body, X, functions=functions)).splitlines()
    assert lines[0].endswith("3 unsupported operators, in these nodes:")
    assert lines[1:4] == ["  Unique: 'one', 'two'", "  vendor.Fused: 'c'", "  Det: 'inner'"]


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("[act] y = Relu<slope=0.5>(x)", 18, "Relu node 'act': the attribute 'slope' is not supported"),
        ("y = ReduceSum<axes=[0]>(x)", 13, "the attribute 'axes' is not supported in opset 13"),
        ("y = ReduceMax(x, i)", 13, "'axes' is an attribute before opset 18"),
        ("y = Softmax<axis=1.0>(x)", 18, "'axis' must be an integer"),
        ("y = Softmax<axis=2>(x)", 18, "rank 2 has no axis 2"),
        ('y = Gelu<approximate="fast">(x)', 20, 'approximate = "fast" is not supported'),
        ("y = Gelu(x)", 18, "Gelu of opset 18"),
        ("y = Clip<min=0.0>(x)", 6, "export the model with an opset from 7"),
        ("y = Relu(x)", 1000, "Relu of opset 1000"),
        ("y = Add(x)", 18, "cannot have 1 inputs"),
        ("y = Add(x, z)", 18, "'z' is no input, initialiser or output of an earlier node"),
        ("y = Relu(x) y = Neg(x)", 18, "'y' is defined twice"),
        ("z = Relu(x)", 18, "output 'y'"),
        ("y = MatMul(x, x)", 18, "f32[2, 3] has 3 columns, but f32[2, 3] has 2 rows"),
        ("y = Gather(x, i)", 18, "the index -3 is outside axis 0"),
        ("y = Cast<to=8>(x)", 18, "the element type string is not supported"),
        (
            "s = Cast<to=7>(x) y = Reshape(x, s)",
            18,
            "known at compile time, but depends on the values of input 'x'; export the model with a constant",
        ),
        ('y = Einsum<equation="ij,ij,ij">(x, x)', 18, "does not fit the inputs"),
        ("y, m, v = BatchNormalization(x, c, c, c, c)", 13, "training mode is not supported"),
        ("y = SequenceConstruct(x)", 18, "only tensors are supported as outputs"),
    ],
)
def test_a_bad_node(mpc, body, opset, message):
    assert message in refusal(mpc, save(mpc, body, X, opset=opset, i=[-3], c=W))


def test_an_unsupported_output_matters_only_if_it_is_used(mpc):
    body, gain = "[norm] y, mean = com.microsoft.SkipLayerNormalization(x, x, g)", [1.0, 1.0, 1.0]
    assert mpc.reference(save(mpc, body, X, g=gain), X)["y"].shape == X["x"].shape
    message = refusal(mpc, save(mpc, body, X, "mean", g=gain))
    assert "an output of SkipLayerNormalization node 'norm' that is not supported" in message


def test_an_assignment_under_a_mask(mpc):
    body = """
        found = NonZero(mask) places = Transpose<perm=[1, 0]>(found)
        ones = Cast<to=7>(mask) count = ReduceSum(ones) length = Reshape(count, flat)
        repeated = Expand(c, length) values = Reshape(repeated, flat)
        y = ScatterND(x, places, values)"""
    inputs = X | {"mask": X["x"] % 2 == 0}
    outputs = mpc.run(save(mpc, body, inputs, c=9.0, flat=[-1]), inputs, target="host")
    np.testing.assert_array_equal(outputs["y"], [[1, 9, 3], [9, 5, 9]])
    doubled = body.replace("repeated =", "old = GatherND(x, places) c = Add(old, old) repeated =")
    outputs = mpc.reference(save(mpc, doubled, inputs, flat=[-1]), inputs)
    np.testing.assert_array_equal(outputs["y"], [[1, 4, 3], [8, 5, 12]])
    outputs = mpc.reference(save(mpc, body, inputs, "y, places", c=9.0, flat=[-1]), inputs)
    np.testing.assert_array_equal(outputs["places"], np.argwhere(inputs["mask"]))


def test_a_damaged_file(mpc):
    whole = build("y = Add(x, w)", X, w=W).SerializeToString()
    path = mpc.path(".onnx")
    empty_nodes = b"\x0a\x00" * 2**21
    contents = {
        b"": "the file is empty",
        whole[: len(whole) // 2]: "damaged or cut short",
        b"PK\3\4" + bytes(30): "zip archive",
        b"version https://git-lfs.example/spec/v1\n": "Git LFS pointer",
        whole.replace(
            b"\x08\x03\x10\x01", b"\x08\x04\x10\x01"
        ): "f32[4] takes 16 bytes, but the file holds 12",
        b"\x3a\x80\x80\x80\x02" + empty_nodes: "too much memory",
    }
    for content, message in contents.items():
        path.write_bytes(content)
        assert message in refusal(mpc, path)
    os.truncate(path, 2**31)
    assert "larger than 2 GiB" in refusal(mpc, path)


def test_branches_functions_and_sequences(mpc):
    functions = """<domain: "local", opset_import: ["": 18]>
        leak <slope: float = 0.5> (a) => (b) { n = Neg(a) b = LeakyRelu<alpha: float = @slope>(n) }"""
    body = """
        size = Size(x)
        is_six = Equal(size, six)
        known = If(is_six) <then_branch = t () => (a) { a = local.leak<slope=2.0>(x) },
                            else_branch = e () => (b) { b = Det(x) }>
        chosen = If(flag) <then_branch = t () => (a) { a = Neg(x) },
                           else_branch = e () => (b) { b = local.leak(x) }>
        columns = SplitToSequence<axis=1, keepdims=0>(x)
        last = SequenceAt(columns, back)
        more = SequenceInsert(columns, last, zero)
        stacked = ConcatFromSequence<axis=-1, new_axis=1>(more)"""
    inputs = X | {"flag": np.array(False)}
    model = save(mpc, body, inputs, "known, chosen, stacked", functions=functions, six=6, back=-1, zero=0)
    outputs = mpc.run(model, inputs, target="host")
    np.testing.assert_array_equal(outputs["known"], -2 * X["x"])
    np.testing.assert_array_equal(outputs["chosen"], -0.5 * X["x"])
    np.testing.assert_array_equal(outputs["stacked"], X["x"][:, [2, 0, 1, 2]])


def test_limits_of_nesting_and_expansion(mpc):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    endless = f"{header} f0 (a) => (b) {{ b = local.f0(a) }}"
    assert "nest more than 256 deep" in refusal(mpc, save(mpc, "y = local.f0(x)", X, functions=endless))
    doubling = [
        f"{header} f{i} (a) => (c) {{ b = local.f{i + 1}(a) c = local.f{i + 1}(b) }}" for i in range(40)
    ]
    functions = " ".join([*doubling, f"{header} f40 (a) => (b) {{ b = Identity(a) }}"])
    assert "more than 1000000 nodes" in refusal(mpc, save(mpc, "y = local.f0(x)", X, functions=functions))


def test_each_node_is_a_layer_whatever_its_name(mpc):
    model, path = build("a = Softmax(x) y = Selu(a)", X), mpc.path(".onnx")
    model.graph.node[0].name = "/block.0/soft\nmax */ \\"
    onnx.save(model, path)
    labels = [step["label"] for step in mpc.explain(path, target="host", eager=True)["steps"]]
    assert set(labels) == {"/block.0/soft_max _/ _: Softmax", "y: Selu"}
    assert mpc.run(path, X, target="host")["y"].shape == (2, 3)
