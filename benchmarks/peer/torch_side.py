"""One workload's PyTorch process: python -m peer.torch_side WORKLOAD FOLDER DEVICE data|peer|profiled

It writes the weights, inputs and expected output. As a peer it then waits for a line on stdin, compiles, and
waits for another before the first run, because that is when cuDNN and Triton time their candidates: on a busy
GPU they would choose badly, and mpc would be compared with less than PyTorch's best.
"""

import collections
import gc
import os
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo
import torch._inductor.config
from safetensors.torch import save_file

import mpc
from mpc._timing import synchronize, time_batches
from peer import losses, modules, torch_training, twins, workloads
from peer.accuracy import relative_error
from peer.job import Job, Measurement

Step = Callable[[], torch.Tensor]

# cudnn.benchmark in each attempt after the first; False takes cuDNN's own first choices.
RETRIES = {"infer": (True, True, False), "train": (True,)}


def export(workload: workloads.Workload, twin: twins.Twin, job: Job, device: str) -> list[str]:
    """Returns the names that the file gives to the module's inputs."""
    module = twin.module.train(workload.trains).requires_grad_(workload.trains)
    inputs = tuple(x.to(device) for name, x in twin.inputs.items() if name != "target")
    start = time.perf_counter()
    mpc.export(module, inputs, job.model)
    job.export_seconds.write_text(str(time.perf_counter() - start))
    module.eval().requires_grad_(False)
    return re.findall(r"^input (\w+)", job.model.read_text(), re.MULTILINE)


def write_data(workload: workloads.Workload, twin: twins.Twin, job: Job, device: str) -> None:
    names = list(twin.inputs)
    if workload.is_bundled:
        save_file({key: value.contiguous() for key, value in twin.module.state_dict().items()}, job.weights)
    else:
        exported = export(workload, twin, job, device)
        names[: len(exported)] = exported
    job.inputs.mkdir()
    for name, value in zip(names, twin.inputs.values(), strict=True):
        np.save(job.inputs / f"{name}.npy", value.numpy())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if workload.trains:
            expected = torch_training.expected_losses(workload.model, twin, device)
        else:
            inputs = twins.converted(twin.inputs, device, torch.float32)
            expected = twins.logits(twin.module.to(device), inputs)
    gc.collect()  # the FP32 copies must not count as the peer's memory
    torch.cuda.empty_cache()  # the other workloads share the GPU
    np.save(job.expected, expected.cpu().numpy())


def wait_for_word() -> None:
    if not sys.stdin.readline():
        sys.exit("the benchmark has gone")


