"""The memory that compiling needs does not grow with the weights' total."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from harness import BINARY

MODEL = """param batch = 2
param width = 512
param depth = 2
input x: f32[batch, width]
for i in range(depth) {
  h = concat([x |> a.{i}: linear(width), x |> b.{i}: linear(width)], 1)
  x = h |> c.{i}: linear(width) |> n.{i}: batch_norm |> tanh
}
output y = x"""
STREAMED = {"MPC_WEIGHTS_MEMORY_MB": "0"}
# Its projections are merged, and its gates interleaved.
GATED = """param batch = 2
param depth = 1
input x: f32[batch, 512]
for i in range(depth) {
  h = x |> norm.{i}: rms_norm
  gate, up = [h |> {name}.{i}: linear(1024, false) for name in ["gate", "up"]]
  x = x + (silu(gate) * up |> down.{i}: linear(512, false))
}
output y = x"""
STEP = {"train": True, "loss": "mse", "optimizer": "sgd(lr=0.1)"}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (MODEL, {"precision": "bf16", "set": {"batch": "2,3"}}),
        (MODEL, {"precision": "fp32", "evaluate": True, **STEP}),
        (MODEL, {"precision": "fp16", "refit": True}),
        (GATED, {}),
        (GATED, {"quantize": "int4"}),
        (GATED, {"quantize": "fp8", "precision": "fp16", "set": {"batch": "2,3"}}),
    ],
    ids=["shapes", "training", "refit", "auto", "int4", "fp8"],
)
def test_the_plan_is_the_same_wherever_the_weights_lay(mpc, tmp_path, source, options):
    (folder := tmp_path / "temporary").mkdir()
    model = mpc.write(source)
    places = [{}, STREAMED | {"TMPDIR": str(folder)}, STREAMED | {"TMPDIR": str(folder / "absent")}]
    assert len({mpc.compile(model, env=env, target="host", **options).read_bytes() for env in places}) == 1
    assert not list(folder.iterdir())


def test_streamed_weights_reach_the_device(mpc, target):
    x = np.random.default_rng(0).standard_normal((2, 512), np.float32)
    held, streamed = (
        mpc.run(GATED, {"x": x}, env=env, target=target, precision="fp16")["y"] for env in ({}, STREAMED)
    )
    np.testing.assert_array_equal(streamed, held)


def footprint_and_plan_bytes(mpc, depth, options):
    """The most memory in use, with the temporary files, which are mapped, but without the plan."""
    options = options | {"target": "host", "set": {"depth": depth, "batch": "2,3"}}
    command = [BINARY, *mpc.arguments(GATED, **options), "-o", plan := mpc.path(".plan")]
    (folder := mpc.folder / f"temporary{depth}").mkdir()
    environment = os.environ | mpc.environment | STREAMED | {"TMPDIR": str(folder)}
    sizes = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                status, maps = (
                    Path(f"/proc/{process.pid}/{name}").read_text() for name in ("status", "maps")
                )
                files = re.findall(rf"^(\w+)-(\w+) .* {re.escape(str(folder))}/", maps, re.MULTILINE)
                mapped = sum(int(end, 16) - int(start, 16) for start, end in files)
                sizes += [1024 * int(size) + mapped for size in re.findall(r"RssAnon:\s*(\d+) kB", status)]
            time.sleep(0.002)
    assert process.returncode == 0
    return max(sizes), plan.stat().st_size


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"quantize": "int8"}, marks=pytest.mark.slow)], ids=["auto", "int8"]
)
def test_memory_and_temporary_files_do_not_grow_with_the_depth(mpc, options):
    (memory, weights), (more_memory, more_weights) = (
        footprint_and_plan_bytes(mpc, depth, options) for depth in (2, 8)
    )
    assert more_memory - memory < (more_weights - weights) / 2
