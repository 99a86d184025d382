"""Times a module in each of PyTorch's ways and as a plan, in the form that `mpc bench --sides` reads.

Every side works on copies, and what it changes of PyTorch's settings is put back.
"""

import contextlib
import copy
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ._importer import opened
from ._plan import Plan
from ._timing import BATCH_SECONDS, BATCHES, synchronize, time_batches, time_queueing
from ._work import Work

Figures = dict[str, Any]
Step = Callable[[], Any]

FRAMEWORK = f"PyTorch {torch.__version__}"
# Inductor records its CUDA graphs in the second and third call.
_WARM_UP_STEPS = 3
_HOST_SECONDS = 0.035


def _copied(module: Any, optimizer: Any) -> tuple[Any, Any]:
    """The rates are 0: a step then does the same work, and thousands on one batch cannot diverge."""
    held = (value for part in module.modules() for value in vars(part).values())
    derived = {id(x): x.detach().clone() for x in held if isinstance(x, torch.Tensor) and not x.is_leaf}
    module, optimizer = copy.deepcopy((module, optimizer), derived)  # which refuses those, as of weight_norm
    for group in optimizer.param_groups if optimizer else ():
        group["lr"] = 0.0
    return module, optimizer


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """By the newer switches alone, since only they can always be read back."""
    with contextlib.ExitStack() as stack:
        for owner in (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            owner.fp32_precision = "tf32" if allowed else "ieee"
        yield


def _floats(result: Any) -> list[Any]:
    leaves = [torch.tensor(result)] if isinstance(result, float) else pytree.tree_leaves(opened(result))
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point())
    return [tensor.detach().to("cpu", torch.float64, copy=True).flatten() for tensor in tensors]


def _relative_error(actual: Any, expected: Any) -> float:
    """Over the expected values that are finite. NaN in their place counts as the largest float."""
    finite = expected.isfinite()
    distance = (actual[finite] - expected[finite]).norm() / (expected[finite].norm() or 1)
    return float(distance.nan_to_num(torch.finfo(torch.float32).max, torch.finfo(torch.float32).max))


class Sides:
    def __init__(self, work: Work, device: str, seconds: float | None) -> None:
        self._work, self._device = work, torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self._seconds = seconds or (BATCHES * BATCH_SECONDS if self._on_gpu else _HOST_SECONDS)
        self._narrow = torch.float16 if self._on_gpu and not work.optimizer else torch.bfloat16
        with self._isolated("fp32"):
            before = self._random_state()
            self._expected = _floats(self._step("fp32")())
            if not torch.equal(before, self._random_state()):  # each side draws its own dropout masks
                self._expected = []

    def _random_state(self) -> Any:
        return torch.cuda.get_rng_state(self._device) if self._on_gpu else torch.get_rng_state()

    @contextlib.contextmanager
    def _isolated(self, way: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self._device] if self._on_gpu else []))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._work.optimizer is not None))
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if way in ("fp32", "tf32"):
                stack.enter_context(_tf32(way == "tf32"))
            yield

    def _moved(self, values: Any) -> Any:
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().to(self._device, copy=True), opened(values)
        )

    def _step(self, way: str) -> Step:
        work = self._work
        module, optimizer = _copied(work.module, work.optimizer)
        module.to(self._device)
        arguments, keywords = self._moved((work.arguments, work.keywords))
        if optimizer:
            optimizer.load_state_dict(optimizer.state_dict())  # which moves the moments to their parameters
            trained = set(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))
            for parameter in set(module.parameters()) - trained:
                parameter.requires_grad_(False)
        else:
            module.eval()

        def forward() -> Any:
            return work.run(module, *arguments, **keywords)

        if way == "compile":
            torch._dynamo.reset_code(forward.__code__)  # earlier calls must not use up its recompiles
            forward = torch.compile(forward, mode="reduce-overhead" if self._on_gpu else None, dynamic=False)

        def step() -> Any:
            if optimizer:
                optimizer.zero_grad()
            with torch.autocast(self._device.type, self._narrow, enabled=way in ("autocast", "compile")):
                result = forward()
            if not optimizer:
                return result
            result.backward()
            optimizer.step()
            return result.detach()

        return step

    def _time(self, step: Step, first: Sequence[Any]) -> Figures:
        times = time_batches(step, self._device, batch_seconds=self._seconds / BATCHES)
        errors = map(_relative_error, first, self._expected)
        return {
            "ms": statistics.median(times),
            "min_ms": min(times),
            "max_ms": max(times),
            "unsynchronised_ms": statistics.median(time_queueing(step, self._device))
            if self._on_gpu
            else None,
            "relative_error": max(errors, default=None),
        }

    def _measure(self, way: str) -> Figures:
        gc.collect()  # the side before
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        held = torch.cuda.memory_allocated(self._device) if self._on_gpu else 0
        step, start = self._step(way), time.perf_counter()
        first = _floats(step())
        for _ in range(_WARM_UP_STEPS - 1):
            step()
        synchronize(self._device)
        return {
            "compile_s": time.perf_counter() - start if way == "compile" else None,
            "device_bytes": torch.cuda.max_memory_allocated(self._device) - held if self._on_gpu else None,
            **self._time(step, first),
        }

    def of_pytorch(self, way: str) -> Figures:
        """One that fails, as Inductor does without a C compiler, has an `error` in place of figures."""
        narrow = "FP16" if self._narrow == torch.float16 else "BF16"
        names = {"autocast": f"eager, autocast {narrow}", "compile": f"torch.compile, {narrow}"}
        name = names.get(way, f"eager, {way.upper()}")
        try:
            with self._isolated(way):
                return {"name": name, **self._measure(way)}
        except Exception as error:
            return {"name": name, "error": f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]}

    def of_plan(self, plan: Plan, compile_s: float) -> Figures:
        run, moved = plan.step if self._work.optimizer else plan, self._moved(self._work.tensors)
        if self._work.optimizer:
            plan.lr = 0
        return {
            "name": "mpc",
            "compile_s": compile_s,
            **self._time(lambda: run(*moved), _floats(run(*moved))),
        }
