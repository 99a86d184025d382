#!/usr/bin/env python3
"""Times one plan for ranges of sizes against a plan for each of some seeded shapes, and compares results."""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import mpc
from peer import modules
from peer.accuracy import TOLERANCE, relative_error
from peer.mpc_side import add_binary_option

ROUNDS = 3
ALLOWED_SLOWDOWN = 0.15
ALLOWED_COMPILE_RATIO = 6
MINILM_RANGES = ["batch=1..64", "seq=1..512"]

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


def export_minilm(path: Path, layers: int, ranges: Ranges) -> list[str]:
    """A model of MiniLM's configuration with random weights. Returns the arguments that name it."""
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=layers, intermediate_size=1536)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    axes = {i: torch.export.Dim(name, min=1, max=ranges[name][-1]) for i, name in enumerate(["batch", "seq"])}
    inputs = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3, dtype=torch.int64)
    module = modules.FirstResult(model, ["input_ids", "attention_mask"])
    mpc.export(module, inputs, path, dynamic_shapes=((axes, axes),))
    return [str(path), f"--weights={path.with_suffix('.safetensors')}"]


@dataclass
class Compiler:
    binary: Path
    model: list[str]  # the file, and the options for every plan of it
    folder: Path

    def compile(self, name: str, flags: list[str], cache: str) -> tuple[float, str]:
        """The seconds and the summary."""
        start = time.monotonic()
        command = [str(self.binary), *self.model, *flags, "-o", str(self.folder / name)]
        environment = os.environ | {"MPC_CACHE_DIR": str(self.folder / cache)}
        summary = subprocess.check_output(command, text=True, env=environment)
        return time.monotonic() - start, summary

    def compile_exact(self, points: list[Sizes], jobs: int, seconds: float) -> list[tuple[Sizes, Path]]:
        """Side by side. None starts after so many seconds."""
        deadline = time.monotonic() + seconds

        def compile_one(index: int) -> bool:
            if time.monotonic() > deadline:
                return False
            self.compile(f"{index}.plan", flags_of(points[index]), "exact.cache")
            return True

        with ThreadPoolExecutor(jobs) as pool:
            done = list(pool.map(compile_one, range(len(points))))
        return [(sizes, self.folder / f"{i}.plan") for i, sizes in enumerate(points) if done[i]]


def random_inputs(plan: mpc.Plan) -> list[torch.Tensor]:
    """Integers are 1, and now and then 0, which serves as an index and as a mask."""
    rng, inputs = np.random.default_rng(0), []
    for info in plan.inputs:
        values = rng.standard_normal(info.shape)
        if np.dtype(info.dtype).kind != "f":
            values = (values < 1) | (np.arange(info.shape[-1]) == 0)
        inputs.append(torch.from_numpy(values.astype(info.dtype)).to(plan.device))
    return inputs


def milliseconds(plan: mpc.Plan, inputs: list[torch.Tensor], calls: int) -> float:
    wait = torch.cuda.synchronize if inputs[0].is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        plan(*inputs)
    wait()
    return 1e3 * (time.perf_counter() - start) / calls


def compare_at(ranged: mpc.Plan, exact: mpc.Plan, calls: int) -> tuple[float, float, float]:
    """The two plans' times, which they take in turns, and the largest difference of their outputs."""
    inputs = random_inputs(exact)
    results = [plan(*inputs) for plan in (ranged, exact)]
    outputs = [each if isinstance(each, tuple) else [each] for each in results]
    error = max(relative_error(a.cpu().numpy(), b.cpu().numpy()) for a, b in zip(*outputs, strict=True))
    times = [milliseconds(plan, inputs, calls) for plan in [ranged, exact] * ROUNDS]
    if ranged.fallback_runs or exact.fallback_runs:
        sys.exit("a run fell back to FP32, so its time says nothing")
    return statistics.median(times[::2]), statistics.median(times[1::2]), error


def compare(compiler: Compiler, options: argparse.Namespace) -> bool:
    ranges = parse_ranges(" ".join(options.range))
    largest = flags_of({name: each[-1] for name, each in ranges.items()})
    one_s, _ = compiler.compile("largest.plan", largest, "largest.cache")
    flags = [f"--set={each}" for each in options.range] + [f"--buckets={n}" for n in options.buckets]
    ranges_s, summary = compiler.compile("ranges.plan", flags, "ranges.cache")
    buckets = [parse_ranges(line) for line in re.findall(r"^ +shape +(.*?): ", summary, re.MULTILINE)]
    buckets = buckets or [ranges]
    print(f"{len(buckets)} buckets compile in {ranges_s:.1f} s, and the largest shape in {one_s:.1f} s")
    rng = np.random.default_rng(options.seed)
    points = [{name: int(rng.choice(each)) for name, each in ranges.items()} for _ in range(options.shapes)]
    print(f"capacity: {statistics.geometric_mean(padding(buckets, each) for each in points):.2f}x the sizes")
    if options.estimate:
        return True
    plans = compiler.compile_exact(points, options.jobs, options.time_limit)
    ranged, ratios, errors = mpc.load(compiler.folder / "ranges.plan"), [], []
    for sizes, path in plans:
        ranged_ms, exact_ms, error = compare_at(ranged, mpc.load(path), options.calls)
        ratios.append(ranged_ms / exact_ms)
        errors.append(error)
        times = f"{ranged_ms:9.4f} ms {exact_ms:9.4f} ms {ratios[-1]:6.2f}x"
        print(f"{' '.join(flags_of(sizes)):40}{times}  differ by {error:.1e}", flush=True)
    slowdown = statistics.geometric_mean(ratios) - 1
    agree = all(error <= TOLERANCE["auto"] for error in errors)
    print(f"geometric mean over {len(plans)} of {len(points)} shapes: {slowdown:+.1%}")
    print(f"compile time: {ranges_s / one_s:.1f}x; results {'agree' if agree else 'DIFFER'}")
    is_fast = slowdown <= ALLOWED_SLOWDOWN and ranges_s <= ALLOWED_COMPILE_RATIO * one_s
    return agree and is_fast and len(plans) == len(points)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to mpc compile.")
    parser.add_argument("model", help="a file, or `minilm` for that configuration with random weights")
    parser.add_argument("--range", action="append", metavar="NAME=LEAST..MOST")
    parser.add_argument("--layers", type=int, default=6, metavar="N", help="of `minilm`")
    parser.add_argument("--buckets", nargs=1, default=[], metavar="N")
    parser.add_argument("--shapes", type=int, default=50, metavar="N")
    parser.add_argument("--calls", type=int, default=30, metavar="N", help="in one timing")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="seconds to start exact plans in")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--estimate", action="store_true", help="only compile, and count the padding")
    add_binary_option(parser)
    options, others = parser.parse_known_args()
    if not options.range and options.model != "minilm":
        parser.error("a file needs --range")
    options.range = options.range or MINILM_RANGES
    with tempfile.TemporaryDirectory(prefix="mpc-ranges-") as name:
        folder, model = Path(name), [options.model]
        if options.model == "minilm":
            model = export_minilm(
                folder / "minilm.net", options.layers, parse_ranges(" ".join(options.range))
            )
        return int(not compare(Compiler(options.mpc, [*model, *others], folder), options))


if __name__ == "__main__":
    sys.exit(main())
