#!/usr/bin/env python3
"""Times one token of models/llama.net against a cache of 1,024 positions, and PyTorch's best for the same.

Everything compiles at once. Whatever is ready is timed while the other processes are stopped.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

import numpy as np

from mpc import _native
from peer.accuracy import TOLERANCE, relative_error
from peer.decode_sides import CAPACITY
from peer.llama_data import EPS, REHEARSAL, ROPE_THETA, ROWS, write_checkpoint

ROOT = Path(__file__).resolve().parents[1]
LEAST_MEAN, LEAST = 1.8, 1.35
WIDE = "16"
# The size of a plan, as a share of the BF16 checkpoint's.
WEIGHTS = {WIDE: 1.0, "int8": 0.55, "fp8": 0.55, "int4": 0.35}


class Machine:
    """The processes, each with its own group, and who has the machine to itself."""

    def __init__(self) -> None:
        self.running: set[Process] = set()
        self.turn = asyncio.Lock()
        self.start_time = time.monotonic()

    def say(self, row: str, side: str, text: str) -> None:
        print(f"{time.monotonic() - self.start_time:4.0f} s  {row:18}{side:8} {text}", flush=True)

    def signal(self, processes: set[Process], number: int) -> None:
        for process in processes:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    @contextlib.asynccontextmanager
    async def process(self, *command: object, output: int = PIPE) -> AsyncIterator[Process]:
        """What it prints to stderr is shown."""
        folders = [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]
        environment = dict(os.environ) if command[0] == sys.executable else _native.compiler_environment()
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        async with self.turn:
            process = await asyncio.create_subprocess_exec(
                *map(str, command), stdin=PIPE, stdout=output, env=environment, start_new_session=True
            )
            self.running.add(process)
        try:
            yield process
        finally:
            self.running.discard(process)
            self.signal({process}, signal.SIGKILL)
            await process.wait()

    async def time_side(self, side: Process) -> dict[str, float]:
        await read_until(side, b"ready")
        async with self.turn:
            self.signal(self.running - {side}, signal.SIGSTOP)
            try:
                await asyncio.sleep(0.1)  # for the work that they have queued
                tell(side)
                return dict(json.loads(await read_until(side, b"{")))
            finally:
                self.signal(self.running, signal.SIGCONT)


def weights_of(kind: str) -> str:
    return kind.split("+")[0]


def tell(side: Process) -> None:
    assert side.stdin
    side.stdin.write(b"\n")


async def read_until(side: Process, start: bytes) -> bytes:
    assert side.stdout
    async for line in side.stdout:
        if line.startswith(start):
            return line
    raise RuntimeError(f"it ended with status {await side.wait()}")


async def peak_memory(process: Process) -> float:
    """The most GiB that no file stands behind, once it has ended."""
    sizes = []
    while process.returncode is None:
        with contextlib.suppress(OSError):
            sizes += re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        await asyncio.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"the compiler ended with status {process.returncode}")
    return max(map(int, sizes), default=math.nan) / 2**20


class Row:
    def __init__(self, name: str, kinds: list[str], given: argparse.Namespace, machine: Machine) -> None:
        self.name, self.kinds, self.given, self.machine = name, kinds, given, machine
        self.sizes, self.batch = (ROWS | REHEARSAL)[name]
        self.device = "cpu" if given.cpu else "cuda"
        self.ms: dict[str, float] = {}
        self.passed = True
        self.has_read = {side: asyncio.Event() for side in ["PyTorch", *kinds]}  # all of the checkpoint

    async def run(self, folder: Path) -> None:
        self.folder, self.checkpoint = folder, folder / "model.safetensors"
        folder.mkdir()
        await asyncio.to_thread(write_checkpoint, self.sizes, self.checkpoint)
        sides = {"PyTorch": self.run_pytorch()} | {kind: self.run_mpc(kind) for kind in self.kinds}
        await asyncio.gather(*map(self.attempt, sides, sides.values()), self.drop_checkpoint())

    async def attempt(self, side: str, work: Awaitable[None]) -> None:
        try:
            await work
        except (RuntimeError, OSError) as error:
            self.passed = False
            self.machine.say(self.name, side, f"failed: {error}")
        self.has_read[side].set()

    async def drop_checkpoint(self) -> None:
        for event in self.has_read.values():
            await event.wait()
        await asyncio.to_thread(self.checkpoint.unlink)

    def side(self, side: str, file: Path, logits: str) -> contextlib.AbstractAsyncContextManager[Process]:
        arguments = [side, self.name, self.device, file, self.folder / f"{logits}.npy"]
        return self.machine.process(sys.executable, "-m", "peer.decode_sides", *arguments)

    async def run_pytorch(self) -> None:
        async with self.side("pytorch", self.checkpoint, "expected") as process:
            await read_until(process, b"checked")
            self.has_read["PyTorch"].set()
            if self.given.peer:
                tell(process)
                self.ms["PyTorch"] = (await self.machine.time_side(process))["ms"]
                self.machine.say(self.name, "PyTorch", f"{self.ms['PyTorch']:.3f} ms")

    async def compile(self, kind: str, plan: Path) -> None:
        """The first plan's check of `auto` serves the others, and takes much of the GPU's memory."""
        if kind != self.kinds[0] and self.given.precision == "auto" and "+precision=" not in kind:
            await self.has_read[self.kinds[0]].wait()
        settings = dataclasses.asdict(self.sizes) | {"eps": EPS, "rope_theta": ROPE_THETA}
        settings |= {"batch": self.batch, "seq": self.given.seq, "capacity": CAPACITY}
        flags = [f"--set={name}={str(value).lower()}" for name, value in settings.items()]
        flags += [f"--weights={self.checkpoint}", f"--precision={self.given.precision}"]
        flags += ["--target=host"] if self.given.cpu else [f"--tune={self.given.tune}"]
        weights, *further = kind.split("+")
        flags = [
            flag for flag in flags if not any(flag.startswith(f"--{each.split('=')[0]}=") for each in further)
        ]
        flags += ([] if weights == WIDE else [f"--quantize={weights}"]) + [f"--{flag}" for flag in further]
        start = time.monotonic()
        async with self.machine.process(
            _native.compiler(), ROOT / "models/llama.net", *flags, "-o", plan
        ) as mpc:
            memory = await peak_memory(mpc)
        self.has_read[kind].set()
        seconds, size = time.monotonic() - start, plan.stat().st_size / 2**30
        self.machine.say(
            self.name, kind, f"compiled {size:.2f} GiB in {seconds:.0f} s, with {memory:.2f} GiB"
        )

    async def run_mpc(self, kind: str) -> None:
        plan = self.folder / f"{kind}.plan"
        await self.compile(kind, plan)
        async with self.side("mpc", plan, kind) as process:
            figures = await self.machine.time_side(process)
        self.ms[kind] = figures["ms"]
        text = "{ms:.3f} ms, {fallbacks} fallbacks, loaded in {load:.1f} s".format_map(figures)
        self.machine.say(self.name, kind, text)
        if not self.given.profile:
            await asyncio.to_thread(plan.unlink)
        await self.has_read["PyTorch"].wait()
        error = relative_error(*(np.load(self.folder / f"{name}.npy") for name in (kind, "expected")))
        self.passed &= weights_of(kind) != WIDE or error <= TOLERANCE[self.given.precision]
        self.machine.say(self.name, kind, f"error {error:.1e}")

    async def profile(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for kind in (kind for kind in self.kinds if kind in self.ms):
            command = [
                _native.compiler(),
                "bench",
                self.folder / f"{kind}.plan",
                "--entry=decode",
                "--profile",
                "--seconds=0.1",
            ]
            with (path := folder / f"{self.name}-{kind}.json").open("w") as file:
                async with self.machine.process(*command, "--json", output=file.fileno()) as process:
                    self.machine.say(self.name, kind, "no profile" if await process.wait() else str(path))


def choose_folder(rows: list[Row]) -> str | None:
    """Memory, if it has room, since a plan is flushed to its disk."""
    needed = sum(
        row.sizes.weight_bytes * (1 + sum(WEIGHTS[weights_of(kind)] for kind in row.kinds)) for row in rows
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    fits = os.access("/dev/shm", os.W_OK) and needed < min(shutil.disk_usage("/dev/shm").free, memory / 2)
    return "/dev/shm" if fits else None


def summarise(rows: list[Row]) -> bool:
    """Whether the speed-ups are as large as they should be."""
    speed_ups = []
    for row in rows:
        for side in (side for side in row.ms if side != WIDE and WIDE in row.ms):
            if side == "PyTorch":
                speed_ups.append(row.ms[side] / row.ms[WIDE])
                print(f"{row.name:18}{speed_ups[-1]:.2f}x as fast as PyTorch")
            else:
                print(f"{row.name:18}{row.ms[WIDE] / row.ms[side]:.2f}x as fast with {side} as with 16 bits")
    if not speed_ups:
        return True
    mean = statistics.geometric_mean(speed_ups)
    print(f"{'geometric mean':18}{mean:.2f}x", flush=True)
    return min(speed_ups) >= LEAST and (mean >= LEAST_MEAN or len(speed_ups) < len(ROWS))


async def measure(chosen: dict[str, list[str]], given: argparse.Namespace) -> bool:
    machine, task = Machine(), asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    rows = [Row(name, kinds, given, machine) for name, kinds in chosen.items()]
    with tempfile.TemporaryDirectory(prefix="mpc-decode-", dir=given.folder or choose_folder(rows)) as folder:
        await asyncio.gather(*(row.run(Path(folder, row.name)) for row in rows))
        fast = summarise(rows)
        for row in rows if given.profile else []:
            await row.profile(given.profile)
    return all(row.passed for row in rows) and (fast or given.cpu)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="WORD[:WEIGHTS[+FLAG],...]",
        help=f"only the rows whose names hold the word, with weights of these kinds: {', '.join(WEIGHTS)}",
    )
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="time mpc alone")
    parser.add_argument("--tune", default="fast", choices=["off", "fast", "full"])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp16", "bf16"])
    parser.add_argument("--seq", type=int, default=32, help="the tokens of `prefill`, which is not timed")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="at the end, time each launch too")
    parser.add_argument("--folder", help="for the checkpoints and the plans")
    parser.add_argument("--cpu", action="store_true", help="rehearse on a tiny model; the times mean nothing")
    given = parser.parse_args()
    known = REHEARSAL if given.cpu else ROWS
    chosen: dict[str, list[str]] = {}
    for word, _, listed in (choice.partition(":") for choice in given.rows or [""]):
        names, kinds = [name for name in known if word in name], (listed or WIDE).split(",")
        if not names or not set(map(weights_of, kinds)) <= WEIGHTS.keys():
            parser.error(f"the rows are {', '.join(known)}, and the weights {', '.join(WEIGHTS)}")
        chosen |= {name: list(dict.fromkeys(chosen.get(name, []) + kinds)) for name in names}
    try:
        return int(not asyncio.run(measure(chosen, given)))
    except asyncio.CancelledError:
        return 1


if __name__ == "__main__":
    sys.exit(main())
