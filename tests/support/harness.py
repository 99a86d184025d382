"""Drives the mpc command as a user would. The fixtures that hand these out are in conftest.py.

def test_relu(mpc, target, precision):
    outputs = mpc.run(MODEL_TEXT, {"x": x}, target=target, precision=precision)
    assert_close(outputs["y"], np.maximum(x, 0), precision)
"""

import ctypes
import functools
import itertools
import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

from peer.accuracy import TOLERANCE, relative_error

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "models"
BINARY = Path(os.environ.get("MPC", ROOT / "build" / "mpc")).resolve()
ABSENT_CUBLASLT = BINARY.parent / "tests/support/absent_cublaslt"

PRECISIONS = list(TOLERANCE)

TIMEOUT_S = 600


@functools.cache
def gpu_target():
    """The first GPU's name for --target, or None. Asks the driver: a fault in mpc must not skip tests."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    capability_major, capability_minor = 75, 76
    if (
        driver.cuInit(0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), capability_major, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), capability_minor, 0)
    ):
        return None
    return f"sm_{major.value}{minor.value}"


def assert_close(actual, expected, precision, what="output"):
    """Floats are within the precision's tolerance; integers and booleans are equal."""
    __tracebackhide__ = True
    if np.asarray(actual).dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    error = relative_error(actual, expected)
    assert error <= TOLERANCE[precision], (
        f"{what} is off by {error:.3g}; {precision} allows {TOLERANCE[precision]}\n"
        f"actual   {np.ravel(actual)[:8]}\nexpected {np.ravel(expected)[:8]}"
    )


def save_weights(state_dict, path):
    """Writes NumPy arrays or PyTorch tensors as safetensors."""
    if all(isinstance(value, np.ndarray) for value in state_dict.values()):
        from safetensors.numpy import save_file

        save_file({key: value.copy(order="C") for key, value in state_dict.items()}, path)
    else:
        from safetensors.torch import save_file

        save_file({key: value.detach().contiguous().clone() for key, value in state_dict.items()}, path)
    return path


class Mpc:
    """The mpc command, working in one folder.

    A `model` is a Path (a source or a plan), or a str with the text of a .net file. Keyword options become
    flags: `target="host"`, `eager=True`, `disable=["fuse"]` (repeated), `set={"batch": 2}`, and `weights=`
    a path or a state_dict. None and False are left out.
    """

    def __init__(self, folder, cache, tune="off"):
        self.folder = folder
        self.tune = tune
        self.environment = {"MPC_CACHE_DIR": str(cache), "MPC_HOST_CHECK": "1"} | _quick_start()
        self._numbers = itertools.count()

    def __call__(self, *arguments, status=0, env=None, under=()):
        """Runs `under... mpc arguments...`, checks the exit status, and returns the CompletedProcess."""
        __tracebackhide__ = True
        command = [str(word) for word in (*under, BINARY, *arguments)]
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | self.environment | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
        assert result.returncode == status, (
            f"{shlex.join(command)}\nexited with {result.returncode}, not {status}\n"
            f"{result.stdout[-4000:]}{result.stderr[-4000:]}"
        )
        return result

    def error(self, *arguments, status=1, env=None):
        """Runs a command that must fail, and returns its stderr."""
        return self(*arguments, status=status, env=env).stderr

    def path(self, suffix=""):
        """A name in the folder that has not been used."""
        return self.folder / f"file{next(self._numbers)}{suffix}"

    def write(self, text, name=None):
        """Saves a model's text, or any other file if it is given a name."""
        path = self.folder / name if name else self.path(".net")
        path.write_text(text)
        return path

    def weights(self, state_dict):
        return save_weights(state_dict, self.path(".safetensors"))

    def inputs(self, arrays):
        """Saves the arrays and returns their --input flags."""
        flags = []
        for name, array in arrays.items():
            path = self.path(".npy")
            np.save(path, np.asarray(array))
            flags += ["--input", f"{name}={path}"]
        return flags

    def arguments(self, model, **options):
        """The model's path, then the options as flags."""
        if isinstance(options.get("weights"), dict):
            options["weights"] = self.weights(options["weights"])
        path = self.write(model) if isinstance(model, str) else model
        if options.get("target") not in (None, "host") and path.suffix != ".plan":
            options.setdefault("tune", self.tune)
        words = [path]
        for name, value in options.items():
            words += _flags("--" + name.replace("_", "-"), value)
        return words

    def compile(self, model, *, env=None, **options):
        """Returns the plan's path."""
        plan = self.path(".plan")
        self(*self.arguments(model, **options), "-o", plan, env=env)
        return plan

    def run(self, model, inputs, *, env=None, under=(), **options):
        """Returns the outputs by name."""
        __tracebackhide__ = True
        folder = self.path()
        arguments = self.arguments(model, **options)
        self("run", *arguments, *self.inputs(inputs), "--output-dir", folder, env=env, under=under)
        return {path.stem: np.load(path) for path in sorted(folder.glob("*.npy"))}

    def reference(self, model, inputs, **options):
        """The outputs of the float64 evaluator."""
        return self.run(model, inputs, reference=True, **options)

    def explain(self, model, **options):
        return json.loads(self("explain", *self.arguments(model, **options), "--json").stdout)

    def bench(self, model, **options):
        return json.loads(self("bench", *self.arguments(model, **options), "--json").stdout)


def _quick_start():
    """Without a GPU, commands start on the build's stand-in for cuBLASLt, if there is one."""
    if gpu_target():
        return {}
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [str(ABSENT_CUBLASLT), os.getenv("LD_LIBRARY_PATH")]))}


def _flags(flag, value):
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    if isinstance(value, dict):
        value = [f"{name}={setting}" for name, setting in value.items()]
    values = value if isinstance(value, list | tuple) else [value]
    return [word for each in values for word in (flag, each)]
