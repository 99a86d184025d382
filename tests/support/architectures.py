"""Small builds of public architectures. Each gives a module and its inputs, as arrays by parameter name."""

import numpy as np

BATCH, TOKENS, VOCABULARY = 2, 16, 100
BERT_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def images(size=32, name="x"):
    return {name: np.random.default_rng(0).standard_normal((BATCH, 3, size, size), np.float32)}


def padding_mask(*lengths):
    return (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)


def padded_tokens():
    mask = padding_mask(TOKENS, TOKENS - 5)
    ids = np.random.default_rng(0).integers(3, VOCABULARY, mask.shape)
    return {"input_ids": np.where(mask, ids, 1), "attention_mask": mask}


def sound(name, *shape):
    return {name: np.random.default_rng(0).standard_normal((BATCH, *shape), np.float32)}


def from_torchvision(build, size=32):
    def make():
        from torchvision import models

        return build(models), images(size)

    return make


def from_timm(name, size=32, **options):
    def make():
        import timm

        return timm.create_model(name, num_classes=10, **options), images(size)

    return make


def from_transformers(name, inputs=padded_tokens, part=None, **options):
    def make():
        import transformers

        kind = getattr(transformers, name)
        model = kind(kind.config_class(**options))
        return getattr(model, part) if part else model, inputs()

    return make


def text_model(name, **options):
    return from_transformers(name, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=2, **options)


def mobilenet_v3(models):
    block = models.mobilenetv3.InvertedResidualConfig
    blocks = [
        block(16, 3, 16, 16, True, "RE", 2, 1, 1),
        block(16, 3, 48, 24, False, "RE", 1, 1, 1),
        block(24, 5, 64, 24, True, "HS", 1, 1, 1),
    ]
    return models.MobileNetV3(blocks, 64, num_classes=10)


def efficientnet(models):
    plain, fused = models.efficientnet.MBConvConfig, models.efficientnet.FusedMBConvConfig
    blocks = [fused(2, 3, 1, 16, 16, 1), plain(4, 3, 2, 16, 24, 2), plain(4, 5, 2, 24, 32, 1)]
    return models.EfficientNet(blocks, 0.2, num_classes=10, last_channel=64)


def convnext(models):
    stage = models.convnext.CNBlockConfig
    return models.ConvNeXt([stage(16, 32, 1), stage(32, None, 1)], layer_scale=0.5, num_classes=10)


# These are also exported to ONNX.
COMMON = {
    "resnet": from_timm("resnet26", layers=(1, 1, 1, 1), channels=(8, 8, 16, 16), base_width=64),
    "densenet": from_torchvision(lambda models: models.DenseNet(8, (2, 3), 16, 2, num_classes=10)),
    "mobilenet_v3": from_torchvision(mobilenet_v3),
    "efficientnet": from_torchvision(efficientnet),
    "shufflenet": from_torchvision(lambda models: models.ShuffleNetV2([2, 1, 1], [8, 16, 32, 32, 64], 10)),
    "convnext": from_torchvision(convnext),
    "vision_transformer": from_torchvision(
        lambda m: m.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=10)
    ),
    "vit": from_timm("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=16,
        depths=(2, 1),
        num_heads=(1, 2),
    ),
    "segformer": from_transformers(
        "SegformerForSemanticSegmentation",
        lambda: images(name="pixel_values"),
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
    ),
    "bert": text_model("BertForMaskedLM", max_position_embeddings=32, **BERT_SIZES),
    "xlmr": text_model("XLMRobertaForTokenClassification", max_position_embeddings=32, **BERT_SIZES),
    "distilbert": text_model(
        "DistilBertModel", max_position_embeddings=32, dim=32, n_layers=2, n_heads=2, hidden_dim=64
    ),
    "deberta_v2": text_model(
        "DebertaV2Model",
        max_position_embeddings=32,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        **BERT_SIZES,
    ),
    "clip_text": text_model("CLIPTextModel", max_position_embeddings=32, **BERT_SIZES),
    "t5_encoder": text_model("T5EncoderModel", d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2),
    "gpt2": text_model("GPT2LMHeadModel", n_positions=32, n_embd=32, n_layer=2, n_head=2, use_cache=False),
    "llama": text_model("LlamaForCausalLM", num_key_value_heads=1, use_cache=False, **BERT_SIZES),
    "whisper_encoder": from_transformers(
        "WhisperModel",
        lambda: sound("input_features", 16, 32),
        part="encoder",
        num_mel_bins=16,
        max_source_positions=16,
        d_model=32,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_layers=0,
    ),
    "wav2vec2": from_transformers(
        "Wav2Vec2Model",
        lambda: sound("input_values", 400) | {"attention_mask": padding_mask(400, 300)},
        conv_dim=[16, 16],
        conv_stride=[5, 4],
        conv_kernel=[10, 3],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        **BERT_SIZES,
    ),
}


