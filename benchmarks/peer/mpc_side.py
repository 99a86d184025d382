"""Compiles, checks and times one workload with the mpc command."""

import argparse
import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from peer import losses
from peer.accuracy import relative_error
from peer.job import Job, Measurement
from peer.workloads import ROOT, Workload


def add_binary_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mpc",
        type=Path,
        default=os.environ.get("MPC", ROOT / "build" / "mpc"),
        metavar="FILE",
        help="the binary ($MPC, or build/mpc)",
    )


class MpcError(Exception):
    pass


@dataclass
class MpcSide:
    binary: Path
    compile_options: list[str]
    job: Job
    deadline: float

    @property
    def plan(self) -> Path:
        return self.job.folder / "model.plan"

    def measure(self, workload: Workload, also_cached: bool) -> Measurement:
        inputs = [word for path in self.job.inputs.iterdir() for word in ("--input", f"{path.stem}={path}")]
        compile_s = self._compile(workload, inputs)
        cached_compile_s = self._compile(workload, inputs) if also_cached else None
        expected, first_losses = np.load(self.job.expected), []
        if workload.trains:
            flags = ["--steps", str(losses.STEPS), "--save", str(self.job.folder / "trained.safetensors")]
            lines = self._command("train", self.plan, *inputs, *flags).splitlines()
            first_losses = [float(line.split()[-1]) for line in lines]
            error = losses.first_error(first_losses, expected)
        else:
            outputs = self.job.folder / "outputs"
            self._command("run", self.plan, *inputs, "--output-dir", outputs)
            error = relative_error(np.load(next(outputs.iterdir())), expected)
        bench = json.loads(self._command("bench", self.plan, *inputs, "--json", "--no-eager"))
        return Measurement(
            median_ms=bench["compiled_ms"],
            min_ms=bench["compiled_min_ms"],
            max_ms=bench["compiled_max_ms"],
            compile_s=compile_s,
            cached_compile_s=cached_compile_s,
            error=error,
            losses=first_losses,
            device=bench["device"],
            versions=self._command("--version").partition("\n")[0],
            launches=bench["launches"],
            device_bytes=bench["device_bytes"],
            details=bench,
        )

    def explain(self) -> str:
        return self._command("explain", self.plan, "--brief")

    def _compile(self, workload: Workload, inputs: list[str]) -> float:
        """Seconds for the whole command, with reading and writing the weights and any module's export."""
        options = ["--weights", str(self.job.weights), *workload.flags, *self.compile_options]
        start = time.perf_counter()
        if workload.is_bundled:
            self._command(workload.source, *options, "-o", self.plan)
        else:  # as mpc.compile does
            start -= float(self.job.export_seconds.read_text())
            self._command(self.job.model, *options, *inputs, "-o", self.plan)
        return time.perf_counter() - start

    def _command(self, *arguments: str | Path) -> str:
        command = [str(word) for word in (self.binary, *arguments)]
        cold_caches = {
            "MPC_CACHE_DIR": str(self.job.folder / "mpc-cache"),
            "CUDA_CACHE_PATH": str(self.job.folder / "cuda-cache"),
        }
        try:
            result = subprocess.run(
                command,
                env=os.environ | cold_caches,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(self.deadline - time.monotonic(), 0),
            )
        except subprocess.TimeoutExpired:
            raise MpcError(f"{' '.join(command)}\nstopped at the time limit") from None
        if result.returncode:
            raise MpcError(f"{' '.join(command)}\nexit status {result.returncode}\n{result.stderr[-2500:]}")
        return result.stdout
