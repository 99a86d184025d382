"""Plans from --no-libraries, and machines that have the driver but no cuDNN, cuBLASLt or NVRTC."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import BINARY, MODELS, ROOT, assert_close, gpu_target

NETWORK = """
input x: f32[8, 3, 32, 32]
h = x |> stem: conv2d(32, 3, padding = 1) |> norm: batch_norm |> relu
h = h |> down: conv2d(64, 3, stride = 2) |> relu
h = h |> grouped: conv2d(64, 3, groups = 4) |> flatten(2) |> transpose(1, 2)
output y = h + (h |> mix: multihead_attention(2)) |> mean(1) |> head: linear(10)
train { loss = cross_entropy(y); optimizer = sgd(lr = 0.01) }
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def out_of_reach(tmp_path):
    """An environment in which only cudart and the driver load."""
    folder = tmp_path / "libraries"
    folder.mkdir()
    cudart = Path(re.search(r"libcudart\S* => (\S+)", output_of("ldd", BINARY))[1])
    (folder / cudart.name).write_bytes(cudart.read_bytes())
    for name in ("libcudnn.so.9", "libcublasLt.so.13"):
        (folder / name).touch()
    return {"LD_LIBRARY_PATH": ":".join([str(folder), *driver_folders()])}


def driver_folders():
    maps = Path("/proc/self/maps").read_text() if gpu_target() else ""
    return {str(Path(path).parent) for path in re.findall(r"\S+/libcuda\.so\S*", maps)}


@pytest.fixture
def static_program(tmp_path):
    if "__asan_init" in output_of("nm", "-D", BINARY):
        pytest.skip("built with sanitizers")
    cudart = Path(re.search(r"libcudart\S* => (\S+)", output_of("ldd", BINARY))[1]).resolve()
    program, archive = tmp_path / "infer", BINARY.parent / "packaging/libmpcrt.a"
    sources = [ROOT / "examples/infer.c", f"-I{ROOT / 'runtime/include'}", archive]
    output_of("cc", "-s", *sources, f"-L{cudart.parent}", "-lcudart_static", "-lm", "-o", program)
    return program


def test_only_a_compile_for_a_gpu_needs_nvrtc(mpc, out_of_reach, tmp_path):
    (tmp_path / "libraries/libnvrtc.so.13").touch()
    model, x = mpc.write("input x: f32[4]\noutput y = x + 1"), np.arange(4, dtype=np.float32)
    outputs = mpc.run(model, {"x": x}, target="host", no_libraries=True, env=out_of_reach)
    np.testing.assert_array_equal(outputs["y"], x + 1)
    for target in [["--target", "sm_90"], []]:
        error = mpc.error(model, *target, "--no-libraries", "--tune", "off", "-o", "m.plan", env=out_of_reach)
        assert "compiling for a GPU needs NVRTC 13" in error


def test_results_need_no_library(mpc, target, precision, out_of_reach, rng):
    model, inputs = mpc.write(NETWORK), {"x": rng.standard_normal((8, 3, 32, 32), np.float32)}
    outputs = mpc.run(model, inputs, target=target, precision=precision, no_libraries=True, env=out_of_reach)
    assert_close(outputs["y"], mpc.reference(model, inputs)["y"], precision)


@pytest.mark.parametrize(
    "precision", ["fp32", *(pytest.param(p, marks=pytest.mark.slow) for p in ("tf32", "bf16"))]
)
def test_no_large_contraction_is_left_to_a_loop_kernel(mpc, precision):
    options = {"target": "sm_86", "precision": precision, "no_libraries": True, "train": True}
    model = NETWORK.replace("h + (h |> mix: multihead_attention(2))", "h")
    steps = mpc.explain(model, **options)["steps"]
    in_loops = [
        step for step in steps if step["why_no_tensor_cores"] == "a loop kernel computes this contraction"
    ]
    assert sum(step["flops"] for step in in_loops) < 0.01 * sum(step["flops"] for step in steps)


def test_a_training_step_needs_no_library(mpc, target, out_of_reach):
    arguments = mpc.arguments(NETWORK, target=target, train=True, no_libraries=True)
    assert "ok" in mpc("check", *arguments, env=out_of_reach).stdout


@pytest.mark.parametrize("architecture", ["sm_80", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_the_summary_and_explain_say_what_a_plan_needs(mpc, architecture):
    def needs(model, **options):
        plan = mpc.path(".plan")
        summary = mpc(
            *mpc.arguments(model, target=architecture, precision="fp32", **options), "-o", plan
        ).stdout
        (said,) = re.findall(r"needs +(.*)", summary)
        assert said == mpc.explain(plan)["needs"]
        return said

    convolution = "input x: f32[8, 64, 32, 32]\noutput y = x |> a: conv2d(64, 3)"
    assert needs(MODELS / "linear.net") == "the driver and cuBLASLt"
    assert needs(convolution) == "the driver, cuBLASLt, cuDNN and NVRTC"
    assert needs(convolution, no_libraries=True) == "only the driver"


def test_compiling_names_a_missing_library(mpc, out_of_reach):
    said = mpc.error(MODELS / "linear.net", "--target", "sm_90", "-o", mpc.path(".plan"), env=out_of_reach)
    assert "cuBLASLt 13 is needed" in said
    assert "--no-libraries" in said


def test_a_static_program_is_small_and_needs_only_libc(static_program):
    needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z]+)", output_of("readelf", "-d", static_program)))
    assert needed <= {"c", "m", "ld"}
    assert static_program.stat().st_size < 2 * 2**20


def test_the_archive_shows_only_the_headers_names():
    names = output_of("nm", "-g", "--defined-only", "-j", BINARY.parent / "packaging/libmpcrt.a").split()
    assert "mpc_run" in names
    assert [name for name in names if not re.match(r"mpc_|_+(odr_)?asan|libmpcrt", name)] == []


@pytest.mark.gpu
def test_a_c_program_runs_with_only_the_driver(mpc, static_program, out_of_reach, rng, tmp_path):
    model, x = mpc.write(NETWORK), rng.standard_normal((8, 3, 32, 32), np.float32)
    x.tofile(tmp_path / "x")
    plan = mpc.compile(model, target=gpu_target(), no_libraries=True)
    values = output_of(static_program, plan, tmp_path / "x", env=out_of_reach).split("]")[1].split()[:8]
    assert_close(np.array(values, float), mpc.reference(model, {"x": x})["y"][0, :8], "auto")

    plan = mpc.compile(MODELS / "linear.net", target=gpu_target(), precision="fp32")
    refused = subprocess.run([static_program, plan], capture_output=True, text=True, env=out_of_reach)
    assert "cuBLASLt 13 is needed" in refused.stderr


def test_a_stem_reaches_the_tensor_cores(mpc):
    model = "input x: f32[8, 3, 64, 64]\noutput y = x |> a: conv2d(64, 3) |> relu"
    steps = mpc(
        *mpc.arguments(model, target="host", precision="fp16", no_libraries=True), "-o", mpc.path()
    ).stdout
    assert "0 library, 1 tensor-core" in steps