def timm_class(module, name, size=32, **options):
    def make():
        import timm

        return getattr(getattr(timm.models, module), name)(num_classes=10, **options), images(size)

    return make


def pixels():
    return images(name="pixel_values")


def translation():
    return padded_tokens() | {"decoder_input_ids": padded_tokens()["input_ids"][:, :8].copy()}


def encoder(name, **options):
    return text_model(name, max_position_embeddings=32, **BERT_SIZES | options)


def decoder(name, **options):
    return encoder(name, use_cache=False, pad_token_id=1, **options)


def vision_model(name, inputs=pixels, **options):
    return from_transformers(name, inputs, image_size=32, patch_size=8, **BERT_SIZES | options)


def video_resnet():
    from torchvision.models.video import resnet

    model = resnet.VideoResNet(resnet.BasicBlock, [resnet.Conv3DSimple] * 4, [1] * 4, resnet.BasicStem)
    model.layer3 = model.layer4 = model.fc = resnet.nn.Identity()
    return model, sound("x", 3, 4, 16, 16)


def video_swin():
    from torchvision.models.video import SwinTransformer3d

    model = SwinTransformer3d([2, 4, 4], 16, [2], [2], [2, 2, 2], num_classes=10)
    return model, sound("x", 3, 8, 16, 16)


def deeplab(models):
    from torch import nn

    head = models.segmentation.deeplabv3.ASPP(16, (2, 3), 16)
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), head, nn.Upsample(scale_factor=2, mode="bilinear"))


def regnet(models):
    return models.RegNet(models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25), 10)


def swin_v2(models):
    swin = models.swin_transformer
    parts = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    return swin.SwinTransformer([4, 4], 16, [2, 1], [1, 2], [4, 4], num_classes=10, **parts)


def maxvit(models):
    return models.MaxVit((32, 32), 16, 2, [16, 32], [1, 1], 8, 0.1, num_classes=10)


ONE_EACH, WIDTHS = (1, 1, 1, 1), (16, 32, 32, 64)
VIT_SIZES = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
BART_SIZES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "use_cache": False}
BART_SIZES |= {
    f"{part}_{key}": size
    for part in ("encoder", "decoder")
    for key, size in [("attention_heads", 2), ("ffn_dim", 64)]
}
MOBILENET_V2 = [[1, 16, 1, 1], [4, 24, 2, 2]]

