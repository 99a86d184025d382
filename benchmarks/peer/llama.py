"""PyTorch's side of decoding: merged projections, a static cache, and an argmax at the end."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor, nn

from peer.llama_data import EPS, POSITIONS, ROPE_THETA, Sizes


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, batch: int, positions: int) -> None:
        super().__init__()
        self.size = sizes.head_size
        self.parts = [n * self.size for n in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(sizes.width, EPS) for _ in range(2))
        self.qkv = nn.Linear(sizes.width, sum(self.parts), bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.gate_up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)
        self.keys, self.values = (
            nn.Buffer(torch.empty(batch, sizes.kv_heads, positions, self.size)) for _ in range(2)
        )

    def forward(self, x: Tensor, position: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        parts = self.qkv(self.input_layernorm(x)).split(self.parts, -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        self.keys[:, :, position], self.values[:, :, position] = rotate(k, angles), v
        y = nn.functional.scaled_dot_product_attention(
            rotate(q, angles), self.keys, self.values, mask, enable_gqa=True
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.post_attention_layernorm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)

    def checkpoint(self) -> dict[str, Tensor]:
        names = [f"self_attn.{part}_proj" for part in "qkvo"] + [
            f"mlp.{part}_proj" for part in ("gate", "up", "down")
        ]
        weights = [
            *self.qkv.weight.split(self.parts),
            self.out.weight,
            *self.gate_up.weight.chunk(2),
            self.down.weight,
        ]
        norms = {name: getattr(self, name).weight for name in ("input_layernorm", "post_attention_layernorm")}
        return dict(zip(names, weights, strict=True)) | norms


class Llama(nn.Module):
    def __init__(self, sizes: Sizes, batch: int, positions: int) -> None:
        super().__init__()
        self.sizes, self.positions = sizes, positions
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers: Any = nn.ModuleList(Layer(sizes, batch, positions) for _ in range(sizes.depth))
        self.norm = nn.RMSNorm(sizes.width, EPS)
        self.lm_head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        if sizes.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        size = self.sizes.head_size
        frequencies = ROPE_THETA ** (torch.arange(0, size, 2, device=ids.device) / -size)
        angles, mask = (
            position * frequencies.repeat(2),
            torch.arange(self.positions, device=ids.device) <= position,
        )
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, position, angles, mask.view(1, 1, 1, -1))
        logits = self.lm_head(self.norm(x[:, 0]))
        return logits.argmax(-1, keepdim=True), logits

    def checkpoint(self) -> dict[str, Tensor]:
        """Under transformers' names."""
        weights = {"model.embed_tokens": self.embed_tokens.weight, "model.norm": self.norm.weight}
        weights |= {} if self.sizes.tied else {"lm_head": self.lm_head.weight}
        for i, layer in enumerate(self.layers):
            weights |= {f"model.layers.{i}.{name}": weight for name, weight in layer.checkpoint().items()}
        return {f"{name}.weight": weight for name, weight in weights.items()}

    def exact_logits(self, ids: Tensor, position: Tensor) -> Tensor:
        """In FP32, which each part takes only while it runs."""

        def widen(part: nn.Module, *_: object) -> None:
            part.float()

        def narrow(part: nn.Module, *_: object) -> None:
            part.bfloat16()

        parts = [self.embed_tokens, *self.layers, self.norm, self.lm_head]
        hooks = [part.register_forward_pre_hook(widen) for part in parts]
        hooks += [part.register_forward_hook(narrow) for part in parts]
        logits: Tensor = self(ids, position)[1]
        for hook in hooks:
            hook.remove()
        return logits


def load_llama(
    sizes: Sizes, batch: int, path: str, cache: dict[str, NDArray[np.float32]], device: str
) -> Llama:
    """In BF16, with the same cache in every layer."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        model = Llama(sizes, batch, POSITIONS)
    torch.set_default_dtype(torch.float32)
    with safe_open(path, "pt") as file:
        for name, weight in model.checkpoint().items():
            weight.copy_(file.get_tensor(name))
    for name, values in cache.items():
        on_device = torch.from_numpy(values).to(device)
        for layer in model.layers:
            getattr(layer, name).copy_(on_device)
    return model
