#!/usr/bin/env python3
"""Times the plans of two builds of mpc against each other, on one GPU.

The builds share a tuning file, so a step that both have runs the same way.
The weights and inputs are random.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from peer import workloads
from peer.mpc_side import add_binary_option

COMPILES_AT_ONCE = 4  # they take turns on the GPU


def run(*command: str | Path) -> str:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, check=True
    ).stdout


def compile_plans(workload: workloads.Workload, builds: list[Path], folder: Path) -> list[Path]:
    plans = [folder / f"{workload.name}.{side}.plan" for side in range(len(builds))]
    for build, plan in zip(builds, plans, strict=True):
        run(build, workload.source, *workload.flags, "--tuning", folder / f"{workload.name}.json", "-o", plan)
    return plans


def time_plans(builds: list[Path], plans: list[Path], rounds: int) -> list[dict[str, Any]]:
    """Each side's `mpc bench` result, with its median time. The sides take turns to go first."""
    results: list[list[dict[str, Any]]] = [[], []]
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            results[side].append(
                json.loads(run(builds[side], "bench", plans[side], "--json", "--seconds", "0.3"))
            )
    return [each[0] | {"us": 1e3 * statistics.median(one["compiled_ms"] for one in each)} for each in results]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("earlier", type=Path, help="the binary to compare with")
    parser.add_argument("workloads", nargs="*", help="as for bench_peer.py, of the bundled models")
    parser.add_argument("--rounds", type=int, default=2)
    add_binary_option(parser)
    options = parser.parse_args()
    builds, chosen = [options.earlier, options.mpc], workloads.select(options.workloads)
    print("| Workload | Earlier, µs | Now, µs | Change | Launches | Memory, MiB | Plan, MiB |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    ratios = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(COMPILES_AT_ONCE) as pool:
        compiled = list(pool.map(lambda workload: compile_plans(workload, builds, Path(folder)), chosen))
        for workload, plans in zip(chosen, compiled, strict=True):
            earlier, now = sides = time_plans(builds, plans, options.rounds)
            ratios.append(now["us"] / earlier["us"])
            pairs = [
                " / ".join(str(side["launches"]) for side in sides),
                " / ".join(f"{side['device_bytes'] / 2**20:.0f}" for side in sides),
                " / ".join(f"{plan.stat().st_size / 2**20:.1f}" for plan in plans),
            ]
            cells = [
                workload.name,
                f"{earlier['us']:.1f}",
                f"{now['us']:.1f}",
                f"{ratios[-1] - 1:+.1%}",
                *pairs,
            ]
            print("|", " | ".join(cells), "|", flush=True)
    print(
        f"\nThe geometric mean changes by {statistics.geometric_mean(ratios) - 1:+.1%}, on {now['device']}."
    )


if __name__ == "__main__":
    main()
