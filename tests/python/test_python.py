"""The Python package, on model files and NumPy arrays."""

import copy
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import mpc
from harness import ROOT, assert_close, gpu_target, save_weights
from mpc import _cuda, _dlpack

# An interpreter cannot load a library that was built with the sanitizers.
pytestmark = [pytest.mark.large, pytest.mark.usefixtures("package")]

LINEAR = "param batch = 4\ninput x: f32[batch, 8]\noutput y = x |> fc: linear(3)"
PAIR = "input a: f32[2, 3]\ninput b: f32[2, 3]\noutput sum = a + b\noutput difference = a - b"


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "model.net").write_text(text)
        return tmp_path / "model.net"

    return write


@pytest.fixture
def weights(rng):
    return {
        "fc.weight": rng.standard_normal((3, 8), np.float32),
        "fc.bias": rng.standard_normal(3, np.float32),
    }


@pytest.fixture
def linear(write, weights, tmp_path):
    path = save_weights(weights, tmp_path / "weights.safetensors")
    return lambda **options: mpc.compile(write(LINEAR), weights=path, precision="fp32", tune="off", **options)


def apply(weights, x):
    return x @ weights["fc.weight"].T + weights["fc.bias"]


def test_compile_and_call(linear, weights, target, rng):
    plan = linear(target=target)
    assert plan.inputs == (mpc.TensorInfo("x", np.dtype("float32"), (4, 8)),)
    assert plan.outputs == (mpc.TensorInfo("y", np.dtype("float32"), (4, 3)),)
    assert plan.device == ("cpu" if target == "host" else "cuda:0")
    batches = rng.standard_normal((16, 4, 8), np.float32)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(plan, batches))
    assert_close(np.stack(outputs), apply(weights, batches), "fp32")


