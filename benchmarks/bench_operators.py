#!/usr/bin/env python3
"""Times an LSTM, top-k and sort against PyTorch's, each side as one CUDA graph."""

import argparse
import copy
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

import mpc
from mpc._timing import time_batches
from peer.accuracy import TOLERANCE, relative_error

WIDTH, STEPS = 512, 128
BATCHES, BATCH_SECONDS = 3, 0.02


@dataclass
class Case:
    name: str
    shape: tuple[int, ...]
    outputs: str  # in the language
    function: Callable[[Any], Any]
    goal: float = 1.0  # the least speed-up
    module: Any = None


def lstm_case(batch: int) -> Case:
    torch.manual_seed(0)
    module = torch.nn.LSTM(WIDTH, WIDTH, 2, bidirectional=True).requires_grad_(False)
    outputs = f"lstm(x, {WIDTH}, 2, bidirectional = true)[:2]"
    return Case(f"lstm, batch {batch}", (STEPS, batch, WIDTH), outputs, module, 1.3, module)


def ordering_case(shape: tuple[int, ...], k: int | None = None) -> Case:
    if k is None:
        return Case(f"sort {list(shape)}", shape, "sort(x)", torch.sort)
    return Case(f"top {k} of {list(shape)}", shape, f"topk(x, {k})", functools.partial(torch.topk, k=k))


def all_cases() -> list[Case]:
    rows = [
        (8192, 64, 8),
        (256, 1000, 5),
        (64, 50257, 50),
        (1, 1 << 20, 100),
        (8, 200000, 2000),
        (256, 32000, 1000),
    ]
    sorts = [(16384, 32), (4096, 1024), (1, 8400), (32, 50257), (1, 1 << 19), (1, 1 << 20), (1, 1 << 24)]
    return [
        *map(lstm_case, (1, 32)),
        *(ordering_case(each[:2], each[2]) for each in rows),
        *map(ordering_case, sorts),
    ]


def build(case: Case, path: Path, device: str, tune: str) -> None:
    if path.exists():
        return
    source = path.with_suffix(".net")
    source.write_text(f"input x: f32{list(case.shape)}\na, b = {case.outputs}\noutput y = a\noutput z = b\n")
    weights = path.with_suffix(".safetensors") if case.module else None
    if weights:
        save_file(case.module.state_dict(), weights)
    mpc.compile(source, output=path, device=device, tune=tune, weights=weights)


def milliseconds(step: Callable[[], object], device: str) -> float:
    return statistics.median(time_batches(step, device, BATCHES, BATCH_SECONDS))


def time_pytorch(function: Callable[[Any], Any], x: Any) -> float:
    function(x)
    if not x.is_cuda:
        return milliseconds(lambda: function(x), "cpu")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(x)
    return milliseconds(graph.replay, "cuda")


def time_plan(plan: mpc.Plan, x: Any) -> float:
    """Like PyTorch's graph, the plan works on fixed buffers and copies nothing."""
    tensors, api, context = [x, *plan(x)], plan._api, plan._ready()
    if not x.is_cuda:
        return milliseconds(lambda: plan(x), "cpu")
    for info, tensor in zip([*plan.inputs, *plan.outputs], tensors, strict=True):
        api.mpc_lend_buffer(context, info.name.encode(), tensor.data_ptr(), tensor.nbytes)
    return milliseconds(lambda: api.mpc_enqueue(context, None), "cuda")


def compare(case: Case, path: Path, device: str) -> bool:
    """PyTorch's LSTM is timed in TF32 and FP16, and the better counts."""
    x = torch.randn(case.shape, device=device)
    sides = [(case.function, x)]
    if case.module:
        case.module.to(device)
        sides.append((copy.deepcopy(case.module).half(), x.half()))
    theirs = [time_pytorch(*side) for side in sides]
    plan = mpc.load(path, device=device)
    error = relative_error(*(np.asarray(y[0].cpu()) for y in (plan(x), case.function(x))))
    ours = time_plan(plan, x)
    print(
        f"{case.name:28}{1000 * ours:10.1f}{1000 * min(theirs):10.1f}{min(theirs) / ours:9.2f}x{error:10.1e}",
        flush=True,
    )
    return bool(min(theirs) / ours >= case.goal and error <= (TOLERANCE["auto"] if case.module else 0))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--plans", type=Path, help="keep the plans in this folder, and use those that it has")
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--tune", default="fast", choices=["off", "fast", "full"])
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU; the times mean nothing")
    options = parser.parse_args()
    device = "cpu" if options.cpu else "cuda"
    cases = [case for case in all_cases() if any(word in case.name for word in options.words or [""])]
    with tempfile.TemporaryDirectory(prefix="mpc-operators-") as temporary:
        folder = options.plans or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{case.name.replace(' ', '_')}.plan" for case in cases]
        with ThreadPoolExecutor() as pool:
            list(pool.map(functools.partial(build, device=device, tune=options.tune), cases, paths))
        if options.compile_only:
            return 0
        print(f"{'':28}{'mpc, us':>10}{'PyTorch':>10}{'speed-up':>10}{'error':>10}")
        passed = [compare(case, path, device) for case, path in zip(cases, paths, strict=True)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
