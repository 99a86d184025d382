#!/usr/bin/env python3
"""Times one token of models/llama.net against a cache of 1,024 positions, and PyTorch's best for the same."""

import argparse
import dataclasses
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from safetensors.torch import save_file

import mpc
from peer.accuracy import TOLERANCE, relative_error
from peer.llama import EPS, ROPE_THETA, Llama, Sizes

SOURCE = Path(__file__).resolve().parents[1] / "models" / "llama.net"
POSITIONS, BATCHES = 1024, 7
LEAST_MEAN, LEAST = 1.8, 1.35

LLAMA_1B = Sizes(128_256, 16, 2048, 8192, 32, 8, tied=True)
CASES = {
    "smollm2-135m-b1": (Sizes(49_152, 30, 576, 1536, 9, 3, tied=True), 1),
    "llama-3.2-1b-b1": (LLAMA_1B, 1),
    "llama-3.2-1b-b32": (LLAMA_1B, 32),
    "llama-3.1-8b-b1": (Sizes(128_256, 32, 4096, 14_336, 32, 8, tied=False), 1),
}
REHEARSAL = {"tiny-b2": (Sizes(64, 1, 32, 64, 2, 1, tied=True), 2)}


def milliseconds(step: Callable[[], object], rewind: Callable[[], object], tokens: int, device: str) -> float:
    """The median of some batches of steps. The first batch warms up."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = []
    for _ in range(1 + BATCHES):
        rewind()
        wait()
        start = time.perf_counter()
        for _ in range(tokens):
            step()
        wait()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[1:]) / tokens


def time_pytorch(model: Llama, ids: torch.Tensor, position: torch.Tensor, tokens: int) -> float:
    if not ids.is_cuda:
        return milliseconds(lambda: model(ids, position), lambda: None, tokens, "cpu")
    torch.compiler.reset()
    torch._inductor.config.coordinate_descent_tuning = True
    step = torch.compile(lambda: model(ids, position)[0], fullgraph=True)
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return milliseconds(graph.replay, lambda: None, tokens, "cuda")


def build_plan(model: Llama, batch: int, capacity: int, device: str, options: dict[str, str]) -> mpc.Plan:
    """With the module's weights and cache, but for the last position."""
    settings = dataclasses.asdict(model.sizes) | {"eps": EPS, "rope_theta": ROPE_THETA}
    with tempfile.TemporaryDirectory(prefix="mpc-decode-") as folder:
        save_file(model.checkpoint(), Path(folder, "model.safetensors"))
        settings |= {"batch": batch, "seq": 32, "capacity": capacity}
        plan = mpc.compile(SOURCE, weights=folder, set=settings, device=device, **options)
    for i, layer in enumerate(model.layers):
        for name in ("keys", "values"):
            cache = torch.nn.functional.pad(getattr(layer, name), (0, 0, 0, capacity - POSITIONS))
            plan.write_state(f"model.layers.{i}.self_attn.{name}", cache)
    plan.write_state("length", POSITIONS - 1)
    return plan


def time_plan(plan: mpc.Plan, ids: torch.Tensor, tokens: int, device: str) -> float:
    """The cache has 1,024 positions on average. Each token stays on the GPU, and is the next input."""
    api, context, token = plan._api, plan._context.select(b"decode"), ids.clone()
    api.mpc_set_input(context, b"input_ids", token.data_ptr(), token.nbytes)
    api.mpc_set_output(context, b"next_ids", token.data_ptr(), token.nbytes)
    api.mpc_set_output(context, b"logits", None, 0)
    first = POSITIONS - tokens // 2
    result = milliseconds(
        lambda: api.mpc_enqueue(context, None), lambda: plan.write_state("length", first), tokens, device
    )
    api.mpc_wait(context)
    return result


def compare(name: str, sizes: Sizes, batch: int, device: str, options: dict[str, str]) -> tuple[float, bool]:
    """The speed-up, and whether the logits are within the bound of the module's in FP32."""
    torch.manual_seed(0)
    tokens = 128 if device == "cuda" else 2
    with torch.device(device):
        model = Llama(sizes, batch, POSITIONS).bfloat16()
        ids, position = torch.randint(sizes.vocabulary, (batch, 1)), torch.tensor([POSITIONS - 1])
    plan = build_plan(model, batch, POSITIONS + 64, device, options)
    expected = model.float()(ids, position)[1].cpu().numpy()
    error = relative_error(plan.entries["decode"](ids.cpu().numpy())[1], expected)
    ours, theirs = time_plan(plan, ids, tokens, device), time_pytorch(model.bfloat16(), ids, position, tokens)
    print(
        f"{name:20}{ours:10.3f}{theirs:10.3f}{theirs / ours:9.2f}x{error:10.1e}{plan.fallback_runs:11}",
        flush=True,
    )
    return theirs / ours, error <= TOLERANCE["auto"] or "quantize" in options


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--tune", default="fast", choices=["off", "fast", "full"])
    parser.add_argument("--quantize", help="as for mpc; the error is then only printed")
    parser.add_argument("--cpu", action="store_true", help="rehearse on a tiny model; the times mean nothing")
    given = parser.parse_args()
    device, cases = ("cpu", REHEARSAL) if given.cpu else ("cuda", CASES)
    options = {"tune": given.tune} | ({"quantize": given.quantize} if given.quantize else {})
    names = [name for name in cases if any(word in name for word in given.words or [""])]
    if not names:
        parser.error(f"no such case; there are {', '.join(cases)}")
    print(f"{'':20}{'mpc, ms':>10}{'PyTorch':>10}{'speed-up':>10}{'error':>10}{'fallbacks':>11}")
    with torch.no_grad():
        speed_ups, accurate = zip(
            *(compare(name, *cases[name], device, options) for name in names), strict=True
        )
    mean = float(np.exp(np.log(speed_ups).mean()))
    print(f"{'geometric mean':40}{mean:9.2f}x")
    return int(not all(accurate) or (not given.cpu and (mean < LEAST_MEAN or min(speed_ups) < LEAST)))


if __name__ == "__main__":
    sys.exit(main())
