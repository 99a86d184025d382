"""The shared library as an application meets it. unit/runtime/ tests its logic on a mock GPU."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import BINARY, MODELS, ROOT, assert_close, gpu_target

LIBRARY = BINARY.parent / "runtime" / "libmpcrt.so.1"
EXAMPLE = BINARY.parent / "examples" / "infer"
BATCH, FEATURES, CLASSES = 4, 64, 16
CUDA_MEMCPY_DEFAULT = 4


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def needed_libraries():
    return set(re.findall(r"NEEDED.*\[lib(\w+)", output_of("readelf", "-d", LIBRARY)))


def test_exports_exactly_its_header():
    declared = re.findall(r"^MPC_API .*?(mpc_\w+)\(", (ROOT / "runtime/include/mpc.h").read_text(), re.M)
    symbols = [line.split()[-1] for line in output_of("nm", "-D", "--defined-only", LIBRARY).splitlines()]
    assert sorted(symbols) == sorted(declared)


def test_is_small_and_needs_only_cuda(tmp_path):
    if "__asan_init" in output_of("nm", "-D", LIBRARY):
        pytest.skip("built with sanitizers")
    assert needed_libraries() <= {"c", "m", "pthread", "cudart"}
    output_of("strip", "-o", tmp_path / "stripped", LIBRARY)
    assert (tmp_path / "stripped").stat().st_size <= 200 * 1024


def test_example_explains_a_model_given_as_a_plan():
    result = subprocess.run([EXAMPLE, MODELS / "linear.net"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "linear.net: not a plan" in result.stderr


@pytest.fixture
def linear(mpc, rng):
    """A plan for the GPU, and the function that it computes."""
    weight = rng.standard_normal((CLASSES, FEATURES), np.float32)
    bias = rng.standard_normal(CLASSES, np.float32)
    plan = mpc.compile(
        MODELS / "linear.net",
        set={"batch": BATCH, "features": FEATURES, "classes": CLASSES},
        weights={"weight": weight, "bias": bias},
        target=gpu_target(),
        precision="fp32",
    )
    return plan, lambda x: x.astype(np.float64) @ weight.T + bias


@pytest.mark.gpu
def test_example_runs_a_plan(linear, rng, tmp_path):
    plan, function = linear
    x = rng.standard_normal((BATCH, FEATURES), np.float32)
    x.tofile(tmp_path / "x")
    shape, values = output_of(EXAMPLE, plan, tmp_path / "x").split("]")
    assert shape == f"logits: f32[{BATCH}, {CLASSES}"
    assert_close(np.array(values.split()[:8], float), function(x)[0, :8], "fp32")


@pytest.mark.gpu
def test_threads_share_a_plan_with_host_and_device_buffers(linear):
    path, function = linear
    library = ctypes.CDLL(str(LIBRARY))  # its handle finds cudart's functions too
    library.mpc_last_error.restype = ctypes.c_char_p

    def call(name, *arguments):
        status = getattr(library, name)(*arguments)
        assert status == 0, f"{name} gave {status}: {library.mpc_last_error().decode()}"

    def buffer(array):
        return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)

    def serve(seed):
        context, stream, on_device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        call("mpc_context_create", plan, 0, ctypes.byref(context))
        call("cudaStreamCreate", ctypes.byref(stream))
        call("mpc_input_buffer", context, b"x", ctypes.byref(on_device))
        for turn, x in enumerate(np.random.default_rng(seed).standard_normal((20, BATCH, FEATURES), "f")):
            logits = np.zeros((BATCH, CLASSES), np.float32)
            call("mpc_set_output", context, b"logits", *buffer(logits))
            if turn % 2:
                call("cudaMemcpyAsync", on_device, *buffer(x), CUDA_MEMCPY_DEFAULT, stream)
                call("mpc_set_input", context, b"x", on_device, ctypes.c_size_t(x.nbytes))
                call("mpc_enqueue", context, stream)
                call("mpc_wait", context)
            else:
                call("mpc_set_input", context, b"x", *buffer(x))
                call("mpc_run", context)
            assert_close(logits, function(x), "fp32")
        call("cudaStreamDestroy", stream)
        library.mpc_context_free(context)

    plan = ctypes.c_void_p()
    call("mpc_plan_load", bytes(path), ctypes.byref(plan))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    library.mpc_plan_free(plan)


@pytest.mark.gpu
def test_two_plans_share_an_arena(mpc, rng):
    library = ctypes.CDLL(str(LIBRARY))
    library.mpc_plan_arena_bytes.restype = ctypes.c_size_t
    x = rng.standard_normal((256, 256), np.float32)
    text = "input x: f32[256, 256]\noutput y = x |> a: linear({}) |> tanh |> b: linear(256)"
    models, plans = [mpc.write(text.format(width)) for width in (512, 1024)], []
    for model in models:
        plans.append(ctypes.c_void_p())
        assert not library.mpc_plan_load(
            bytes(mpc.compile(model, target=gpu_target())), ctypes.byref(plans[-1])
        )
    size, arena = ctypes.c_size_t(max(map(library.mpc_plan_arena_bytes, plans))), ctypes.c_void_p()
    assert not library.cudaMalloc(ctypes.byref(arena), size)
    contexts, y = [ctypes.c_void_p() for _ in plans], np.empty_like(x)
    for plan, context in zip(plans, contexts, strict=True):
        assert not library.mpc_context_create_in(plan, 0, arena, size, ctypes.byref(context))
        assert not library.mpc_set_input(
            context, b"x", ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes)
        )
        assert not library.mpc_set_output(
            context, b"y", ctypes.c_void_p(y.ctypes.data), ctypes.c_size_t(y.nbytes)
        )
    expected = [mpc.reference(model, {"x": x})["y"] for model in models]
    for turn in (0, 1, 0):
        assert not library.mpc_run(contexts[turn])
        assert_close(y, expected[turn], "auto")
    for plan, context in zip(plans, contexts, strict=True):
        library.mpc_context_free(context)
        library.mpc_plan_free(plan)
    library.cudaFree(arena)
