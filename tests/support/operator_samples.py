"""PyTorch's own samples of its operators (OpInfo), and variants of them, as calls with their results."""

import functools
import random
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

EDGES = [torch.nan, torch.inf, -torch.inf, -0.0, 0, 1e-8, -1e-8, 0.5, -0.5, 1, -1, 2.5, -3, 3, 6]
EDGES += [30, -30, 100, -100]
# PyTorch leaves open which of equal elements they choose, so they get no variants with ties.
UNSTABLE = {"sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian", "masked.median"}
# These get no NaN or infinity. It is no integer and unsorts a list, and PyTorch's kernels differ in whether
# a tap with a weight of 0 reads one, and in whether a mean or a product of sums with one is NaN. Its FFTs
# skip some products with 0, which depend on the length. Its eigenvalue solver crashes on one.
FINITE = re.compile(
    "byte|char|short|int|long|.*(upsample|interpolate).*(linear|cubic).*"
    "|native_layer_norm|(var|std)_mean.*|nn.functional.(bilinear|embedding_bag)|searchsorted"
    "|stft|fft.(hfft|irfft)[2n]|linalg.eig(vals)?"
)
# PyTorch's own tests expect its gradient to be wrong.
WRONG_GRADIENT = {"as_strided_scatter"}


@functools.cache
def operators() -> dict[str, Any]:
    """Those that PyTorch has in FP32 on the CPU, or else in integers, by name."""
    with mock.patch("torch.backends.disable_global_flags"):  # other tests set them
        from torch.testing._internal.common_methods_invocations import op_db

    found = {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}
    return {name: op for name, op in sorted(found.items()) if main_type(op)}


def main_type(op: Any) -> Any:
    return next((each for each in (torch.float32, torch.int64) if op.supports_dtype(each, "cpu")), None)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@dataclass
class Case:
    label: str
    function: Callable[..., Any]
    arguments: Any  # (positional, keywords)
    results: list[torch.Tensor]
    slopes: dict[int, torch.Tensor]  # the loss's gradient, by the number of the result
    gradients: dict[int, torch.Tensor]  # by the number of the input

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in(self.arguments)

    def __call__(self, inputs: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        positional, keywords = pytree.tree_map_only(torch.Tensor, lambda _: next(inputs), self.arguments)
        return tensors_in(self.function(*positional, **keywords))

    @functools.cached_property
    def in_float64(self) -> "Case":
        """For the samples on which FP32 is too coarse for PyTorch itself."""
        wide = pytree.tree_map_only(
            torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, self.arguments
        )
        twin = Case(self.label, self.function, wide, [], self.slopes, {})
        try:
            twin.results = twin(x.clone() for x in twin.inputs)
        except RuntimeError:
            return self
        _differentiate(twin)
        return twin

    def __str__(self) -> str:
        short = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], self.arguments)
        return f"{self.label} {short}"


def _whole(x: torch.Tensor) -> torch.Tensor:
    """Small whole numbers, which meet the kinks and have many ties."""
    return (x / 2).round() if x.is_floating_point() else x


def _spoilt(x: torch.Tensor) -> torch.Tensor:
    """With a NaN or an infinity in one place."""
    x = x.clone(memory_format=torch.contiguous_format)
    if x.is_floating_point() and x.numel():
        x.view(-1)[random.randrange(x.numel())] = random.choice(EDGES[:3])
    return x


def _edge_arguments(op: Any) -> Iterator[Any]:
    """For elementwise operators: special values, and operands of different types."""
    kind, edges = type(op).__name__, torch.tensor(EDGES)
    whole, flags = torch.tensor([-7, -1, 2, 5]), torch.tensor([True, False, True, False])
    if kind == "UnaryUfuncInfo":
        keywords = op.sample_kwargs("cpu", torch.float32, edges)[0]
        yield from (([x], keywords) for x in (edges, whole.to(torch.int8), *edges[3:5], edges[7:15]))
    if kind == "BinaryUfuncInfo":
        pairs = [(edges[:, None], edges), (edges[7:15, None], edges[7:15]), (edges[4:5], edges[4:15])]
        pairs += [(whole, edges[9:13]), (whole[:, None], whole.int()), (flags, flags[:, None]), (whole, 0.75)]
        pairs += [(whole.to(torch.int8), whole[3]), (flags, 3), (edges, 0), (edges, -2)]
        yield from (([a, b], {}) for a, b in pairs)


