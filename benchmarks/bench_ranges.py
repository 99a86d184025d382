#!/usr/bin/env python3
"""Times one plan for ranges of sizes against a plan for each of some seeded shapes."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from peer.mpc_side import add_binary_option

ROUNDS = 3
ALLOWED_SLOWDOWN = 0.15
ALLOWED_COMPILE_RATIO = 6
DTYPES = {"f16": "float16", "f64": "float64", "i32": "int32", "i64": "int64", "u8": "uint8", "bool": "bool"}

Ranges = dict[str, range]
Sizes = dict[str, int]


def parse_ranges(text: str) -> Ranges:
    found = re.findall(r"([\w.]+)=(\d+)\.\.(\d+)(?::(\d+))?", text)
    return {name: range(int(least), int(most) + 1, int(step or 1)) for name, least, most, step in found}


def flags_of(sizes: Sizes) -> list[str]:
    return [f"--set={name}={size}" for name, size in sizes.items()]


def padding(buckets: list[Ranges], sizes: Sizes) -> float:
    """The product of the bucket's sizes, over that of the run's."""
    bucket = next(each for each in buckets if all(sizes[name] in each[name] for name in sizes))
    return math.prod(bucket[name][-1] / max(size, 1) for name, size in sizes.items())


@dataclass
class Bench:
    binary: Path
    model: list[str]  # the file, and the options for every plan of it
    folder: Path

    def mpc(self, *arguments: str | Path, cache: str = "cache") -> str:
        environment = os.environ | {"MPC_CACHE_DIR": str(self.folder / cache)}
        return subprocess.check_output([self.binary, *arguments], text=True, env=environment)

    def compile_cold(self, name: str, flags: list[str]) -> tuple[float, str]:
        """The seconds and the summary."""
        start = time.monotonic()
        summary = self.mpc(*self.model, *flags, "-o", self.folder / name, cache=name + ".cache")
        return time.monotonic() - start, summary

    def write_inputs(self, plan: Path) -> list[str]:
        """Integers are all 1, which serves as an index and as a mask."""
        flags: list[str] = []
        for tensor in json.loads(self.mpc("explain", plan, "--json", "--no-variants"))["inputs"]:
            dtype, path = np.dtype(DTYPES.get(tensor["dtype"], "float32")), self.folder / f"{len(flags)}.npy"
            values = np.random.default_rng(0).standard_normal(tensor["shape"])
            np.save(path, (values if dtype.kind == "f" else np.ones_like(values)).astype(dtype))
            flags.append(f"--input={tensor['name']}={path}")
        return flags

    def milliseconds(self, sizes: Sizes) -> tuple[float, float]:
        """Of the plan for the ranges, and of one for these sizes. They run in turns."""
        plans = [self.folder / "ranges.plan", self.folder / "exact.plan"]
        self.mpc(*self.model, *flags_of(sizes), "-o", plans[1])
        flags = [*self.write_inputs(plans[1]), "--json", "--no-eager"]
        times = [json.loads(self.mpc("bench", plan, *flags))["compiled_ms"] for plan in plans * ROUNDS]
        return statistics.median(times[::2]), statistics.median(times[1::2])


def compare(bench: Bench, options: argparse.Namespace) -> bool:
    ranges = parse_ranges(" ".join(options.range))
    one_s, _ = bench.compile_cold("largest.plan", flags_of({name: each[-1] for name, each in ranges.items()}))
    flags = [f"--set={each}" for each in options.range]
    ranges_s, summary = bench.compile_cold("ranges.plan", flags + [f"--buckets={n}" for n in options.buckets])
    buckets = [parse_ranges(line) for line in re.findall(r"^ +shape +(.*?): ", summary, re.MULTILINE)]
    print(f"{len(buckets)} buckets compile in {ranges_s:.1f} s, and the largest shape in {one_s:.1f} s")
    rng = np.random.default_rng(options.seed)
    points = [{name: int(rng.choice(each)) for name, each in ranges.items()} for _ in range(options.shapes)]
    print(f"padded sizes: {statistics.geometric_mean(padding(buckets, each) for each in points):.2f}x")
    if options.estimate:
        return True
    ratios = []
    for sizes in points:
        padded_ms, exact_ms = bench.milliseconds(sizes)
        ratios.append(padded_ms / exact_ms)
        print(f"{' '.join(flags_of(sizes)):56}{padded_ms:9.4f} ms {exact_ms:9.4f} ms {ratios[-1]:6.2f}x")
    slowdown = statistics.geometric_mean(ratios) - 1
    print(f"geometric mean: {slowdown:+.1%}")
    return slowdown <= ALLOWED_SLOWDOWN and ranges_s <= ALLOWED_COMPILE_RATIO * one_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to mpc compile.")
    parser.add_argument("model")
    parser.add_argument("--range", action="append", required=True, metavar="NAME=LEAST..MOST")
    parser.add_argument("--buckets", nargs=1, default=[], metavar="N")
    parser.add_argument("--shapes", type=int, default=50, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--estimate", action="store_true", help="only compile, and count the padding")
    add_binary_option(parser)
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="mpc-ranges-") as folder:
        return int(not compare(Bench(options.mpc, [options.model, *others], Path(folder)), options))


if __name__ == "__main__":
    sys.exit(main())
