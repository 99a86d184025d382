"""The PyTorch module that each file in models/ equals, with random weights that behave like trained ones."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Settings = Mapping[str, int]
Tensors = dict[str, torch.Tensor]

PADDING_TOKEN = 1
IGNORED_LABEL = -100
# The models whose train block fits `target` by mean squared error.
REGRESSIONS = ("linear", "resnet18")


@dataclass
class Twin:
    module: nn.Module
    inputs: Tensors  # by the model's input names, in the order that the module takes them


class Autoencoder(nn.Module):
    def __init__(self, size: int, width: int = 32, latent: int = 128) -> None:
        super().__init__()
        features = (2 * width, size // 4, size // 4)
        down = {"kernel_size": 3, "stride": 2, "padding": 1}
        up = down | {"output_padding": 1}
        self.encoder = _sequence(
            conv1=nn.Conv2d(3, width, **down),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(width, 2 * width, **down),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc=nn.Linear(math.prod(features), latent),
        )
        self.decoder = _sequence(
            fc=nn.Linear(latent, math.prod(features)),
            relu1=nn.ReLU(),
            unflatten=nn.Unflatten(1, features),
            deconv1=nn.ConvTranspose2d(2 * width, width, **up),
            relu2=nn.ReLU(),
            deconv2=nn.ConvTranspose2d(width, 3, **up),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.encoder(x))


def _sequence(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def logits(module: nn.Module, inputs: Tensors) -> torch.Tensor:
    result = module(*inputs.values())
    return result if isinstance(result, torch.Tensor) else result.logits


def targets(model: str, twin: Twin) -> Tensors:
    """The inputs that the model's train block adds."""
    if model == "autoencoder":
        return {}
    row = logits(twin.module, {name: x[:1] for name, x in twin.inputs.items()})
    shape = (len(next(iter(twin.inputs.values()))), *row.shape[1:])
    if model in REGRESSIONS:
        return {"target": torch.randn(shape)}
    labels = torch.randint(shape[-1], shape[:-1])
    mask = twin.inputs.get("attention_mask")
    return {"target": labels if mask is None else labels.where(mask.cpu() != 0, IGNORED_LABEL)}


def loss(module: nn.Module, inputs: Tensors) -> torch.Tensor:
    """Without a target, the model is to reproduce its input."""
    output = logits(module, {name: x for name, x in inputs.items() if name != "target"})
    return criterion(output, inputs["target" if "target" in inputs else "x"])


def criterion(result: Any, target: torch.Tensor) -> torch.Tensor:
    output = result if isinstance(result, torch.Tensor) else result.logits
    if target.is_floating_point():
        return nn.functional.mse_loss(output, target)
    return nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())


def channels_last(inputs: Tensors) -> Tensors:
    return {name: _channels_last(x) for name, x in inputs.items()}


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.to(memory_format=formats.get(x.dim(), torch.preserve_format))


def place(module: nn.Module, device: str, float_type: torch.dtype) -> nn.Module:
    """With channels last. Rotary frequencies stay in FP32, as transformers keeps them."""
    for name, x in [*module.to(device).named_parameters(), *module.named_buffers()]:
        if x.is_floating_point() and not name.endswith("inv_freq"):
            x.data = _channels_last(x.data.to(float_type))
    return module


def converted(inputs: Tensors, device: str, float_type: torch.dtype) -> Tensors:
    return {
        name: x.to(device, float_type if x.is_floating_point() else x.dtype) for name, x in inputs.items()
    }


def build(model: str, settings: Settings, seed: int = 0) -> Twin:
    """The twin of models/MODEL.net under the same --set values, in evaluation mode."""
    torch.manual_seed(seed)
    if model == "linear":
        twin = Twin(nn.Linear(1024, 512), {"x": torch.randn(settings["batch"], 1024)})
    elif model == "xlmr_base":
        twin = _xlmr(settings)
    else:
        twin = Twin(_image_module(model, settings), {"x": images(settings["batch"], settings["size"])})
    twin.module.eval().requires_grad_(False)
    _randomize(twin.module)
    return twin


def images(batch: int, size: int) -> torch.Tensor:
    """Coarse patches under noise. Noise alone pools to the same logits for every image."""
    return nn.functional.interpolate(torch.randn(batch, 3, 3, 3), size) + 0.5 * torch.randn(
        batch, 3, size, size
    )


def padding_mask(batch: int, length: int) -> torch.Tensor:
    """Each row has from half of its tokens to all of them."""
    return torch.arange(length) < torch.randint((length + 1) // 2, length + 1, (batch, 1))


def _image_module(model: str, settings: Settings) -> nn.Module:
    if model == "autoencoder":
        return Autoencoder(settings["size"])
    classes = settings.get("classes", 1000)
    if model == "vit_base":
        import timm

        return timm.create_model("deit_base_patch16_224", img_size=settings["size"], num_classes=classes)
    import torchvision

    return torchvision.models.get_model(model, num_classes=classes)


def _xlmr(settings: Settings) -> Twin:
    from transformers import XLMRobertaConfig, XLMRobertaForTokenClassification

    config = XLMRobertaConfig(
        vocab_size=settings.get("vocabulary", 250_002),
        num_labels=settings.get("classes", 9),
        max_position_embeddings=514,
        type_vocab_size=1,
        layer_norm_eps=1e-5,
        pad_token_id=PADDING_TOKEN,
        attn_implementation="sdpa",
    )
    batch, length = settings["batch"], settings["seq"]
    mask = padding_mask(batch, length)
    tokens = torch.randint(PADDING_TOKEN + 1, config.vocab_size, (batch, length)).where(mask, PADDING_TOKEN)
    return Twin(
        XLMRobertaForTokenClassification(config), {"input_ids": tokens, "attention_mask": mask.long()}
    )


def _randomize(module: nn.Module) -> None:
    """Keeps activations near 1, and leaves no parameter at a value (0 or 1) that would hide its omission."""
    for name, layer in module.named_modules():
        for key, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            if not tensor.is_floating_point():
                continue
            if key == "running_var" or (key == "weight" and tensor.dim() == 1):
                tensor.uniform_(0.7, 1.3)
            elif key == "weight" and not isinstance(layer, nn.Embedding):
                gain = 1.0 if isinstance(layer, nn.Linear) else math.sqrt(2)
                tensor.normal_(0, gain / math.sqrt(tensor[0].numel()))
            else:
                tensor.normal_(0, 0.1)
        if _ends_residual_branch(module, name):
            layer.weight.mul_(0.2)


def _ends_residual_branch(module: nn.Module, name: str) -> bool:
    """Trained networks keep these small. At full size each block would double the variance."""
    parent, _, child = name.rpartition(".")
    block = type(module.get_submodule(parent)).__name__
    return (block, child) in {
        ("BasicBlock", "bn2"),
        ("Bottleneck", "bn3"),
        ("XLMRobertaSelfOutput", "dense"),
        ("XLMRobertaOutput", "dense"),
    }
