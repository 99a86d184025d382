"""Finds the compiler, the two runtime libraries and CUDA's."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CUDART = "libcudart.so.13"
CUDA_ADVICE = "mpc needs CUDA 13 and cuDNN 9: install the package's `cuda` extra, or set CUDA_HOME"


class Error(RuntimeError):
    """The compiler or the runtime refused or failed. The text is its message."""

    __module__ = "mpc"


def _find(in_wheel: str, in_build: str) -> Path:
    if (PACKAGE / "native").is_dir():
        return PACKAGE / "native" / in_wheel
    path = Path(os.environ.get("MPC_BUILD_DIR") or PACKAGE.parent.parent / "build", in_build)
    if not path.is_file():
        raise Error(f"{path} does not exist: build mpc, or set MPC_BUILD_DIR")
    return path.resolve()


def compiler() -> Path:
    return _find("mpc", "mpc")


def _wheel_folders() -> list[Path]:
    """Where NVIDIA's wheels put the libraries. cuDNN's folder alone may be for another CUDA."""
    roots = [Path(entry, "nvidia").absolute() for entry in sys.path]
    cuda = [root / "cu13/lib" for root in roots if (root / "cu13/lib").is_dir()]
    return cuda and cuda + [root / "cudnn/lib" for root in roots if (root / "cudnn/lib").is_dir()]


def _cuda_folders() -> list[Path]:
    """The wheels come first, since PyTorch loads those and a process has room for one of each library.

    The package's own cudart comes last. It is all that a plan without libraries needs.
    """
    given = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    return [*_wheel_folders(), *given, toolkit / "lib64", toolkit / "lib", PACKAGE / "native"]


def _cuda_path() -> str:
    return ":".join(map(str, _cuda_folders()))


def compiler_environment() -> dict[str, str]:
    """The compiler must tune with the libraries that will run the plan."""
    return {**os.environ, "LD_LIBRARY_PATH": _cuda_path()}


def _preload(name: str) -> None:
    """Afterwards the loader knows the library by its name. One that is not found is left to the loader."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return
    for folder in _cuda_folders():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(folder / name))
            return


def _open(path: str | Path, needs: tuple[str, ...]) -> ctypes.CDLL:
    for name in needs:
        _preload(name)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"{error}\n{CUDA_ADVICE}" if needs else str(error)) from None


@functools.cache
def cuda_library(name: str) -> ctypes.CDLL:
    return _open(name, (name,))


def runtime_library(on_host: bool) -> ctypes.CDLL:
    """Both implement mpc.h."""
    if on_host:
        return _open(_find("libmpchost.so", "python/libmpchost.so"), ())
    library = _open(_find("libmpcrt.so", "runtime/libmpcrt.so.1"), (CUDART,))
    library.mpc_set_library_path(os.fsencode(_cuda_path()))
    return library
