#!/usr/bin/env python3
"""FP8's accuracy on pretrained models and real data, and on a GPU its speed against FP16.

The photographs are those that scikit-learn ships, and scikit-image if it is installed. The sentences are from
Python's own manual. The first batch sets the scales, and the others are measured, against PyTorch in FP32.
"""

import argparse
import functools
import importlib.util
import itertools
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import mpc
from mpc._timing import time_batches

PHOTOGRAPHS = {
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
    "skimage": [
        f"data/{name}.png" for name in ("astronaut", "chelsea", "coffee", "motorcycle_left", "camera")
    ]
    + ["data/rocket.jpg"],
}
TOKENS = 48
Batch = tuple[torch.Tensor, ...]


class Head(torch.nn.Module):
    """A model with the one result that is compared."""

    def __init__(self, model: torch.nn.Module, result: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.result = model, result

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.result(self.model(*inputs), *inputs)


def crops(count: int, mean: list[float], deviation: list[float]) -> Batch:
    """Seeded crops of at least half of each photograph in turn, half of them mirrored."""
    from torchvision.io import ImageReadMode, decode_image
    from torchvision.transforms import v2

    packages = {name: importlib.util.find_spec(name) for name in PHOTOGRAPHS}
    paths = [
        Path(str(spec.origin)).parent / file
        for name, spec in packages.items()
        if spec
        for file in PHOTOGRAPHS[name]
    ]
    images = [decode_image(str(path), ImageReadMode.RGB) for path in paths]
    crop = v2.Compose(
        [
            v2.RandomResizedCrop(224, (0.5, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean, deviation),
        ]
    )
    torch.manual_seed(0)
    return (torch.stack([crop(image) for image in itertools.islice(itertools.cycle(images), count)]),)


def resnet50(count: int) -> tuple[Head, Batch]:
    import timm

    model = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)
    return Head(model, lambda logits, _: logits), crops(count, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def vit_base(count: int) -> tuple[Head, Batch]:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Head(model, lambda output, _: output.logits), crops(count, [0.5] * 3, [0.5] * 3)


def mean_of_tokens(output: Any, _: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def minilm(count: int) -> tuple[Head, Batch]:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{60,220}\.", text)))[:count]
    tokens = AutoTokenizer.from_pretrained(name)(
        sentences, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
    )
    return Head(AutoModel.from_pretrained(name), mean_of_tokens), (
        tokens["input_ids"],
        tokens["attention_mask"],
    )


MODELS = {"resnet50": resnet50, "vit_base": vit_base, "minilm": minilm}


def measure(name: str, batch: int, n_batches: int, device: str, options: dict[str, Any]) -> None:
    module, inputs = MODELS[name](batch * (n_batches + 1))
    module.eval()
    sample, *batches = (
        rows for rows in zip(*(each.split(batch) for each in inputs), strict=True) if len(rows[0]) == batch
    )
    plan = mpc.compile(module, sample, precision="fp8", device=device, **options)
    with torch.no_grad():
        expected = torch.cat([module(*rows) for rows in batches])
    found = torch.cat([torch.as_tensor(plan(*rows)) for rows in batches])
    similarity = torch.cosine_similarity(found, expected)
    line = f"{name}: {len(found)} samples, error {(found - expected).norm() / expected.norm():.3f}"
    line += f", cosine similarity {similarity.mean():.4f} (least {similarity.min():.4f})"
    if name != "minilm":
        line += f", same top class for {int((found.argmax(1) == expected.argmax(1)).sum())}"
    print(f"{line}, {plan.fallback_runs} fallback runs", flush=True)
    if device != "cpu":
        rows = [each.to(device) for each in sample]
        half = mpc.compile(module, sample, precision="fp16", device=device)
        narrow_ms, half_ms = (
            statistics.median(time_batches(functools.partial(each, *rows), device)) for each in (plan, half)
        )
        print(f"  batch {batch}: FP8 {narrow_ms:.3f} ms, FP16 {half_ms:.3f} ms, {half_ms / narrow_ms:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--batches", type=int, default=8, help="that are measured")
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--disable", metavar="PASS", help="as for mpc")
    options = parser.parse_args()
    for name in options.models:
        measure(
            name,
            options.batch,
            options.batches,
            "cuda" if torch.cuda.is_available() else "cpu",
            {"tolerance": options.tolerance, "disable": options.disable},
        )


if __name__ == "__main__":
    main()
