"""Users' modules, which have no file in models/, with random weights that behave like trained ones."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from peer import twins
from peer.twins import Twin
from peer.workloads import Workload

VIDEO_FRAMES = 16
# Libraries start a residual branch at zero, or nearly. Training moves it to about this.
BRANCH_GAIN = 0.2


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_normalized_conv(before, after), *_normalized_conv(after, after))
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.skip(x) + self.branch(x)


def _normalized_conv(before: int, after: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)]


def _vae_decoder(batch: int, size: int = 64) -> Twin:
    """From a latent of that size to an image 8 times as wide."""
    width = 512
    layers: list[nn.Module] = [nn.Conv2d(4, width, 3, padding=1)]
    for stage, after in enumerate((512, 512, 256, 128)):
        if stage:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
        layers += [Residual(width, after), Residual(after, after), Residual(after, after)]
        width = after
    return Twin(nn.Sequential(*layers, *_normalized_conv(width, 3)), {"x": torch.randn(batch, 4, size, size)})


class FirstResult(nn.Module):
    """A transformers model that takes its inputs in order, and returns its logits or hidden states."""

    def __init__(self, model: nn.Module, names: list[str], **options: Any) -> None:
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def _transformer(config: Any, workload: Workload) -> Twin:
    """A decoder gives the last token's logits in inference, and an encoder of text gets a mask."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING

    batch, size = workload.settings["batch"], workload.settings.get("size")
    options: dict[str, Any] = {}
    is_decoder = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )
    if is_decoder:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        options = {"use_cache": False} | ({} if workload.trains else {"logits_to_keep": 1})
    else:
        model = transformers.AutoModel.from_config(config, dtype=torch.float32)
        model = model.get_encoder() if config.is_encoder_decoder else model
    name = model.main_input_name
    if name == "pixel_values":
        inputs = {name: twins.images(batch, size or getattr(config, "image_size", 224))}
    elif name == "input_features":
        inputs = {name: torch.randn(batch, config.num_mel_bins, size or 3000)}
    elif name == "input_values":
        inputs = {name: torch.randn(batch, size or 16000)}
    else:
        length = size or 128
        inputs = {name: torch.randint(3, config.vocab_size, (batch, length))}
        if not is_decoder:
            inputs["attention_mask"] = twins.padding_mask(batch, length).long()
    return Twin(FirstResult(model, list(inputs), **options), inputs)


def _llama(width: int, inner: int, depth: int, heads: int, groups: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


_CONFIGS: dict[str, dict[str, Any]] = {
    "whisper_small": {
        "model_type": "whisper",
        "d_model": 768,
        "encoder_layers": 12,
        "encoder_attention_heads": 12,
        "encoder_ffn_dim": 3072,
        "decoder_layers": 0,
    },
    "minilm_l6": {
        "model_type": "bert",
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "intermediate_size": 1536,
    },
    "llama_1b": _llama(2048, 8192, 16, 32, 8, 128_256),
    "smollm2_135m": _llama(576, 1536, 30, 9, 3, 49_152),
    "gpt2_124m": {"model_type": "gpt2", "vocab_size": 50_304},
}


def _config(name: str) -> Any:
    """Of a model type, or else of a folder or a name on the hub."""
    import transformers

    if name in transformers.CONFIG_MAPPING and not Path(name).is_dir():
        return transformers.AutoConfig.for_model(name)
    return transformers.AutoConfig.from_pretrained(name)


def _timm(name: str, batch: int, size: int | None) -> Twin:
    import timm

    module = timm.create_model(name)
    return Twin(module, {"x": twins.images(batch, size or module.pretrained_cfg["input_size"][-1])})


def _torchvision(name: str, batch: int, size: int | None) -> Twin:
    import torchvision

    if name in torchvision.models.list_models(torchvision.models.video):
        frames = [twins.images(batch, size or 112) for _ in range(VIDEO_FRAMES)]
        return Twin(torchvision.models.get_model(name), {"x": torch.stack(frames, 2)})
    return Twin(torchvision.models.get_model(name), {"x": twins.images(batch, size or 224)})


_VISION: dict[str, Callable[[str, int, int | None], Twin]] = {"timm": _timm, "torchvision": _torchvision}


def _construct(workload: Workload) -> Twin:
    library, _, name = workload.model.partition(":")
    if library in _VISION:
        return _VISION[library](name, workload.settings["batch"], workload.settings.get("size"))
    if workload.model == "vae_decoder":
        return _vae_decoder(**workload.settings)
    import transformers

    config = _config(name) if name else transformers.AutoConfig.for_model(**_CONFIGS[workload.model])
    return _transformer(config, workload)


def _settle(twin: Twin) -> None:
    """Wakes zeroed branches, and takes the batch norms' statistics from the inputs.

    A random network whose ReLUs each cut off half magnifies rounding at every layer, which a trained one does
    not, so the batch norms shift their results up by one deviation.
    """
    for name, parameter in twin.module.named_parameters():
        if parameter.dim() == 1 and not name.endswith("bias") and parameter.abs().max() < 1e-3:
            parameter.fill_(BRANCH_GAIN)
    norms = [layer for layer in twin.module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1
        if norm.affine:
            norm.bias.copy_(norm.weight)
    if norms:
        twins.logits(twin.module, twin.inputs)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum


def build(workload: Workload, device: str) -> Twin:
    """Any workload's module in evaluation mode, with the inputs and any target on the CPU."""
    if workload.is_bundled:
        twin = twins.build(workload.model, workload.settings)
    else:
        torch.manual_seed(0)
        with torch.device(device):
            twin = _construct(workload)
        twin.module.to(device).eval().requires_grad_(False)
        for layer in twin.module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0
        _settle(twin)
    if workload.trains:
        twin.inputs |= twins.targets(workload.model, twin)
    twin.inputs = {name: x.cpu() for name, x in twin.inputs.items()}
    return twin
