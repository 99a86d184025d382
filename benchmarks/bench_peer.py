#!/usr/bin/env python3
"""Times mpc against PyTorch's best on one GPU, with the same weights and inputs, and checks both outputs.

PyTorch's best is torch.compile on FP16 frozen weights (for training, BF16 autocast and a fused optimizer),
channels_last, cudnn.benchmark, and the whole step in one CUDA graph. The peers compile side by side.
Everything that times a kernel (either side's tuning, and the measurements) then runs alone. Exits with 1 if
any workload failed.
"""

import argparse
import contextlib
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from peer import losses, workloads
from peer.accuracy import TOLERANCE
from peer.job import Job, Measurement
from peer.mpc_side import MpcError, MpcSide, add_binary_option
from peer.process import TorchProcess
from peer.report import Report, Result

# Peers that are still compiling after this share of the time are dropped, so that the others get timed.
COMPILE_SHARE = 0.6


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="MODEL-bBATCH[-SIZE].STEP",
        help=f"STEP is infer or train. Or a group: {', '.join(workloads.GROUPS)}. Default: the first two",
    )
    add(
        "--output",
        type=Path,
        default=workloads.ROOT / "build" / "peer",
        metavar="DIR",
        help="for the results (build/peer)",
    )
    add_binary_option(parser)
    add("--precision", choices=TOLERANCE, default="auto", help="mpc's precision (auto)")
    add(
        "--mpc-options",
        default="",
        metavar="FLAGS",
        help="more compile flags, as in --mpc-options='--tune full'",
    )
    add("--no-peer", action="store_true", help="time only mpc; its output is still checked")
    add(
        "--profile",
        action="store_true",
        help="also count PyTorch's launches, and write profile.txt for both sides",
    )
    add(
        "--compile-times",
        nargs="?",
        type=int,
        const=sys.maxsize,
        default=0,
        metavar="N",
        help="compile each peer, or the first N, alone, and time a cached mpc compile too",
    )
    add(
        "--overlap",
        action="store_true",
        help="time a workload as soon as its peer has compiled, which is quicker; the GPU is still its alone",
    )
    add("--time-limit", type=float, default=1800, metavar="SECONDS", help="for the whole run (1800)")
    add("--cpu", action="store_true", help="rehearse without a GPU; the times mean nothing")
    options = parser.parse_args()
    try:
        options.workloads = workloads.select(options.workloads)
    except ValueError as error:
        parser.error(str(error))
    if not options.mpc.is_file():
        parser.error(f"{options.mpc} does not exist: build it, or give --mpc")
    return options


def find_fault(side: Measurement, job: Job, precision: str) -> str | None:
    if side.losses:
        return losses.disagreement(side.losses, np.load(job.expected))
    return f"its output is off by {side.error:.3g}" if side.error > TOLERANCE[precision] else None


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.start = time.monotonic()
        self.deadline = self.start + options.time_limit
        command = shlex.join(["benchmarks/bench_peer.py", *sys.argv[1:]])
        self.report = Report(command, options.overlap)
        self.profile = ""

    def run(self) -> None:
        device = "cpu" if self.options.cpu else "cuda"
        role = "data" if self.options.no_peer else "profiled" if self.options.profile else "peer"
        with contextlib.ExitStack() as cleanup:
            peers = []
            for workload in self.options.workloads:
                folder = Path(tempfile.mkdtemp(prefix="mpc-peer-"))
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                process = TorchProcess(workload, Job(folder), device, role)
                cleanup.callback(process.end)
                peers.append((process, workload))
            n_alone = self.options.compile_times
            while (
                n_alone and time.monotonic() < self.deadline and not all(each.has_data() for each, _ in peers)
            ):
                time.sleep(0.1)
            for peer in peers[:n_alone]:
                self._run_group(dict([peer]), alone=True)
            self._run_group(dict(peers[n_alone:]), alone=False)

    def _run_group(self, group: dict[TorchProcess, workloads.Workload], alone: bool) -> None:
        for process in group:
            process.start_compiling()
        for workload, process in self._in_turns(group):
            result = Result(workload.name, alone)
            self._measure_peer(process, result)
            self._measure_mpc(workload, process.job, result)
            self._record(result)

    def _in_turns(
        self, waiting: dict[TorchProcess, workloads.Workload]
    ) -> Iterator[tuple[workloads.Workload, TorchProcess]]:
        share = 1 if self.options.overlap else COMPILE_SHARE
        last_call = time.monotonic() + share * (self.deadline - time.monotonic())
        while waiting:
            ready = [process for process in waiting if process.is_quiet(last_call)]
            leaves_gpu = all(process.job.expected.exists() or process in ready for process in waiting)
            if len(ready) == len(waiting) or (ready and self.options.overlap and leaves_gpu):
                yield waiting.pop(ready[0]), ready[0]
            else:
                time.sleep(0.1)

    def _measure_peer(self, process: TorchProcess, result: Result) -> None:
        process.take_turn(self.deadline)
        result.peer = process.job.load_peer()
        if not result.peer and not (self.options.no_peer and process.job.expected.exists()):
            result.failures.append(f"PyTorch: {process.last_words()}")
        if result.peer and (fault := find_fault(result.peer, process.job, "fp16")):
            result.failures.append(f"PyTorch: {fault}")
        if process.job.profile.exists():
            self.profile += f"== {result.workload}: PyTorch\n{process.job.profile.read_text()}\n"

    def _measure_mpc(self, workload: workloads.Workload, job: Job, result: Result) -> None:
        if not job.expected.exists():
            return
        options = self.options
        flags = ["--precision", options.precision, *shlex.split(options.mpc_options)]
        flags += ["--target", "host"] if options.cpu else []
        mpc = MpcSide(options.mpc.resolve(), flags, job, self.deadline)
        try:
            result.mpc = mpc.measure(workload, also_cached=result.compiled_alone)
            if fault := find_fault(result.mpc, job, options.precision):
                result.failures.append(f"mpc: {fault}")
            if options.profile:
                self.profile += f"== {workload.name}: mpc\n{mpc.explain()}\n"
        except MpcError as error:
            result.failures.append(f"mpc: {error}")
        except (KeyError, OSError, ValueError) as error:
            result.failures.append(f"mpc: unexpected output: {error!r}")

    def _record(self, result: Result) -> None:
        """Saves after every workload, so that a run that is cut short keeps what it measured."""
        self._progress(result.summary())
        self.report.results.append(result)
        self.report.save(self.options.output)
        if self.options.profile:
            (self.options.output / "profile.txt").write_text(self.profile)

    def _progress(self, message: str) -> None:
        print(f"[{time.monotonic() - self.start:4.0f} s] {message}", file=sys.stderr, flush=True)


def main() -> int:
    options = parse_arguments()
    options.output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the peers are ended too
    benchmark = Benchmark(options)
    benchmark.run()
    print(benchmark.report.markdown())
    return int(any(result.failures for result in benchmark.report.results))


if __name__ == "__main__":
    sys.exit(main())
