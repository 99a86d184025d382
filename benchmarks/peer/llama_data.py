"""What both sides of decoding start from: a Llama's sizes, and its random weights, cache and tokens."""

import functools
import json
import math
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

EPS, ROPE_THETA, POSITIONS = 1e-5, 500_000.0, 1024
RUN = 1 << 22  # elements that are copied at a time


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    depth: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    tied: bool

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights, under transformers' names."""
        width, kv_width = self.width, self.kv_heads * self.head_size
        shapes = {"model.embed_tokens": (self.vocabulary, width), "model.norm": (width,)}
        shapes |= {} if self.tied else {"lm_head": (self.vocabulary, width)}
        layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)} | {
            f"self_attn.{part}_proj": (kv_width if part in "kv" else width, width) for part in "qkvo"
        }
        layer |= {f"mlp.{part}_proj": (self.hidden, width) for part in ("gate", "up")}
        layer |= {"mlp.down_proj": (width, self.hidden)}
        shapes |= {f"model.layers.{i}.{name}": layer[name] for i in range(self.depth) for name in layer}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    @property
    def weight_bytes(self) -> int:
        return 2 * sum(map(math.prod, self.shapes().values()))


LLAMA_1B = Sizes(128_256, 16, 2048, 8192, 32, 8, tied=True)
ROWS = {
    "smollm2-135m-b1": (Sizes(49_152, 30, 576, 1536, 9, 3, tied=True), 1),
    "llama-3.2-1b-b1": (LLAMA_1B, 1),
    "llama-3.2-1b-b32": (LLAMA_1B, 32),
    "llama-3.1-8b-b1": (Sizes(128_256, 32, 4096, 14_336, 32, 8, tied=False), 1),
}
REHEARSAL = {"tiny-b2": (Sizes(64, 1, 64, 64, 2, 1, tied=True), 2)}


def as_bfloat16(values: NDArray[np.floating]) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


@functools.cache
def pool(depth: int) -> NDArray[np.uint16]:
    """As nn.Linear starts."""
    return as_bfloat16((2 * np.random.default_rng(depth).random(2 * RUN, np.float32) - 1) / math.sqrt(depth))


def write_checkpoint(sizes: Sizes, path: Path) -> None:
    """A matrix is made of runs from random places in a pool, since drawing each weight is slow."""
    header, runs, end, random = {}, [], 0, np.random.default_rng(0)
    for name, shape in sizes.shapes().items():
        count = math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * count]}
        for done in range(0, count, RUN):
            values = pool(shape[1])[random.integers(RUN) :] if shape[1:] else as_bfloat16(np.ones(count))
            runs.append((values[: min(RUN, count - done)], end + 2 * done))
        end += 2 * count
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(4) as threads:
        start = file.write(struct.pack("<Q", len(text)) + text)
        if sum(threads.map(lambda run: os.pwrite(file.fileno(), run[0], start + run[1]), runs)) != end:
            raise OSError(f"no room for {path}")


def first_values(sizes: Sizes, batch: int) -> tuple[NDArray[np.int64], dict[str, NDArray[np.float32]]]:
    """The tokens, and what every layer's cache holds. Both kinds of 16-bit float hold that exactly."""
    random, shape = np.random.default_rng(1), (batch, sizes.kv_heads, POSITIONS, sizes.head_size)
    cache = {name: random.integers(-128, 128, shape, np.int8) / np.float32(64) for name in ("keys", "values")}
    return random.integers(sizes.vocabulary, size=(batch, 1)), cache
