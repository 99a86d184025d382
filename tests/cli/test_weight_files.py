"""Weights and inputs as people save them."""

import json

import numpy as np
import pytest

from harness import save_weights

MODEL = "input x: f32[2, 3]\noutput y = x |> fc: linear(2)\n"
X = np.float32([[1, 2, 3], [0, 1, 255]])
WEIGHTS = {"fc.weight": np.float32([[1, 2, 3], [4, 5, 6]]), "fc.bias": np.float32([7, 8])}
Y = X @ WEIGHTS["fc.weight"].T + WEIGHTS["fc.bias"]
ROW = np.float32([1, 2, 3])


def compiling(mpc, model, weights, *flags, status=0):
    return mpc(*mpc.arguments(model, weights=weights), *flags, "--dump-after", "source", status=status).stderr


def assert_loads(mpc, weights):
    np.testing.assert_array_equal(mpc.reference(MODEL, {"x": X}, weights=weights)["y"], Y)


@pytest.mark.parametrize(
    ("layer", "keys", "said"),
    [
        (
            "fc: linear(3, bias = false)",
            "fc.weight fc.bias",
            "'fc.bias', which this linear leaves out; give it bias = true",
        ),
        ("linear(3, bias = false)", "weight bias", "bias = true"),
        ("fc: linear(3, bias = false)", "module.fc.weight module.fc.bias", "bias = true"),
        ("n: layer_norm(bias = false)", "n.weight n.bias", "bias = true"),
        ("n: layer_norm(elementwise_affine = false)", "n.weight n.bias", "elementwise_affine = true"),
        ("n: instance_norm", "n.weight n.bias", "give it affine = true"),
        ("n: instance_norm", "n.running_mean n.running_var", "track_running_stats = true"),
        ("n: rms_norm", "n.weight n.bias", "has 'n.bias', but the model has only 'n.weight'"),
        ("a: multihead_attention(1, bias = false)", "a.in_proj_bias", "bias = true"),
    ],
)
def test_a_weight_that_its_layer_leaves_out_is_an_error(mpc, layer, keys, said):
    shape = (3, 3) if "linear" in layer else 3
    weights = {key: np.ones(shape if key.endswith("weight") else 3, "f") for key in keys.split()}
    assert said in compiling(mpc, f"input x: f32[2, 3, 3]\noutput y = x |> {layer}", weights, status=1)


def test_keys_of_other_layers_and_of_fresh_ones_are_a_note(mpc):
    assert "2 unused keys" in compiling(mpc, MODEL, WEIGHTS | {"head.weight": ROW, "head.bias": ROW})
    without_bias = MODEL.replace("(2)", "(2, bias = false)")
    assert "1 unused key" in compiling(mpc, without_bias, WEIGHTS, "--fresh", "fc")


@pytest.mark.usefixtures("package")
def test_python_is_told_of_a_dropped_bias_and_of_nan(mpc):
    from mpc import Error, compile

    with pytest.raises(Error, match="bias = true"):
        compile(
            mpc.write(MODEL.replace("(2)", "(2, bias = false)")), weights=mpc.weights(WEIGHTS), target="host"
        )
    with pytest.warns(UserWarning, match=r"NaN or infinity: fc\.bias"):
        compile(
            mpc.write(MODEL),
            weights=mpc.weights(WEIGHTS | {"fc.bias": np.float32([0, np.nan])}),
            target="host",
        )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("flags", [[], ["--loss", "mse", "--optimizer", "sgd"]])
def test_weights_that_are_not_finite_are_named(mpc, value, flags):
    said = compiling(mpc, MODEL, WEIGHTS | {"fc.bias": np.float32([value, 0])}, *flags)
    assert said == "mpc: warning: 1 of the model's weights holds NaN or infinity: fc.bias\n"


def test_nan_in_an_onnx_file_is_named_and_a_mask_is_not(mpc):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Sum(x, w, mask) }'
    )
    for name, value in ("w", np.nan), ("mask", -np.inf):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0, value]), name))
    onnx.save(model, mpc.folder / "m.onnx")
    assert compiling(mpc, mpc.folder / "m.onnx", None).endswith("holds NaN or infinity: w\n")


def test_a_snapshot_folder(mpc):
    folder = mpc.folder / "snap [1]"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    assert "without model.safetensors" in compiling(mpc, MODEL, folder, status=1)
    (folder / "pytorch_model.bin").write_bytes(b"PK\x03\x04")
    assert "save_file" in compiling(mpc, MODEL, folder, status=1)
    shards = {key: f"model-{i}.safetensors" for i, key in enumerate(WEIGHTS)}
    for key, name in shards.items():
        (folder / name).symlink_to(mpc.weights({key: WEIGHTS[key]}))
    assert "name the file that you mean" in compiling(mpc, MODEL, folder, status=1)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_loads(mpc, folder)
    (folder / "model.safetensors.index.json").unlink()
    save_weights(WEIGHTS, folder / "model.safetensors")
    assert_loads(mpc, folder)


def with_unknown_type(mpc, key):
    """A file whose tensor `key` is of a type that mpc does not read."""
    path = mpc.weights(WEIGHTS | {key: np.zeros(2, np.uint8)})
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = content[8:end].replace(b'"U8"', b'"F8_E8M0"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    return path


def test_only_an_unreadable_tensor_that_is_used_is_refused(mpc):
    assert_loads(mpc, with_unknown_type(mpc, "other.weight"))
    assert "'fc.bias' has type F8_E8M0" in compiling(mpc, MODEL, with_unknown_type(mpc, "fc.bias"), status=1)


def test_npz_weights(mpc):
    path = mpc.folder / "w.npz"
    np.savez(path, **WEIGHTS | {"fc.weight": np.asfortranarray(WEIGHTS["fc.weight"], np.float64)})
    assert_loads(mpc, path)
    plan = mpc.compile(MODEL, weights=path, target="host", precision="fp32")
    np.testing.assert_array_equal(mpc.run(plan, {"x": X})["y"], Y)
    path.write_bytes(path.read_bytes()[:270])
    assert "is damaged" in compiling(mpc, MODEL, path, status=1)
    np.savez_compressed(path, **WEIGHTS)
    assert "not savez_compressed" in compiling(mpc, MODEL, path, status=1)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "?"])
def test_exact_integers_serve_a_float_input(mpc, dtype):
    x = X.astype(dtype)
    found = mpc.reference(MODEL, {"x": x}, weights=WEIGHTS)["y"]
    np.testing.assert_array_equal(found, x @ WEIGHTS["fc.weight"].T + WEIGHTS["fc.bias"])
    train = ["train", mpc.write(MODEL), "--reference", "--loss", "mse", "--optimizer", "sgd", "--steps", 2]
    losses = [
        mpc(*train, *mpc.inputs({"x": each, "target": each[:, :2]})).stdout for each in (x, x.astype("f"))
    ]
    assert losses[0] == losses[1] != ""


@pytest.mark.parametrize("value", [2**24 + 1, 2**63 - 1])
def test_an_integer_that_a_float_input_would_round_is_refused(mpc, value):
    x, model = np.full((2, 3), value), mpc.write(MODEL)
    train = ["train", model, "--loss", "mse", "--optimizer", "sgd", "--steps", 1, *mpc.inputs({"target": Y})]
    for command in ["run", model], train:
        error = mpc.error(*command, "--reference", *mpc.inputs({"x": x}))
        assert f"has {value} " in error
        assert "has no exact value in its type, f32" in error
