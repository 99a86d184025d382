"""benchmarks/fit_costs.py, on the lines of time_kernels with times from known constants."""

import os
import re
import subprocess
import sys

import pytest

import fit_costs
from harness import BINARY

PROGRAMS = BINARY.parent / "benchmarks"
GEMMS = [
    "conv 10 64 64 64 56 3 1 1",
    "conv 14 64 256 1024 14 1 1 0",
    "conv 10 8 128 256 28 3 2 1",
    "matmul 18 1576 3072 768 0 1",
    "matmul 2 512 256 4096 0 1",
]
OTHERS = ["conv 129 8 64 64 28 3 1 1 0 0 2", "attention 0 8 12 197 197 64", "attention 8192 8 12 197 197 64"]


def untimed_lines(steps):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [PROGRAMS / "time_kernels", "10", "0"]
    return subprocess.check_output(command, input="\n".join(steps) + "\n", env=environment, text=True)


def estimates(steps, costs):
    return fit_costs.estimate([str(PROGRAMS / "estimate_kernels"), "90", "132"], steps, costs)


def timed_lines(steps, costs):
    seconds, step = estimates(steps, costs), -1
    for line in untimed_lines(steps).splitlines():
        step += line in steps
        kernel = fit_costs.KERNEL_LINE.fullmatch(line)
        yield line.replace("0.00", f"{1e6 * seconds[step, kernel[2]]:.2f}", 1) if kernel else line


def run_fit(monkeypatch, path, lines, *options):
    path.write_text("\n".join(lines))
    monkeypatch.setattr(sys, "argv", ["fit_costs.py", str(path), "--build", str(BINARY.parent), *options])
    fit_costs.main()


def test_the_fit_finds_the_constants_behind_the_times(monkeypatch, tmp_path, capsys):
    true = {"wgmma_launch_cycles": 5000, "wgmma_load_bytes_per_cycle": 30}
    lines = [
        *timed_lines(GEMMS, true),
        "     0.00 us, estimate    9.99,  132 blocks: wgmma 64c x 16p, 1x1 groups: a wrong result",
        "    12.50 us, the libraries",
    ]
    run_fit(monkeypatch, tmp_path / "timings", lines, "--only", "wgmma_l*")
    output = capsys.readouterr().out
    found = {name: float(value) for name, value in re.findall(r"COST\((\w+), (\S+)\)", output)}
    assert found == pytest.approx(true, rel=0.01)
    assert "after: median 0.0%, 100% within 20%" in output


def test_other_constants_change_every_estimate_but_not_the_offers():
    steps = GEMMS + OTHERS
    usual = estimates(steps, {})
    slower = estimates(steps, {name: 2 * x for name, x in fit_costs.read_costs().items() if "launch" in name})
    assert len({name.split()[0] for _, name in usual}) == 7
    assert slower.keys() == usual.keys()
    assert all(slower[kernel] > usual[kernel] for kernel in usual)


def test_timings_from_a_machine_without_a_gpu_are_refused(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="no measured times"):
        run_fit(monkeypatch, tmp_path / "timings", untimed_lines(GEMMS[:1]).splitlines())
