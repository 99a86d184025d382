"""The memory that compiling needs does not grow with the weights' total."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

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
ON_DISK = {"MPC_WEIGHTS_MEMORY_MB": "0"}
STEP = {"train": True, "loss": "mse", "optimizer": "sgd(lr=0.1)"}


@pytest.mark.parametrize(
    "options",
    [{"precision": "bf16", "set": {"batch": "2,3"}}, {"precision": "fp32", "evaluate": True, **STEP}],
    ids=["shapes", "training"],
)
def test_the_plan_is_the_same_wherever_the_weights_lay(mpc, tmp_path, options):
    (folder := tmp_path / "temporary").mkdir()
    model = mpc.write(MODEL)
    places = [{}, ON_DISK | {"TMPDIR": str(folder)}, ON_DISK | {"TMPDIR": str(folder / "absent")}]
    assert len({mpc.compile(model, env=env, target="host", **options).read_bytes() for env in places}) == 1
    assert not list(folder.iterdir())


def memory_and_plan_bytes(mpc, depth):
    """The most memory that no file stands behind."""
    options = {"target": "host", "precision": "fp32", "set": {"width": 1024, "depth": depth}}
    command = [BINARY, *mpc.arguments(MODEL, **options), "-o", plan := mpc.path(".plan")]
    environment = os.environ | mpc.environment | ON_DISK | {"TMPDIR": str(mpc.folder)}
    sizes = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                sizes += re.findall(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
            time.sleep(0.002)
    assert process.returncode == 0
    return 1024 * max(map(int, sizes)), plan.stat().st_size


def test_memory_does_not_grow_with_the_depth(mpc):
    (memory, weights), (more_memory, more_weights) = (memory_and_plan_bytes(mpc, depth) for depth in (2, 8))
    assert more_memory - memory < (more_weights - weights) / 2