class PausingInductor:
    """torch.compile's default backend, which stops between compiling and running."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.graphs = 0
        self.waited_s = 0.0

    def __call__(self, graph: Any, example_inputs: Any) -> Any:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)
        self.graphs += 1
        if self.graphs == 1:
            self.job.compiled.touch()
            start = time.perf_counter()
            wait_for_word()
            self.waited_s = time.perf_counter() - start
        return compiled


def inference_step(twin: twins.Twin, device: str, backend: PausingInductor) -> Step:
    torch._inductor.config.freezing = True
    torch.set_grad_enabled(False)
    module = twins.place(twin.module, device, torch.float16)
    inputs = twins.channels_last(twins.converted(twin.inputs, device, torch.float16))
    compiled = torch.compile(module, backend=backend, dynamic=False)
    return lambda: twins.logits(compiled, inputs)


class CapturedStep:
    """The whole step as one CUDA graph."""

    def __init__(self, step: Step) -> None:
        self.step = step  # owns the tensors that the graph reads
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.output = step()

    def __call__(self) -> torch.Tensor:
        self.graph.replay()
        return self.output


class Attempts:
    """The step, captured several times over.

    cudnn.benchmark times each candidate once, so for small convolutions its choice is partly luck: ResNet-152
    has differed by a fifth between runs. PyTorch remembers the choices for each thread, so a new thread draws
    again without compiling again.
    """

    def __init__(self, step: Step, device: str) -> None:
        self.step, self.device = step, device
        self.timed: list[tuple[float, Step]] = []
        self.threads: list[ThreadPoolExecutor] = []  # kept, with the library plans that they own
        self._attempt(torch.is_grad_enabled())

    def retry(self, benchmark: bool) -> None:
        torch.backends.cudnn.benchmark = benchmark
        self.threads.append(ThreadPoolExecutor(1))
        if error := self.threads[-1].submit(self._attempt, torch.is_grad_enabled()).exception():
            traceback.print_exception(error)

    def fastest(self) -> Step:
        return min(self.timed, key=lambda attempt: attempt[0])[1]

    def _attempt(self, grad_enabled: bool) -> None:
        torch.set_grad_enabled(grad_enabled)
        synchronize(self.device)  # gives a new thread the CUDA context
        step = CapturedStep(self.step) if self.device == "cuda" else self.step
        self.timed.append((time_batches(step, self.device, 1)[0], step))


def count_launches(step: Step, job: Job) -> int | None:
    """Also writes where the time goes."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.time_range.elapsed_us())
    rows = sorted(times.items(), key=lambda row: -sum(row[1]))
    job.profile.write_text("".join(f"{sum(us):9.1f} us {len(us):4} x {name[:150]}\n" for name, us in rows))
    return sum(map(len, times.values())) or None


def versions(on_gpu: bool) -> str:
    cudnn = f" with cuDNN {torch.backends.cudnn.version()}"
    return f"PyTorch {torch.__version__}{cudnn if on_gpu else ''}"


def measure(workload: workloads.Workload, twin: twins.Twin, job: Job, device: str, profiled: bool) -> None:
    on_gpu = device == "cuda"
    torch.backends.cudnn.benchmark = True
    backend = PausingInductor(job)
    if workload.trains:
        step = torch_training.training_step(workload.model, twin, device, backend)
    else:
        step = inference_step(twin, device, backend)

    start = time.perf_counter()
    first = step()
    synchronize(device)
    compile_s = time.perf_counter() - start - backend.waited_s
    if not backend.graphs:
        sys.exit("torch.compile compiled nothing")
    first_losses = (
        [first.item(), *(step().item() for _ in range(losses.STEPS - 1))] if workload.trains else []
    )
    del first

    attempts = Attempts(step, device)
    device_bytes = torch.cuda.max_memory_allocated() if on_gpu else None
    torch._dynamo.config.error_on_recompile = True
    for benchmark in RETRIES[workload.step]:
        attempts.retry(benchmark)
    step = attempts.fastest()
    times = time_batches(step, device)
    expected = np.load(job.expected)
    if workload.trains:
        error = losses.first_error(first_losses, expected)
    else:
        error = relative_error(step().float().cpu().numpy(), expected)
    measurement = Measurement(
        median_ms=statistics.median(times),
        min_ms=min(times),
        max_ms=max(times),
        compile_s=compile_s,
        error=error,
        losses=first_losses,
        device=torch.cuda.get_device_name() if on_gpu else "CPU",
        versions=versions(on_gpu),
        device_bytes=device_bytes,
        details={"graphs": backend.graphs, "attempts_ms": [ms for ms, _ in attempts.timed]},
    )
    job.save_peer(measurement)  # the profiler does not work everywhere
    if on_gpu and profiled:
        measurement.launches = count_launches(step, job)
        job.save_peer(measurement)


def main() -> None:
    name, folder, device, role = sys.argv[1:]
    workload, job = workloads.parse(name), Job(Path(folder))
    twin = modules.build(workload, device)
    write_data(workload, twin, job, device)
    if role != "data":
        wait_for_word()
        measure(workload, twin, job, device, role == "profiled")
    os._exit(0)  # PyTorch takes seconds to wind down, and the benchmark ends its compile workers


if __name__ == "__main__":
    main()
