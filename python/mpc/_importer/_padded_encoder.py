"""nn.TransformerEncoder as it runs, and not as it is traced.

At inference it packs its rows into a nested tensor, which leaves zeros at the padded positions. Under a trace
it computes those positions like any other, so a mean over all of them would differ.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_forward = nn.TransformerEncoder.forward


def _may_pack(encoder: Any, src: Any) -> bool:
    first = encoder.layers[0]
    is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and src.dim() == 3
        and not (first.training or is_differentiated or torch.is_autocast_enabled())
    )


def _as_if_packed(encoder: Any, src: Any, padding: Any, is_causal: bool | None) -> Any:
    """With `mask_check` it packs only a batch whose padding is all at the ends. Without, each row
    keeps as many of its first positions as are not padded."""
    padded = padding != 0
    if getattr(encoder, "mask_check", True):
        dropped = padded & ~(padded[:, :-1] & ~padded[:, 1:]).any()
        padding = padding.masked_fill(dropped, -math.inf) if padding.is_floating_point() else padding
    else:
        dropped = padding = torch.arange(src.shape[1], device=src.device) >= (~padded).sum(1, keepdim=True)
    with encoder.layers[-1].register_forward_hook(lambda _, __, y: y.masked_fill(dropped[..., None], 0)):
        return _forward(encoder, src, None, padding, is_causal)


@contextlib.contextmanager
def packing_encoders() -> Iterator[None]:
    """For this thread. A subclass's `super().forward` is covered too."""
    thread, before = threading.get_ident(), nn.TransformerEncoder.forward

    def forward(
        self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Any:
        has_only_padding = mask is None and src_key_padding_mask is not None
        if threading.get_ident() == thread and has_only_padding and _may_pack(self, src):
            return _as_if_packed(self, src, src_key_padding_mask, is_causal)
        return before(self, src, mask, src_key_padding_mask, is_causal)

    nn.TransformerEncoder.forward = forward
    try:
        yield
    finally:
        nn.TransformerEncoder.forward = before
