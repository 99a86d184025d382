"""torch.export replaces a weight only where its module holds it. One that is reached in another way, as
through `decayed = list(model.parameters())` in a loss, would become a constant."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _weights(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        return iter(())
    return itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )


class _Replacing(torch.overrides.TorchFunctionMode):
    def __init__(self, traced: dict[int, Any]) -> None:
        super().__init__()
        self._traced = traced

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        given = arguments, keywords or {}
        if any(id(each) in self._traced for each in pytree.tree_leaves(given)):
            given = pytree.tree_map(lambda each: self._traced.get(id(each), each), given)
        return function(*given[0], **given[1])


def following_references(model: Any) -> Callable[[Any], Any]:
    """Call it before the trace. Within that, its result takes the model and gives a context for a call."""
    real = dict(_weights(model))
    return lambda traced: _Replacing({id(real[name]): x for name, x in _weights(traced) if name in real})
