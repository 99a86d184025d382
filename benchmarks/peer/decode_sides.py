"""One side of one row of bench_decode.py, in a process of its own: SIDE ROW DEVICE FILE LOGITS.

It saves one token's logits, prints "ready", and waits for a line. Then it prints its figures as JSON.
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from peer.llama_data import POSITIONS, REHEARSAL, ROWS, Sizes, first_values

BATCHES, TOKENS = 5, {"cuda": 64, "cpu": 2}
CAPACITY = POSITIONS + 64
Action = Callable[[], object]


def milliseconds(step: Action, rewind: Action, wait: Action, tokens: int) -> float:
    """The median of some batches of steps, once the machine is quiet. The first batch warms up."""
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit()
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


def run_mpc(sizes: Sizes, batch: int, device: str, path: str, logits: str) -> dict[str, float]:
    """The cache has 1,024 positions on average. Each token stays on the GPU, and is the next input."""
    import mpc

    start = time.perf_counter()
    plan = mpc.load(path, device=device)
    load = time.perf_counter() - start
    ids, cache = first_values(sizes, batch)
    for name, values in cache.items():
        padded = np.pad(values, [(0, 0), (0, 0), (0, CAPACITY - POSITIONS), (0, 0)])
        for state in (f"model.layers.{i}.self_attn.{name}" for i in range(sizes.depth)):
            padded = padded.astype(plan.states[state].dtype, copy=False)
            plan.write_state(state, padded)
    plan.write_state("length", POSITIONS - 1)
    np.save(logits, plan.entries["decode"](ids)[1])

    api, context, token = plan._api, plan._context.select(b"decode"), ctypes.c_void_p()
    api.mpc_input_buffer(context, b"input_ids", ctypes.byref(token))
    api.mpc_set_input(context, b"input_ids", token, ids.nbytes)
    api.mpc_set_output(context, b"next_ids", token, ids.nbytes)
    api.mpc_set_output(context, b"logits", None, 0)
    result = milliseconds(
        lambda: api.mpc_enqueue(context, None),
        lambda: plan.write_state("length", POSITIONS - TOKENS[device] // 2),
        lambda: api.mpc_wait(context),
        TOKENS[device],
    )
    return {"ms": result, "load": load, "fallbacks": plan.fallback_runs}


def run_pytorch(sizes: Sizes, batch: int, device: str, path: str, logits: str) -> dict[str, float]:
    """Its logits are those of FP32. It prints "checked" once it has saved them, and compiles after a line."""
    import torch
    import torch._inductor.config

    from peer.llama import load_llama

    torch.set_grad_enabled(False)
    tokens, cache = first_values(sizes, batch)
    model = load_llama(sizes, batch, path, cache, device)
    ids, position = torch.tensor(tokens, device=device), torch.tensor([POSITIONS - 1], device=device)
    np.save(logits, model.exact_logits(ids, position).cpu().numpy())
    print("checked", flush=True)
    if not sys.stdin.readline():
        sys.exit()
    if device == "cpu":
        return {"ms": milliseconds(lambda: model(ids, position), lambda: None, lambda: None, TOKENS[device])}
    torch.cuda.empty_cache()
    torch._inductor.config.coordinate_descent_tuning = True
    step = torch.compile(lambda: model(ids, position)[0], fullgraph=True)
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return {"ms": milliseconds(graph.replay, lambda: None, torch.cuda.synchronize, TOKENS[device])}


if __name__ == "__main__":
    side, row, *rest = sys.argv[1:]
    run = {"mpc": run_mpc, "pytorch": run_pytorch}[side]
    print(json.dumps(run(*(ROWS | REHEARSAL)[row], *rest)), flush=True)
