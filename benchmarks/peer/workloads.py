"""Workloads, named MODEL-bBATCH[-SIZE].STEP: resnet18-b1-32.infer is one 32×32 image through ResNet-18."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

STANDARD = [
    "resnet18-b1-32.infer",
    "vgg16-b16.infer",
    "resnet152-b16.infer",
    "densenet121-b16.infer",
    "vit-base-b50.infer",
    "xlmr-base-b32.infer",
    "linear-b64.train",
    "resnet18-b64.train",
    "vgg16-b16.train",
    "resnet152-b16.train",
    "densenet121-b16.train",
    "vit-base-b50.train",
    "xlmr-base-b32.train",
]

GROUPS = {
    "infer": [name for name in STANDARD if name.endswith("infer")],
    "train": [name for name in STANDARD if name.endswith("train")],
    "modules-infer": [
        "timm:mobilenetv3_large_100-b32.infer",
        "timm:efficientnet_b0-b32.infer",
        "timm:convnext_tiny-b32.infer",
        "timm:swin_tiny_patch4_window7_224-b32.infer",
        "timm:resnext50_32x4d-b32.infer",
        "vae-decoder-b1.infer",
        "torchvision:r3d_18-b8.infer",
        "whisper-small-b4.infer",
        "minilm-l6-b64.infer",
        "llama-1b-b1-2048.infer",
    ],
    "modules-train": [
        "gpt2-124m-b16-1024.train",
        "smollm2-135m-b8-1024.train",
        "timm:convnext_tiny-b64.train",
        "timm:efficientnet_b0-b64.train",
    ],
}

# What modules.py builds: these models, and LIBRARY:NAME.
MODULES = ("vae_decoder", "whisper_small", "minilm_l6", "llama_1b", "smollm2_135m", "gpt2_124m")
LIBRARIES = ("timm", "torchvision", "transformers")

# What SIZE sets for each model in models/ that has a twin, and its default.
BUNDLED: dict[str, tuple[str, int] | None] = {
    "linear": None,
    "resnet18": ("size", 224),
    "resnet50": ("size", 224),
    "resnet152": ("size", 224),
    "vgg16": ("size", 224),
    "densenet121": ("size", 224),
    "vit_base": ("size", 224),
    "xlmr_base": ("seq", 128),
    "autoencoder": ("size", 32),
}


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    settings: dict[str, int]
    step: str

    @property
    def is_bundled(self) -> bool:
        return self.model in BUNDLED

    @property
    def source(self) -> Path:
        return ROOT / "models" / f"{self.model}.net"

    @property
    def trains(self) -> bool:
        return self.step == "train"

    @property
    def flags(self) -> list[str]:
        """What mpc needs beside the source."""
        if not self.is_bundled:
            return ["--train", "--loss", "cross_entropy", "--optimizer", "adamw"] if self.trains else []
        settings = [word for name, value in self.settings.items() for word in ("--set", f"{name}={value}")]
        return [*settings, "--train"] if self.trains else settings


def select(words: list[str]) -> list[Workload]:
    """A word is a workload or one of GROUPS. No word stands for the standard workloads."""
    return [parse(name) for word in words or STANDARD for name in GROUPS.get(word, [word])]


def parse(name: str) -> Workload:
    match = re.fullmatch(r"(.+?)-b([1-9]\d*)(?:-([1-9]\d*))?\.(infer|train)", name)
    if not match:
        raise ValueError(f"'{name}' is not MODEL-bBATCH[-SIZE].infer or .train, as in {STANDARD[0]}")
    model, batch, size, step = match.groups()
    settings = {"batch": int(batch)}
    model = model if ":" in model else model.replace("-", "_")
    if model in MODULES or model.startswith(tuple(f"{library}:" for library in LIBRARIES)):
        return Workload(name, model, settings | ({"size": int(size)} if size else {}), step)
    if model not in BUNDLED:
        known = [each.replace("_", "-") for each in (*BUNDLED, *MODULES)]
        raise ValueError(f"'{name}': the models are {', '.join(known)}, {':NAME, '.join(LIBRARIES)}:NAME")
    if sized := BUNDLED[model]:
        settings[sized[0]] = int(size or sized[1])
    elif size:
        raise ValueError(f"'{name}': {model} has no size")
    return Workload(name, model, settings, step)