ARCHITECTURES = COMMON | {
    "squeezenet": from_torchvision(lambda models: models.SqueezeNet("1_1", 10), 48),
    "mobilenet_v2": from_torchvision(lambda models: models.MobileNetV2(10, 1, MOBILENET_V2)),
    "vgg": from_torchvision(lambda models: models.vgg.make_layers([16, "M", 32, 32, "M"], True)),
    "regnet": from_torchvision(regnet),
    "swin_v2": from_torchvision(swin_v2),
    "maxvit": from_torchvision(maxvit),
    "deeplab_v3": from_torchvision(deeplab),
    "video_resnet": video_resnet,
    "video_swin": video_swin,
    "nfnet": from_timm("test_nfnet"),
    "byobnet": from_timm("test_byobnet"),
    "mambaout": from_timm("test_mambaout", depths=ONE_EACH),
    "efficientnet_evonorm": from_timm("test_efficientnet_evos"),
    "convnext_v2": from_timm("convnextv2_atto", depths=ONE_EACH, dims=WIDTHS),
    "res2net": from_timm("res2net50_26w_4s", layers=ONE_EACH, channels=WIDTHS, base_width=16),
    "resnest": from_timm("resnest14d", channels=WIDTHS),
    "sknet": from_timm("skresnet18", layers=ONE_EACH, channels=WIDTHS),
    "resnet_v2": from_timm("resnetv2_50d_gn", layers=ONE_EACH, channels=(128,) * 4),
    "inception_next": from_timm("inception_next_atto", depths=ONE_EACH, dims=WIDTHS),
    "fasternet": from_timm("fasternet_t0", depths=ONE_EACH, embed_dim=16),
    "fastvit": from_timm("fastvit_t8", 64, layers=ONE_EACH, embed_dims=WIDTHS),
    "starnet": from_timm("starnet_s050", depths=ONE_EACH),
    "edgenext": from_timm("edgenext_xx_small", 64, depths=ONE_EACH, dims=WIDTHS),
    "efficientvit": from_timm("efficientvit_b0", 64, depths=(1,) * 5, head_widths=(64, 64)),
    "pvt_v2": from_timm("pvt_v2_b0", 64, depths=ONE_EACH, embed_dims=WIDTHS, num_heads=(1, 2, 2, 4)),
    "davit": from_timm("davit_tiny", depths=(1, 1), embed_dims=(16, 32), num_heads=(1, 2), window_size=3),
    "cait": from_timm("cait_xxs24_224", **VIT_SIZES),
    "xcit": from_timm("xcit_nano_12_p16_224", **VIT_SIZES),
    "beit": from_timm("beit_base_patch16_224", **VIT_SIZES),
    "eva02": from_timm("eva02_tiny_patch14_224", **VIT_SIZES),
    "deit": from_timm("deit_tiny_distilled_patch16_224", **VIT_SIZES),
    "pit": from_timm("pit_ti_224", img_size=32, patch_size=8, stride=4, depth=[1, 1, 1], heads=[1, 1, 2]),
    "mlp_mixer": timm_class("mlp_mixer", "MlpMixer", img_size=32, patch_size=8, num_blocks=2, embed_dim=32),
    "poolformer": timm_class("metaformer", "MetaFormer", depths=[1, 1], dims=[16, 32]),
    "convmixer": timm_class("convmixer", "ConvMixer", dim=32, depth=2, kernel_size=5, patch_size=4),
    "focalnet": timm_class("focalnet", "FocalNet", embed_dim=16, depths=(1, 1)),
    "albert": encoder("AlbertModel", embedding_size=16),
    "electra": encoder("ElectraForPreTraining", embedding_size=16),
    "mpnet": encoder("MPNetModel"),
    "roformer": encoder("RoFormerModel"),
    "convbert": encoder("ConvBertModel", embedding_size=32, conv_kernel_size=3),
    "modernbert": encoder(
        "ModernBertModel", pad_token_id=1, cls_token_id=0, sep_token_id=2, local_attention=8
    ),
    "gpt_neox": decoder("GPTNeoXForCausalLM"),
    "mistral": decoder("MistralForCausalLM", num_key_value_heads=1, sliding_window=6),
    "qwen3": decoder("Qwen3ForCausalLM", num_key_value_heads=1, head_dim=16),
    "gemma2": decoder("Gemma2ForCausalLM", num_key_value_heads=1, head_dim=16, sliding_window=6),
    "phi": decoder("PhiForCausalLM"),
    "opt": decoder("OPTForCausalLM", ffn_dim=64, word_embed_proj_dim=32),
    "bloom": text_model("BloomForCausalLM", hidden_size=32, n_layer=2, n_head=2, use_cache=False),
    "bart": text_model("BartForConditionalGeneration", inputs=translation, **BART_SIZES),
    "dinov2": from_transformers("Dinov2Model", pixels, image_size=48, patch_size=8, **BERT_SIZES),
    "siglip_vision": vision_model("SiglipVisionModel"),
    "videomae": vision_model("VideoMAEModel", lambda: sound("pixel_values", 4, 3, 32, 32), num_frames=4),
}


def with_one_output(model, names):
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *arguments):
            inputs = dict(zip(names, arguments, strict=True))
            result = self.model(inputs["x"]) if "x" in inputs else self.model(**inputs)
            return result if isinstance(result, torch.Tensor) else result[0]

    return FirstOutput().eval()


def randomise(model):
    """Fresh models have zero biases, heads and scales, which hide faults and make equal initialisers."""
    import torch

    with torch.no_grad():
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("running_var") or (name.endswith("weight") and value.ndim == 1):
                value.uniform_(0.7, 1.3)
            elif name.endswith(("bias", "running_mean")) and value.ndim == 1:
                value.normal_(0, 0.1)
            elif isinstance(value, torch.nn.Parameter):
                value.normal_(0, (value.numel() / len(value)) ** -0.5)


def built(name):
    """The module, in eval mode and with one output, and a tuple of its inputs."""
    import torch

    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    randomise(model)
    return with_one_output(model, list(inputs)), tuple(map(torch.from_numpy, inputs.values()))
