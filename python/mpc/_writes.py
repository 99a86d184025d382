"""The arguments that a Dynamo graph changes in place at inference, such as a KV cache.

The plan only reads them, and gives what changes. PyTorch writes that once the run has succeeded.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ._aliases import memory, value_of, written_memory
from ._context import Context
from ._importer import Translation
from ._layouts import memory_of
from ._runtime import LOAN_ALIGNMENT, encode

# A new loan records the CUDA graph again. There may be this many, and one more for so many runs.
_FIRST_LOANS, _RUNS_PER_LOAN = 4, 16
SHARED = "it writes to an input that shares its memory with another"


def written_arguments(graph: Any) -> list[int]:
    """Their positions."""
    written = set(map(written_memory, graph.graph.nodes)) - {None}
    placeholders = graph.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(placeholders) if memory(node) in written and value_of(node)._version]


def share_memory(written: Iterable[Any], arguments: Iterable[Any]) -> bool:
    """A plan takes its inputs for separate tensors, so a write to one must not show in another."""
    uses = Counter(memory_of(each) for each in arguments if isinstance(each, torch.Tensor))
    return any(uses[memory_of(each)] > 1 for each in written)


class Writes:
    """`positions` are those of the plan's inputs among the arguments."""

    def __init__(self, translation: Translation, positions: Sequence[int]) -> None:
        inputs = dict(zip(translation.inputs, positions, strict=True))
        outputs = {name: index for index, name in enumerate(translation.outputs)}
        self.positions = {name: inputs[name] for name in translation.written}
        self._wholes: dict[int, int] = {}
        self._patches: list[tuple[int, list[int | None], int]] = []
        self.patched = {name: inputs[name] for name, write in translation.written.items() if write.indices}
        self.n_results = translation.out_spec.num_leaves  # the outputs before those for the writes
        for name, (values, indices) in translation.written.items():
            if indices is None:
                self._wholes[inputs[name]] = outputs[values]
            else:
                self._patches.append(
                    (inputs[name], [outputs[x] if x else None for x in indices], outputs[values])
                )

    def apply(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
        for position, indices, values in self._patches:
            device = arguments[position].device
            places = [None if each is None else outputs[each].to(device) for each in indices]
            torch.ops.aten.index_put_.default(arguments[position], places, outputs[values].to(device))
        if self._wholes:
            torch._foreach_copy_(
                [arguments[i] for i in self._wholes], [outputs[i] for i in self._wholes.values()]
            )


class Loans:
    """Lets the plan read the arguments that stay in place from call to call, without copying them."""

    def __init__(self, context: Context, positions: Mapping[str, int]) -> None:
        self._context, self._positions = context, {encode(name): i for name, i in positions.items()}
        self._latest: list[int | None] = []
        self._lent: list[int | None] = [None] * len(positions)
        self._credit = _FIRST_LOANS * _RUNS_PER_LOAN

    def _address(self, tensor: Any) -> int | None:
        is_plain = (
            tensor.is_contiguous() and not tensor.is_neg() and str(tensor.device) == self._context.device
        )
        is_aligned = self._context.gpu is None or tensor.data_ptr() % LOAN_ALIGNMENT == 0
        return int(tensor.data_ptr()) if is_plain and is_aligned else None

    def refresh(self, arguments: Sequence[Any]) -> None:
        """Before each run, since a loan may be of memory that has been freed."""
        addresses = [self._address(arguments[position]) for position in self._positions.values()]
        latest, self._latest = self._latest or [None] * len(addresses), addresses
        self._credit = min(self._credit + 1, _FIRST_LOANS * _RUNS_PER_LOAN)
        steady = latest if self._credit >= _RUNS_PER_LOAN else self._lent
        wanted = [new if new == old else None for new, old in zip(addresses, steady, strict=True)]
        if wanted == self._lent:
            return
        self._credit -= _RUNS_PER_LOAN * any(wanted)
        for index, (name, position) in enumerate(self._positions.items()):
            self._context.api.mpc_lend_buffer(
                self._context.ready(), name, wanted[index], arguments[position].nbytes
            )
            self._lent[index] = wanted[index]
