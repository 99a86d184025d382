"""The Python package as pip installs it, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from harness import BINARY, ROOT

pytest.importorskip("mesonpy")
pytestmark = pytest.mark.large

MODEL = "input x: f32[2, 3]\noutput y = relu(x) + 1"
USE = """
import copy, importlib.metadata, sys
import mpc, numpy as np

assert mpc.__file__.startswith(sys.prefix)
mpc.compile("model.net", output="model.plan")
assert mpc.load("model.plan")(np.arange(-2.0, 4).reshape(2, 3)).tolist() == [[1, 1, 1], [2, 3, 4]]
assert "torch" not in sys.modules

import torch, warnings

warnings.filterwarnings("error", "mpc")
model, x = torch.nn.Linear(3, 2), torch.ones(1, 3)
with torch.no_grad():
    y = torch.compile(model, backend="mpc", options={"precision": "fp32"})(x)
    torch.testing.assert_close(y, model(x))

twin, own = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
plan = mpc.compile(model, x, optimizer=own, loss=torch.sum, precision="fp32")
optimizer = torch.optim.SGD(twin.parameters(), 0.1)
for _ in range(2):
    optimizer.zero_grad()
    loss = twin(x).sum()
    loss.backward()
    optimizer.step()
    torch.testing.assert_close(torch.tensor(plan.step(x)), loss.detach())
print("mpc", importlib.metadata.version("mpc"))
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout


@pytest.fixture
def pip(monkeypatch):
    """Runs pip without an index, and builds with the toolkit of the build under test."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    options = json.loads((BINARY.parent / "meson-info/intro-buildoptions.json").read_text())
    toolkit = next(option["value"] for option in options if option["name"] == "toolkit")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    return lambda python, *words: run(
        python, "-m", "pip", *words, *offline, f"-Csetup-args=-Dtoolkit={toolkit}"
    )


@pytest.fixture
def python(tmp_path):
    """A new environment's interpreter, which also sees this one's packages."""
    venv.create(tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    inherited = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    (packages / "inherited.pth").write_text("\n".join(inherited))
    return tmp_path / "venv/bin/python"


def check_installation(python, folder):
    (folder / "model.net").write_text(MODEL)
    dropped = ("PYTHONPATH", "LD_LIBRARY_PATH", "MPC_BUILD_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    options = {"cwd": folder, "env": environment | {"MPC_CACHE_DIR": str(folder / "cache")}}
    assert run(python, "-c", USE, **options) == run(python.with_name("mpc"), "--version", **options)


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url(pip, python, tmp_path):
    """What is committed. Without optimisation and static libraries, which take most of a build's time."""
    quickly = ["-Csetup-args=-Doptimization=0", "-Csetup-args=-Dportable=false"]
    pip(sys.executable, "wheel", f"git+{ROOT.as_uri()}", "-w", tmp_path, *quickly)
    (wheel,) = tmp_path.glob("mpc-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "mpc/py.typed" in names
    assert all(name.startswith(("mpc/", "mpc-")) and ".data/" not in name for name in names)
    pip(python, "install", wheel)
    check_installation(python, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["folder", "git"])
def test_a_direct_install(pip, python, tmp_path, source):
    pip(python, "install", source)
    check_installation(python, tmp_path)
