"""Real checkpoints, from the Hugging Face hub or from $MPC_PRETRAINED/MODEL.safetensors."""

import os
import re
from pathlib import Path

import pytest

REPOSITORIES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "vit_base": "google/vit-base-patch16-224",
}
# Those that models/ has no file for.
MODULES = {"distilbert": "distilbert/distilbert-base-uncased"}

# From transformers' names for a ViT to timm's, applied in order.
VIT_RENAMES = {
    r"vit\.embeddings\.cls_token": "cls_token",
    r"vit\.embeddings\.position_embeddings": "pos_embed",
    r"vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"vit\.encoder\.layer": "blocks",
    r"vit\.layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"classifier": "head",
}


def checkpoint(model):
    """The file as published. Skips the test if it cannot be had."""
    if folder := os.environ.get("MPC_PRETRAINED"):
        path = Path(folder, f"{model}.safetensors").resolve()
        if not path.is_file():
            pytest.skip(f"{path} does not exist")
        return path
    from huggingface_hub import hf_hub_download

    repository = (REPOSITORIES | MODULES)[model]
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's client raises whatever its HTTP library does
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")


def vit_in_timm_names(state_dict):
    import torch

    renamed = {}
    for key, value in state_dict.items():
        for pattern, replacement in VIT_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def folder_of(repository, patterns=("*.json", "model.safetensors")):
    """Those files of a repository. Skips the test if they cannot be had."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")
