"""mpc as it is installed, and in other people's builds."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import BINARY, gpu_target, save_weights

BUILD = BINARY.parent


def run(*command, status=0, env=None, cwd=None):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd)
    assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout + result.stderr


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """The installed tree, which is not where it was configured to be."""
    if not (BUILD / "build.ninja").exists() or "__asan_init" in run("nm", "-D", BINARY):
        pytest.skip("needs a build folder without sanitizers")
    stage = tmp_path_factory.mktemp("stage")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", stage)
    return next(stage.rglob("bin/mpc")).parent.parent


@pytest.fixture
def work(prefix, tmp_path, cache_folder, monkeypatch):
    """A copy of the installed examples as the current folder, with no help in finding libraries."""
    shutil.copytree(prefix / "share/doc/mpc/examples", tmp_path / "my examples")
    monkeypatch.chdir(tmp_path / "my examples")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("MPC_CACHE_DIR", str(cache_folder))
    return Path.cwd()


def check_serve(*command):
    if not gpu_target():
        output = run(*command, status=1)
        assert "3 shapes" in output
        assert "no usable GPU" in output
        return
    alone = run(*command, "1")
    assert alone.count("ends with") == 64
    assert run(*command, "8") == alone


def check_train(*command):
    output = run(*command, status=0 if gpu_target() else 1)
    assert "head.bias: 16 bytes" in output
    if gpu_target():
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        assert losses[-1] < losses[0] / 3
    else:
        assert "no usable GPU" in output


def test_installed_mpc_compiles_and_runs_a_model(prefix, work):
    mpc = prefix / "bin/mpc"
    np.save("x.npy", np.ones((2, 1024), "f"))
    save_weights({"weight": np.ones((512, 1024), "f"), "bias": np.ones(512, "f")}, "w.safetensors")
    run(
        mpc,
        prefix / "share/mpc/models/linear.net",
        "--set=batch=2",
        "--weights=w.safetensors",
        "-o",
        "a.plan",
    )
    run(mpc, "run", "a.plan", "--input=x=x.npy", *([] if gpu_target() else ["--target=host"]))
    np.testing.assert_array_equal(np.load("logits.npy"), np.full((2, 512), 1025))


def test_installed_files_name_cudas_folder_and_not_the_checkout(prefix):
    library = next(prefix.rglob("libmpcrt.so.1"))
    assert "soname: [libmpcrt.so.1]" in run("readelf", "-d", library)
    for binary in prefix / "bin/mpc", library:
        folders = re.search(r"runpath: \[(.*)\]", run("readelf", "-d", binary))[1].split(":")
        assert any(Path(folder, "libcudart.so").exists() for folder in folders)
        assert not any(folder.startswith(str(BUILD)) for folder in folders)


def test_the_man_page_has_every_option(prefix):
    page = (prefix / "share/man/man1/mpc.1").read_text().replace("\\-", "-")
    for command in "compile", "run", "train", "check", "bench", "explain":
        assert f".SS {command}\n" in page
        for flag in re.findall(r"^  (-\S+)", run(BINARY, command, "--help"), re.M):
            assert f"\\fB{flag}\\fR" in page


@needs("pkg-config")
def test_a_program_links_the_static_runtime(prefix, work):
    flags = run(
        *("pkg-config", f"--define-variable=prefix={prefix}", "--static", "--cflags", "--libs", "mpcrt"),
        env={"PKG_CONFIG_PATH": str(next(prefix.rglob("pkgconfig")))},
    )
    run("cc", "infer.c", "-o", "infer", "-Wl,-Bstatic", *shlex.split(flags), "-Wl,-Bdynamic")
    assert not re.search("NEEDED.*(mpc|cud)", run("readelf", "-d", "infer"))


@needs("pkg-config", "c++")
@pytest.mark.parametrize("compiler", ["cc -std=c11", "c++ -std=c++11 -x c++"])
def test_examples_build_with_pkg_config(prefix, work, compiler):
    libraries = next(prefix.rglob("libmpcrt.so")).parent
    flags = run(
        *("pkg-config", f"--define-variable=prefix={prefix}", "--cflags", "--libs", "mpcrt"),
        env={"PKG_CONFIG_PATH": str(libraries / "pkgconfig")},
    )
    run(prefix / "bin/mpc", "classifier.net", "--set", "batch=1,8,32", "-o", "classifier.plan")
    run(prefix / "bin/mpc", "classifier.net", "--train", "-o", "step.plan")
    for name in "serve", "train":
        run(
            *(
                *compiler.split(),
                "-Wall",
                "-Wextra",
                "-Wpedantic",
                "-Werror",
                '-DPLAN_FILE="classifier.plan"',
            ),
            *(f"{name}.c", "-o", name, *shlex.split(flags), "-pthread", f"-Wl,-rpath,{libraries}"),
        )
    check_serve("./serve", "classifier.plan")
    (work / "classifier.plan").unlink()
    check_serve("./serve", "-")
    check_train("./train", "step.plan")


@needs("cmake")
def test_examples_build_with_cmake_and_follow_an_include(prefix, work):
    (work / "more.net").write_text("")
    with (work / "classifier.net").open("a") as model:
        model.write('include "more.net"\n')
    run("cmake", "-S", ".", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "out")
    check_serve("out/serve", "-")
    check_train("out/train", "out/step.plan")
    assert "no work to do" in run("cmake", "--build", "out")
    (work / "more.net").write_text("# changed\n")
    again = run("ninja", "-C", "out", "-n")
    assert "classifier.plan" in again
    assert "serve.c" in again


def prerequisites(mpc):
    rule = (mpc.folder / "a.d").read_text().replace("\\\n", "").splitlines()[0]
    target, *sources = shlex.split(rule.replace("$$", "$"))
    assert target == "a.plan:"
    return {(mpc.folder / source).resolve().relative_to(mpc.folder).as_posix() for source in sources}


@pytest.fixture
def sharded(mpc):
    """The command that compiles a model with an include and two shards."""
    mpc.write("block double(x) { return 2 * x }\n", "my #1 $block.txt")
    mpc.write(
        'include "my #1 $block.txt"\ninput x: f32[1, 2]\noutput y = double(x) |> a: linear(2)\n', "m.net"
    )
    save_weights({"a.weight": np.ones((2, 2), "f")}, mpc.folder / "one")
    save_weights({"a.bias": np.ones(2, "f")}, mpc.folder / "two")
    mpc.write('{"weight_map": {"a.weight": "one", "a.bias": "two"}}', "index.json")
    return ["m.net", "--weights", "index.json", "--target", "host"]


def test_depfile_names_includes_shards_and_samples(mpc, sharded):
    np.save(mpc.folder / "x.npy", np.ones((1, 2), "f"))
    mpc(*sharded, "--input", "x=x.npy", "-o", "a.plan", "--depfile", "a.d")
    assert prerequisites(mpc) == {"m.net", "my #1 $block.txt", "index.json", "one", "two", "x.npy"}


@needs("make")
def test_make_reads_the_depfile(mpc, sharded):
    mpc(*sharded, "-o", "a.plan", "--depfile", "a.d")
    mpc.write("a.plan:\n\ttrue\ninclude a.d\n", "Makefile")
    run("make", "-q", cwd=mpc.folder)
    os.utime(mpc.folder / "my #1 $block.txt", (2**32, 2**32))
    run("make", "-q", cwd=mpc.folder, status=1)


def test_no_output_replaces_a_source(mpc, sharded):
    for flags in ["-o", "two"], ["-o", "a.plan", "--depfile", "my #1 $block.txt"]:
        assert "is not overwritten" in mpc.error(*sharded, *flags)


def test_depfile_names_onnx_side_files(mpc):
    onnx = pytest.importorskip("onnx")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 4]) for name in "xy")
    bias = onnx.numpy_helper.from_array(np.ones(4, "f"), "b")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", "b"], ["y"])], "g", [x], [y], [bias])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, mpc.folder / "m.onnx", save_as_external_data=True, location="side", size_threshold=0)
    summary = mpc("m.onnx", "--set", "n=1,4", "--target", "host", "-o", "a.plan", "--depfile", "a.d").stdout
    assert prerequisites(mpc) == {"m.onnx", "side"}
    assert "takes smaller batches" in summary
