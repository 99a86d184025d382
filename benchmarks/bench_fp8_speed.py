#!/usr/bin/env python3
"""Times FP8 against FP16 on four models from models/. The weights are random, so nothing is downloaded.

The plans compile side by side, and each is then timed alone.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
BINARY = os.environ.get("MPC", ROOT / "build" / "mpc")
PRECISIONS = ("fp16", "fp8")

# An eighth of Llama-3.2-1B's layers and of its vocabulary, so that each keeps its share of the time.
LLAMA = "depth=2 vocabulary=16032 width=2048 hidden=8192 heads=32 kv_heads=8 tied=true seq=2048 capacity=2048"
# The file, its settings, and those of a rehearsal.
ROWS = {
    "vit-base-b50": ("vit_base", "batch=50", "batch=1 depth=1 size=32"),
    "xlmr-base-b32": ("xlmr_base", "batch=32 vocabulary=4096", "batch=1 depth=1 seq=8 vocabulary=64"),
    "llama-1b-prefill": ("llama", LLAMA, "depth=1 vocabulary=64 seq=40 capacity=40"),
    "resnet50-b128": ("resnet50", "batch=128", "batch=1 size=32 depths=[1,1,1,1]"),
}


def command(*arguments: str | Path) -> str:
    result = subprocess.run([BINARY, *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"mpc {' '.join(map(str, arguments))}\n{result.stderr[-2500:]}")
    return result.stdout


def compile_plan(name: str, precision: str, folder: Path, options: argparse.Namespace) -> Path:
    model, settings, rehearsal = ROWS[name]
    words = [word for each in (rehearsal if options.cpu else settings).split() for word in ("--set", each)]
    words += ["--target", "host"] if options.cpu else ["--tune", options.tune]
    plan = folder / f"{name}-{precision}.plan"
    if model == "resnet50" and precision == "fp8":  # only with a sample are its convolutions' inputs centred
        shape = (1, 3, 32, 32) if options.cpu else (128, 3, 224, 224)
        np.save(folder / "x.npy", np.random.default_rng(0).standard_normal(shape, np.float32))
        words += ["--input", f"x={folder / 'x.npy'}"]
    command(ROOT / "models" / f"{model}.net", *words, "--precision", precision, "-o", plan)
    return plan


def print_row(name: str, plans: list[Path], options: argparse.Namespace) -> None:
    seconds = "0.001" if options.cpu else "0.5"
    half, narrow = (
        json.loads(command("bench", plan, "--json", "--no-eager", "--seconds", seconds)) for plan in plans
    )
    line = f"{name:18}{half['compiled_ms']:10.3f}{narrow['compiled_ms']:10.3f}"
    line += f"{half['compiled_ms'] / narrow['compiled_ms']:9.2f}x{half['launches']:7} /{narrow['launches']:4}"
    print(line, flush=True)
    for plan in plans if options.profiles else []:
        options.profiles.mkdir(parents=True, exist_ok=True)
        (options.profiles / f"{plan.stem}.txt").write_text(command("explain", plan, "--seconds", seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose names hold one of these")
    parser.add_argument("--tune", default="fast", choices=["off", "fast", "full"])
    parser.add_argument("--profiles", type=Path, metavar="DIR", help="write each plan's `mpc explain` there")
    parser.add_argument("--cpu", action="store_true", help="rehearse on tiny models; the times mean nothing")
    options = parser.parse_args()
    names = [name for name in ROWS if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"no such row; there are {', '.join(ROWS)}")
    status = 0
    with tempfile.TemporaryDirectory(prefix="mpc-fp8-") as folder:
        with ThreadPoolExecutor() as pool:
            plans = {
                key: pool.submit(compile_plan, *key, Path(folder), options)
                for key in itertools.product(names, PRECISIONS)
            }
        print(f"{'':18}{'FP16, ms':>10}{'FP8, ms':>10}{'speed-up':>10}{'launches':>13}")
        for name in names:
            try:
                print_row(name, [plans[name, precision].result() for precision in PRECISIONS], options)
            except RuntimeError as error:
                print(f"{name}: {error}", file=sys.stderr)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
