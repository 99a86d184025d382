"""NVRTC finds libnvrtc-builtins though the loader's cache does not list it, as with NVIDIA's wheels."""

import os
import re
import subprocess

from harness import BINARY


def test_the_compiler_needs_no_loader_cache(tmp_path):
    headers = subprocess.run(["readelf", "-l", BINARY], check=True, capture_output=True, text=True).stdout
    loader = re.search(r"interpreter: (.*)\]", headers)[1]
    environment = {**os.environ, "MPC_CACHE_DIR": str(tmp_path / "cache")}
    environment.pop("LD_LIBRARY_PATH", None)
    # Where the loader is the program, LeakSanitizer takes the loader's own allocations for leaks.
    environment["LSAN_OPTIONS"] = "detect_leaks=0"
    (tmp_path / "model.net").write_text("input x: f32[4]\noutput y = x + 1")
    command = [
        loader,
        "--inhibit-cache",
        BINARY,
        "model.net",
        "--target",
        "sm_90",
        "--tune",
        "off",
        "-o",
        "m.plan",
    ]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert b"\x7fELF" in (tmp_path / "m.plan").read_bytes()
