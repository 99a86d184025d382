"""One workload's process for bench_modules.py: python -m peer.module_sides WORKLOAD FOLDER DEVICE SIDE,...

It compiles its sides, says so, and waits for a line on stdin. It then has the machine to itself, and adds a
line of JSON for each side to the job's `sides`. A side that fails leaves its traceback in the log.
"""

import copy
import json
import os
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._functorch.config
import torch._inductor.config
from safetensors.torch import save_file

import mpc
from mpc._native import compiler, compiler_environment
from mpc._timing import time_batches
from peer import modules, torch_training, twins, workloads
from peer.accuracy import relative_error
from peer.job import Job
from peer.torch_side import PausingInductor, wait_for_word

Figures = dict[str, float]
Measure = Callable[[], Figures]

WARM_UP_STEPS = 3
PLAN_SECONDS = 0.35


class Sides:
    """Each public method compiles one side, and returns the function that measures it."""

    def __init__(self, workload: workloads.Workload, job: Job, device: str) -> None:
        self._workload, self._job, self._device = workload, job, device
        self._twin = modules.build(workload, device)
        self._twin.module.to(device).train(workload.trains).requires_grad_(workload.trains)
        self._inputs = twins.converted(self._twin.inputs, device, torch.float32)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            run = twins.loss if workload.trains else twins.logits
            self._expected = run(copy.deepcopy(self._twin.module), self._inputs).cpu().numpy()
        torch.cuda.empty_cache()  # the other processes share the GPU
        self._options: dict[str, Any] = {"target": "host"} if device == "cpu" else {}
        self._module_plan: mpc.Plan | None = None
        self._firsts: dict[mpc.Plan, Any] = {}

    def net(self) -> Measure:
        """The bundled model's plan."""
        path, workload = self._job.folder / "net.plan", self._workload
        state = self._twin.module.state_dict()
        save_file({key: value.contiguous() for key, value in state.items()}, self._job.weights)
        options = {"weights": self._job.weights, "set": workload.settings, "train": workload.trains}
        plan = mpc.compile(workload.source, self._inputs, output=path, **options, **self._options)
        return lambda: self._bench(plan, path)

    def module(self) -> Measure:
        """The twin's plan."""
        plan = self._compile_module()
        return lambda: self._bench(plan, self._job.folder / "module.plan")

    def call(self) -> Measure:
        """The same plan, called from Python."""
        plan = self._compile_module()
        return lambda: self._time(self._step_of(plan), self._first_of(plan))

    def backend(self) -> Measure:
        step = self._loop("mpc")
        first = step().clone()
        for _ in range(WARM_UP_STEPS):
            step()
        return lambda: self._time(step, first)

    def inductor(self) -> Measure:
        """In reduce-overhead mode. It waits for its turn between compiling and its first run."""
        torch._inductor.config.triton.cudagraphs = self._device == "cuda"
        torch._functorch.config.force_non_lazy_backward_lowering = True
        step = self._loop(PausingInductor(self._job))
        first = step().clone()
        for _ in range(WARM_UP_STEPS):
            step()
        return lambda: self._time(step, first)

    def compile(self) -> Measure:
        """The seconds that the process's first mpc.compile takes, with empty caches."""

        def measure() -> Figures:
            start = time.perf_counter()
            plan = self._compile_module()
            return {"s": time.perf_counter() - start, "error": self._error(self._first_of(plan))}

        return measure

    def _compile_module(self) -> mpc.Plan:
        if self._module_plan is None:
            module, options = self._twin.module, dict(self._options)
            if self._workload.trains:
                options |= {"optimizer": torch_training.make_optimizer(self._workload.model, module)}
                options |= {"loss": twins.criterion}
            inputs = tuple(self._values())
            self._module_plan = mpc.compile(
                module, inputs, output=self._job.folder / "module.plan", **options
            )
        return self._module_plan

    @staticmethod
    def _arguments(inputs: twins.Tensors) -> list[torch.Tensor]:
        return [x for name, x in inputs.items() if name != "target"]

    def _target(self) -> torch.Tensor:
        return self._inputs["target" if "target" in self._inputs else "x"]

    def _values(self) -> list[torch.Tensor]:
        """A plan's inputs. A bundled model that is to reproduce its input does without the last."""
        return self._arguments(self._inputs) + ([self._target()] if self._workload.trains else [])

    def _step_of(self, plan: mpc.Plan) -> Callable[[], Any]:
        run, values = plan.step if self._workload.trains else plan, self._values()[: len(plan.inputs)]
        return lambda: run(*values)

    def _first_of(self, plan: mpc.Plan) -> Any:
        """Two sides share a plan, and only its first step has the expected loss."""
        if plan not in self._firsts:
            self._firsts[plan] = self._step_of(plan)()
        return self._firsts[plan]

    def _loop(self, backend: Any) -> Callable[[], torch.Tensor]:
        """A user's loop, which is the same for every backend."""
        torch.backends.cudnn.benchmark = True
        module = copy.deepcopy(self._twin.module)
        compiled = torch.compile(module, backend=backend)
        if not self._workload.trains:
            torch.set_grad_enabled(False)
            return lambda: twins.logits(compiled, self._inputs)
        twins.place(module, self._device, torch.float32)
        arguments, target = self._arguments(twins.channels_last(self._inputs)), self._target()
        optimizer = torch_training.make_optimizer(self._workload.model, module, fused=True)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            with torch.autocast(self._device, torch.bfloat16):
                loss = twins.criterion(compiled(*arguments), target)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def _error(self, first: Any) -> float:
        """Of the output or the first loss, against PyTorch in strict FP32 with other dropout masks."""
        return relative_error(torch.as_tensor(first).float().cpu().numpy(), self._expected)

    def _time(self, step: Callable[[], object], first: Any) -> Figures:
        error = self._error(first)
        return {"ms": statistics.median(time_batches(step, self._device)), "error": error}

    def _bench(self, plan: mpc.Plan, path: Path) -> Figures:
        """By `mpc bench`, so that Python's share of a short run hides no difference between two plans."""
        command: list[str | Path] = [compiler(), "bench", path, "--json", f"--seconds={PLAN_SECONDS}"]
        for index, (info, value) in enumerate(zip(plan.inputs, self._values(), strict=False)):
            np.save(self._job.folder / f"{index}.npy", value.cpu().numpy())
            command.append(f"--input={info.name}={self._job.folder / f'{index}.npy'}")
        # The lock on the GPU is in the cache's folder, and a paused compiler may hold that of the others.
        environment = compiler_environment() | {"MPC_CACHE_DIR": str(self._job.folder / "bench-cache")}
        result = json.loads(subprocess.check_output(command, env=environment))
        error = self._error(self._first_of(plan))
        return {"ms": result["compiled_ms"], "launches": result["launches"], "error": error}


def attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception:
        traceback.print_exc()
        return None


def main() -> None:
    name, folder, device, chosen = sys.argv[1:]
    job = Job(Path(folder))
    warnings.filterwarnings("error", ".*mpc.*PyTorch")  # a graph that is left to PyTorch is not mpc's time
    sides = Sides(workloads.parse(name), job, device)
    measures = {side: attempt(getattr(sides, side)) for side in chosen.split(",")}
    if not job.compiled.exists():
        job.compiled.touch()
        wait_for_word()
    for side, measure in measures.items():
        if figures := measure and attempt(measure):
            with job.sides.open("a") as lines:
                print(json.dumps({"side": side, **figures}), file=lines)
    os._exit(0)  # PyTorch takes seconds to wind down, and the benchmark ends its compile workers


if __name__ == "__main__":
    main()