def _arguments(op: Any, most: int | None) -> Iterator[tuple[str, Any]]:
    def drawn(dtype: Any, count: int | None) -> list[Any]:
        samples = op.sample_inputs("cpu", dtype) if op.supports_dtype(dtype, "cpu") else []
        found = [([each.input, *each.args], each.kwargs) for each in samples]
        found = [each for each in found if all(x.layout == torch.strided for x in tensors_in(each))]
        return found if count is None or count >= len(found) else random.sample(found, count)

    few = 4 if most is None else 1 + most // 8
    samples = drawn(main_type(op), most)
    yield from (("sample", each) for each in samples)
    filled = [each for each in samples if any(x.numel() > 1 for x in tensors_in(each[0][0]))]
    for change in [] if op.name in UNSTABLE else [_whole, _spoilt]:
        for (first, *rest), keywords in random.sample(filled, min(few, len(filled))):
            yield change.__name__[1:], ([pytree.tree_map_only(torch.Tensor, change, first), *rest], keywords)
    for dtype in [] if op.name in UNSTABLE else [torch.int32, torch.bool]:
        yield from ((str(dtype)[6:], each) for each in drawn(dtype, few // 2))
    yield from (("edges", each) for each in _edge_arguments(op))


def _has_slope(y: torch.Tensor) -> bool:
    """Through 16 bits PyTorch rounds the gradient too, which mpc need not."""
    return y.requires_grad and y.numel() > 0 and y.element_size() >= 4


def _differentiate(case: Case) -> None:
    """Only where all is finite, since mpc stops a training step that is not."""
    inputs = [
        x.detach().clone().requires_grad_(x.is_floating_point() and x.element_size() >= 4)
        for x in case.inputs
    ]
    for attempt in (inputs, inputs[:1] + case.inputs[1:]):  # some operands, such as statistics, take none
        try:
            results = case(iter([x.clone() for x in attempt]))
            slopes = case.slopes or {i: torch.randn(y.shape) for i, y in enumerate(results) if _has_slope(y)}
            loss = sum((results[i] * slope).sum() for i, slope in slopes.items())
            leaves = {i: x for i, x in enumerate(attempt) if x.requires_grad and x.numel()}
            found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        except (RuntimeError, TypeError, ValueError):
            continue
        found = [x.to_dense() for x in found]
        if all(x.isfinite().all() for x in (loss, *found, *inputs)):
            case.slopes, case.gradients = slopes, dict(zip(leaves, found, strict=True))
        return


def _plain(op: Any) -> Callable[..., Any]:
    """OpInfo wraps random operators in a function that seeds them, which cannot be traced."""
    from torch.testing._internal import common_methods_invocations as module

    def call(*arguments: Any, **keywords: Any) -> Any:
        with mock.patch.object(module, "wrapper_set_seed", lambda f, *rest, **named: f(*rest, **named)):
            return op(*arguments, **keywords)

    return call


def case_of(label: str, function: Callable[..., Any], arguments: Any, gradients: bool = True) -> Case | None:
    """None for a call that PyTorch refuses, or that draws random numbers."""
    arguments = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
    case, state = Case(label, function, arguments, [], {}, {}), torch.get_rng_state()
    try:
        case.results = case(x.clone() for x in case.inputs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    if not case.results or not torch.equal(state, torch.get_rng_state()):
        return None
    if gradients:
        _differentiate(case)
    return case


def cases_of(name: str, most: int | None = None) -> list[Case]:
    """From all of the operator's samples, or from a seeded choice of them."""
    op, only_finite = operators()[name], FINITE.fullmatch(name)
    gradients = op.supports_autograd and name not in WRONG_GRADIENT

    def suits(x: torch.Tensor) -> bool:
        return not only_finite or bool(x.isfinite().all())

    random.seed(0)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        drawn = [(label, each) for label, each in _arguments(op, most) if all(map(suits, tensors_in(each)))]
        return [case for label, each in drawn if (case := case_of(label, _plain(op), each, gradients))]