def test_an_onnx_file_with_a_symbolic_dimension(tmp_path, target):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]>
        model (float[rows, 2] x) => (float[rows, 2] y) { y = Relu(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    plan = mpc.compile(tmp_path / "model.onnx", set={"rows": 1}, target=target)
    assert plan([[-1.0, 2.0]]).tolist() == [[0, 2]]
    with pytest.raises(mpc.Error, match="rows"):
        mpc.compile(tmp_path / "model.onnx")


def test_a_kept_plan_is_for_a_gpu_and_runs_without_one(linear, weights, tmp_path, rng, caplog):
    linear(output=tmp_path / "a.plan")
    x = rng.standard_normal((4, 8), np.float32)
    assert_close(mpc.load(tmp_path / "a.plan", device="cpu")(x), apply(weights, x), "fp32")
    assert not caplog.records
    assert_close(mpc.load(str(tmp_path / "a.plan"))(x=x), apply(weights, x), "fp32")
    assert ("no usable GPU" in caplog.text) == (not gpu_target())
    with pytest.raises(mpc.Error, match="GPU"):
        mpc.load(tmp_path / "a.plan", device="cuda:99")


def test_a_host_plan_is_refused_by_a_gpu(linear, tmp_path):
    linear(output=tmp_path / "a.plan", target="host")
    assert mpc.load(tmp_path / "a.plan").device == "cpu"
    with pytest.raises(mpc.Error, match="host"):
        mpc.load(tmp_path / "a.plan", device="cuda")
    with pytest.raises(ValueError, match="'tpu'"):
        mpc.load(tmp_path / "a.plan", device="tpu")


def test_several_shapes(linear, weights, target, rng):
    plan = linear(target=target, set={"batch": [2, 8]})
    assert plan.inputs[0].shape == (8, 8)
    for rows in (8, 2, 5, 1):
        x = rng.standard_normal((rows, 8), np.float32)
        assert plan(x).shape == (rows, 3)
        assert_close(plan(x), apply(weights, x), "fp32")
    with pytest.raises(mpc.Error, match=r"found x\[9, 8\]; expected"):
        plan(np.zeros((9, 8), np.float32))
    assert_close(plan(x), apply(weights, x), "fp32")


def test_arguments(write, target):
    plan = mpc.compile(write(PAIR), target=target)
    a, b = np.arange(6.0).reshape(3, 2).T, np.ones((2, 3), ">f4")
    for outputs in (plan(a, b), plan(a, b=b), plan(b=b.tolist(), a=a)):
        assert isinstance(outputs, tuple)
        np.testing.assert_array_equal(outputs, (a + b, a - b))
    for arguments, named in [((a,), {}), ((a, b, b), {}), ((a, b), {"a": a}), ((a,), {"c": b})]:
        with pytest.raises(TypeError, match=r"takes \['a', 'b'\]"):
            plan(*arguments, **named)
    with pytest.raises(mpc.Error, match=r"a\[3, 2\]"):
        plan(a.T, b)
    with pytest.raises(TypeError, match="load its file again"):
        copy.deepcopy(plan)


def test_types(write, target):
    text = "input h: f16[2]\ninput b: bf16[2]\ninput i: i8[]\n"
    text += "output hh = h + h\noutput bb = b + b\noutput ii = i > 1"
    plan = mpc.compile(write(text), target=target)
    outputs = plan([1.5, np.inf], np.array([1, 2.0**100]), 2)
    assert [output.dtype for output in outputs] == [np.float16, ml_dtypes.bfloat16, bool]
    assert [output.tolist() for output in outputs] == [[3, np.inf], [2, 2.0**101], True]
    with pytest.raises(ValueError, match=r"'h' holds 100000\.0, which does not fit in float16"):
        plan([0, 1e5], outputs[1], 2)
    with pytest.raises(ValueError, match="'i' holds 200, which does not fit in int8"):
        plan(outputs[0], outputs[1], 200)
    with pytest.raises(TypeError, match="'i' must be int8, not float64"):
        plan(outputs[0], outputs[1], 2.0)
    for exact in np.uint8([1, 255]), np.array([True, False]), [2048, -3]:
        assert plan(exact, exact, 2)[0].tolist() == [2 * int(value) for value in exact]
    with pytest.raises(ValueError, match="'h' holds 2049, which does not fit in float16"):
        plan([1, 2049], outputs[1], 2)


@pytest.mark.filterwarnings("ignore:mpc.*weights")
def test_a_failed_check_leaves_the_plan_usable(write, target):
    plan = mpc.compile(write("input ids: i64[2]\noutput y = ids |> table: embedding(5, 4)"), target=target)
    before = plan([0, 4])
    with pytest.raises(mpc.Error, match="ids"):
        plan([0, 5])
    np.testing.assert_array_equal(plan([0, 4]), before)


def test_training(linear, weights, target, rng):
    plan = linear(target=target, loss="mse", optimizer="sgd(lr=0.1)")
    x, labels = rng.standard_normal((4, 8), np.float32), rng.standard_normal((4, 3), np.float32)
    first = plan.state_dict()
    assert plan.lr == pytest.approx(0.1)
    for rate in (0.1, 0.02, 0):
        plan.lr, error = rate, apply(weights, x) - labels
        assert plan.step(x, target=labels) == pytest.approx((error**2).mean(), rel=1e-4)
        weights["fc.weight"] -= rate * 2 / error.size * error.T @ x
        weights["fc.bias"] -= rate * 2 / error.size * error.sum(0)
    assert plan.state_dict().keys() == weights.keys()
    for name, value in plan.state_dict().items():
        assert_close(value, weights[name], "fp32", name)
        assert not np.allclose(value, first[name])
    with pytest.raises(ValueError, match="learning rate"):
        plan.lr = float("nan")
    with pytest.raises(mpc.Error, match=r"call step\(\)"):
        plan(x, labels)
    with pytest.raises(mpc.Error, match="inference plan"):
        linear(target=target).state_dict()


def test_training_resumes_from_a_state_dict(linear, target, rng, tmp_path):
    plan = linear(target=target, loss="mse", optimizer="adam(lr=0.1)", output=tmp_path / "step.plan")
    batch = rng.standard_normal((4, 8), np.float32), rng.standard_normal((4, 3), np.float32)
    first_loss = plan.step(*batch)
    state, resumed = plan.state_dict(optimizer=True), mpc.load(tmp_path / "step.plan")
    for bad, message in [
        (state | {"fc.bias": np.zeros(4)}, r"'fc\.bias' must have shape \(3,\)"),
        (state | {"head": 1.0}, r"no state \['head'\]"),
        ({"fc.weight": state["fc.weight"]}, r"missing state \['fc\.bias'\]"),
        (plan.state_dict() | {"lr": 1.0}, "missing state .*exp_avg"),
    ]:
        with pytest.raises(ValueError, match=message):
            resumed.load_state_dict(bad)
    assert resumed.step(*batch) == pytest.approx(first_loss)
    resumed.step(*batch)
    resumed.load_state_dict(state)
    for _ in range(3):
        assert resumed.step(*batch) == pytest.approx(plan.step(*batch))


def test_the_compilers_messages(write, tmp_path, caplog):
    with pytest.raises(
        mpc.Error, match=r"^\S*model\.net:2:12: error: .*rleu.*\n  output y = rleu\(x\)\n +\^$"
    ):
        mpc.compile(write("input x: f32[2]\noutput y = rleu(x)"))
    with pytest.raises(mpc.Error, match="--precison"):
        mpc.compile(write(LINEAR), precison="fp32")
    with pytest.raises(mpc.Error, match=r"-absent\.net.*No such file"):
        mpc.compile("-absent.net")
    with pytest.raises(mpc.Error, match="'z'"):
        mpc.compile(write(LINEAR), {"z": np.zeros(2)})
    with pytest.warns(UserWarning, match="weights") as caught, caplog.at_level(logging.INFO, "mpc"):
        mpc.compile(write(LINEAR), {"x": np.ones((1, 8))}, target="host")
    assert [warning.filename for warning in caught] == [__file__]
    assert "kernels" in caplog.text
    with pytest.raises(TypeError, match="not int"):
        mpc.compile(3)


def test_numpy_booleans_are_options(write):
    model = write("param wide = false\ninput x: f32[2]\noutput y = x * (3 if wide else 1)")
    plan = mpc.compile(model, target="host", set={"wide": np.True_}, train=np.False_)
    assert plan([1.0, 2.0]).tolist() == [3, 6]


def test_files_that_are_not_plans(write, tmp_path):
    with pytest.raises(mpc.Error, match=r"model\.net: .*plan"):
        mpc.load(write(LINEAR))
    with pytest.raises(mpc.Error, match="No such file"):
        mpc.load(tmp_path / "absent.plan")


def test_a_crash_of_the_compiler_is_an_exception(write, tmp_path, monkeypatch):
    (tmp_path / "mpc").write_text("#!/bin/sh\nulimit -c 0\necho last words >&2\nkill -SEGV $$\n")
    (tmp_path / "mpc").chmod(0o700)
    monkeypatch.setenv("MPC_BUILD_DIR", str(tmp_path))
    with pytest.raises(mpc.Error, match=r"last words\n.*Segmentation fault"):
        mpc.compile(write(LINEAR))


def test_an_output_is_shared_through_dlpack_and_freed_after_its_last_user(monkeypatch):
    """With host memory in the GPU's place, since neither side reads it."""
    memory, freed = np.zeros(12, np.uint8), []
    monkeypatch.setattr(_cuda, "allocate", lambda size, gpu: memory.ctypes.data)
    monkeypatch.setattr(_cuda, "free", lambda address, gpu: freed.append(address))
    info = mpc.TensorInfo("x", np.dtype(ml_dtypes.bfloat16), (2, 3))
    borrowed = _dlpack.borrow(_dlpack.GpuArray(info, 1), info, 0)
    assert (*borrowed[1:], freed) == (memory.ctypes.data, (2, 3), 1, [])
    del borrowed
    assert freed == [memory.ctypes.data]
    with pytest.raises(TypeError, match="must be float16, not bfloat16"):
        _dlpack.borrow(_dlpack.GpuArray(info, 1), mpc.TensorInfo("x", np.dtype("f2"), (2, 3)), 0)


def test_only_cudart_is_loaded_at_first_and_from_the_wheels():
    pytest.importorskip("nvidia.cu13")
    script = """
import sys
from mpc import _runtime
_runtime.api(on_host=False)
assert "libcu" not in open("/proc/self/maps").read().replace("libcudart", "")
assert "torch" not in sys.modules
print(open("/proc/self/maps").read())
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    maps = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    (path,) = {word for word in maps if "libcudart" in word}
    assert "/nvidia/cu" in path


def test_calibration_takes_arrays(write, rng):
    rows = rng.standard_normal((8, 8), np.float32)
    assert mpc.compile(write(LINEAR), calibrate={"x": rows}, tune="off")(rows[:4]).shape == (4, 3)
    with pytest.raises(mpc.Error, match="float outputs"):
        mpc.compile(write("input x: f32[4, 8]\noutput y = x > 0"), calibrate={"x": rows})
    with pytest.raises(TypeError, match="not ndarray"):
        mpc.compile(write(LINEAR), weights={"fc.bias": rows})
