"""Fixtures and options for the end-to-end tests. The binary under test is $MPC, by default build/mpc."""

import argparse
import os
import re

import numpy as np
import pytest

from harness import ABSENT_CUBLASLT, BINARY, PRECISIONS, Mpc, gpu_target
from variants import Variant


def parse_shard(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError("expected I/N, with I from 1 to N")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    parser.addoption("--renew", action="store_true", help="rewrite expected files and generated tables")
    parser.addoption("--shard", type=parse_shard, metavar="I/N", help="run every Nth test, from the Ith")
    parser.addoption("--target", metavar="sm_NN", help="run an older GPU's plans on the one that is present")
    parser.addoption(
        "--tune", default="off", choices=["off", "fast", "full"], help="mpc's tuning level in the GPU tests"
    )


def is_repeat(item):
    """Switching fusion off in TF32 or BF16 shows little that the other precisions do not."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    unfused_again = params.get("fusion") == "unfused" and params.get("precision") in ("tf32", "bf16")
    return unfused_again or item.get_closest_marker("slow_on_host")


def pytest_itemcollected(item):
    if is_repeat(item) and not item.get_closest_marker("gpu"):
        item.add_marker("slow")
    if "package" in item.fixturenames:  # Python cannot load a sanitized library
        item.add_marker("large")


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the shards are even
def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("shard") or (1, 1)
    kept = [item for item in items if not config.getoption("target") or "gpu_tested" in item.fixturenames]
    kept = kept[index - 1 :: count]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_target():
        pytest.skip("no GPU")


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    """One for all of the run's processes, so that none compiles a kernel that another has compiled."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def mpc(tmp_path, cache_folder, pytestconfig):
    """The command, in an empty folder and with a cache that only this test run uses."""
    if not BINARY.is_file():
        pytest.fail(f"{BINARY} does not exist: build it, or set MPC", pytrace=False)
    return Mpc(tmp_path, cache_folder, pytestconfig.getoption("tune"))


@pytest.fixture
def gpu_tested(pytestconfig):
    return pytestconfig.getoption("target") or gpu_target()


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request, gpu_tested):
    """A value for --target: the host, then the GPU."""
    return "host" if request.param == "host" else gpu_tested


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def package(cache_folder, monkeypatch):
    """Points the Python package in python/ at the build under test."""
    monkeypatch.setenv("MPC_BUILD_DIR", str(BINARY.parent))
    monkeypatch.setenv("MPC_CACHE_DIR", str(cache_folder))
    if not gpu_target():  # the command starts faster on the stand-in for cuBLASLt
        from mpc import _native

        def environment(real=_native.compiler_environment):
            return real() | {"LD_LIBRARY_PATH": f"{ABSENT_CUBLASLT}:{real()['LD_LIBRARY_PATH']}"}

        monkeypatch.setattr(_native, "compiler_environment", environment)


@pytest.fixture(params=["fused", "unfused"])
def fusion(request):
    """The passes to disable."""
    return [] if request.param == "fused" else ["fuse", "epilogue"]


@pytest.fixture
def variant(mpc, target, precision, fusion):
    return Variant(mpc, precision, {"target": target, "precision": precision, "disable": fusion})


@pytest.fixture(
    params=[
        pytest.param((where, precision, eager), id=f"{where}-{precision}{'-eager' * eager}", marks=marks)
        for where, marks in [("host", []), ("gpu", pytest.mark.gpu)]
        for precision in (PRECISIONS if where == "gpu" else ["fp32", "fp16", "bf16"])
        for eager in [False, True]
    ]
    + [pytest.param(None, id="reference")]
)
def step_options(request, gpu_tested):
    """Each way to run a training step: compiled or eager in each precision, and on the reference."""
    if request.param is None:
        return {"reference": True}
    where, precision, eager = request.param
    return {"target": "host" if where == "host" else gpu_tested, "precision": precision, "eager": eager}
