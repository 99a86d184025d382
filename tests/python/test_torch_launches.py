"""A module's plan has the launches of the .net model that was written for the same network."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from harness import MODELS
from mpc._importer import translate
from torch_checks import evaluate

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("inference")]

SIZES = {"depth": 2, "width": 128, "heads": 2}


def resnet50():
    from torchvision.models.resnet import Bottleneck, ResNet

    settings = {"batch": 2, "size": 64, "depths": "[1, 1, 1, 1]"}
    return ResNet(Bottleneck, [1, 1, 1, 1]), torch.randn(2, 3, 64, 64), settings


def vit_base():
    import timm

    model = timm.create_model("deit_base_patch16_224", img_size=64, depth=2, embed_dim=128, num_heads=2)
    return model, torch.randn(4, 3, 64, 64), {"batch": 4, "size": 64, **SIZES}


def xlmr_base():
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    config = transformers.XLMRobertaConfig(
        vocab_size=100, num_labels=9, type_vocab_size=1, max_position_embeddings=514, **sizes
    )
    inputs = {"input_ids": torch.randint(100, (4, 32)), "attention_mask": torch.ones(4, 32, dtype=torch.long)}
    settings = {"batch": 4, "seq": 32, "vocabulary": 100, **SIZES}
    return transformers.XLMRobertaForTokenClassification(config), inputs, settings


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make", [*(pytest.param(each, marks=pytest.mark.slow) for each in (resnet50, vit_base)), xlmr_base]
)
def test_a_module_gets_the_launches_of_its_twin(mpc, make, training):
    model, inputs, settings = make()
    options = {"target": "sm_90", "precision": "bf16" if training else "fp16"}
    options |= {"train": True, "loss": "cross_entropy", "optimizer": "adam"} if training else {}
    with translate(model, inputs, training=training).saved() as (path, weights):
        imported = mpc.explain(path, **weights, **options)
    written = mpc.explain(MODELS / f"{make.__name__}.net", set=settings, **options)

    def contractions(plan):
        return [(step["kind"], step["flops"]) for step in plan["steps"] if step["kind"] != "kernel"]

    assert contractions(imported) == contractions(written)
    # For its backward pass, transformers' XLM-R marks the padding tokens in a launch of its own.
    assert imported["launches"] == written["launches"] + (training and make is xlmr_base)
    assert imported["bytes"] <= 1.01 * written["bytes"]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4)
        self.register_buffer("kinds", torch.full((1, 8), 2), persistent=False)

    def forward(self, x, keys):
        mask = (torch.arange(3)[:, None] >= 0) & keys[:, None, None]
        packed = (x + self.table(self.kinds[:, :3].expand(2, 3))).repeat(1, 1, 3).cumsum(-1)
        q, k, v = packed.view(2, 3, 3, 2, 2).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, mask.expand(2, 2, 3, 3))


def test_uniform_masks_and_indices_and_packed_heads_keep_their_values(mpc):
    model, inputs = Masked(), (torch.randn(2, 3, 4), torch.tensor([[1, 0, 1], [0, 1, 1]]).bool())
    translation = translate(model, inputs)
    torch.testing.assert_close(evaluate(mpc, translation), [model(*inputs)])
    assert not any(each in translation.text for each in (">=", "embedding(", "kinds"))
    assert "[:, :, 4:8]" in translation.text


@pytest.mark.parametrize("affine", [False, True])
def test_an_instance_norm_keeps_its_batch_and_channels_apart(mpc, affine):
    """Joined, they have no strides in a channels-last tensor, which would be read an element at a time."""
    model, x = nn.Sequential(nn.InstanceNorm2d(4, 0.1, affine=affine)), torch.randn(2, 4, 3, 5)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    translation = translate(model, x)
    torch.testing.assert_close(evaluate(mpc, translation), [model(x)])
    assert "instance_norm(" in translation.text
    assert "reshape(" not in translation.text


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(2, dtype=torch.long), persistent=False)

    def forward(self, x):
        y = x * (self.counts * 1)
        self.counts += 1
        return y


def test_a_buffer_that_is_written_is_no_constant(mpc):
    model = Counting()
    translation = translate(nn.Sequential(model), torch.ones(2), training=True)
    later = replace(translation, weights={"0.counts": torch.tensor([3, 4])})
    assert evaluate(mpc, later)[0].tolist() == [3, 4]
