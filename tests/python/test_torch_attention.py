"""Well-known modules get fused attention with its operands in their smallest form."""

import re

import pytest
import torch

import mpc as package_
from harness import assert_close
from mpc._importer import translate

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def tokens(length):
    return {"input_ids": torch.randint(64, (2, length))}


def padded(length):
    return tokens(length) | {"attention_mask": torch.ones(2, length, dtype=torch.long)}


def gpt2(form):
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=64, n_layer=1, n_head=2, use_cache=False, attn_implementation=form
    )
    return transformers.GPT2Model(config)


def llama(form="sdpa"):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    return transformers.LlamaModel(
        transformers.LlamaConfig(use_cache=False, attn_implementation=form, **heads, **SMALL)
    )


def bert():
    config = transformers.BertConfig(num_attention_heads=2, **SMALL)
    return transformers.BertModel(config, add_pooling_layer=False)


def whisper():
    sizes = {"d_model": 64, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=1, max_source_positions=50, **sizes)
    return transformers.WhisperModel(config).encoder


def swin():
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=56, depths=(2,), num_heads=(3,))


def swin_v2():
    return timm.create_model("swinv2_tiny_window8_256", img_size=64, depths=(2,), num_heads=(3,))


class Einsum(torch.nn.Module):
    """As diffusion models spell it."""

    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(64, 192)

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, 16)).transpose(1, 2).flatten(0, 1) for part in parts)
        scores = torch.einsum("bid,bjd->bij", q, k) * 0.25
        return torch.einsum("bij,bjd->bid", scores.softmax(-1), v)


# The module, its inputs, and of its last attention: the keys' shape, the bias's, and whether it is causal.
CASES = {
    "gpt2": (lambda: gpt2("sdpa"), tokens(1024), "2, 2, 1024, 32", None, True),
    "gpt2-spelled": (lambda: gpt2("eager"), tokens(1024), "2, 2, 1024, 32", None, True),
    "llama": (llama, tokens(8192), "2, 2, 8192, 16", None, True),
    "llama-spelled": (lambda: llama("eager"), tokens(512), "2, 2, 512, 16", None, True),
    "llama-padded": (llama, padded(512), "2, 2, 512, 16", "2, 1, 512, 512", True),
    "bert": (bert, padded(32), "2, 2, 32, 32", "2, 1, 1, 32", False),
    "whisper": (whisper, {"input_features": torch.zeros(2, 80, 100)}, "2, 2, 50, 32", None, False),
    "swin": (swin, {"x": torch.zeros(3, 3, 56, 56)}, "12, 3, 49, 32", "4, 3, 49, 56", False),
    "einsum": (Einsum, {"x": torch.zeros(2, 24, 64)}, "2, 4, 24, 16", None, False),
    "swin-v2": (swin_v2, {"x": torch.zeros(3, 3, 64, 64)}, "12, 3, 64, 32", "4, 3, 64, 64", False),
}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("case", CASES)
def test_attention_is_fused(mpc, case, training):
    make, inputs, keys, bias, is_causal = CASES[case]
    options = {"target": "host", "precision": "bf16", "dump_after": "legalize"}
    options |= {"train": True, "loss": "mse", "optimizer": "sgd"} if training else {}
    with translate(make().train(training), inputs, training=training).saved() as (path, weights):
        dump = mpc(*mpc.arguments(path, **weights, **options)).stdout
    assert "= softmax(" not in dump
    assert ("= attention_backward(" in dump) == training
    operands, attributes = re.findall(r"= attention\((.*?)\)(.*)", dump)[-1]
    shapes = [re.search(rf"^{name} = .*? bf16\[(.*?)\]", dump, re.M)[1] for name in operands.split(", ")]
    shapes = shapes[:-1] if " keep" in attributes else shapes
    assert shapes[1:] == [keys, keys, *([bias] if bias else [])]
    assert (" causal" in attributes) == is_causal


class Multihead(torch.nn.Module):
    """Self-attention by SDPA, and attention to a memory by the matmuls that `need_weights` takes."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.embed = torch.nn.Linear(16, 128)
        self.layer = torch.nn.TransformerEncoderLayer(128, 4, 128, 0.0, batch_first=batch_first)
        self.cross = torch.nn.MultiheadAttention(128, 2, batch_first=batch_first)

    def forward(self, x):
        memory = self.embed(x)
        return self.cross(self.layer(memory), memory, memory)[0]


@pytest.mark.parametrize(
    ("batch_first", "training", "n_copies"), [(True, False, 0), (True, True, 0), (False, False, 2)]
)
def test_multihead_attention_needs_no_copies_of_its_projections(mpc, batch_first, training, n_copies):
    options = {"train": True, "loss": "mse", "optimizer": "sgd"} if training else {}
    module, inputs = Multihead(batch_first).train(training), {"x": torch.zeros(40, 48, 16)}
    with translate(module, inputs, training=training).saved() as (path, weights):
        plan = mpc.compile(path, target="host", precision="bf16", **weights, **options)
    steps = mpc.explain(plan, no_variants=True)["steps"]
    assert [step["kind"] for step in steps].count("attention") == 2
    assert [step["purpose"] for step in steps].count("layout") == n_copies


@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention_matches_pytorch(package, device, backend, batch_first):
    module, x = Multihead(batch_first).to(device), torch.randn(5, 7, 16, device=device)
    expected, found = (
        torch.autograd.grad(each(x).square().sum(), list(module.parameters()))
        for each in (module, backend(module))
    )
    for gradient, right in zip(found, expected, strict=True):
        assert_close(gradient.cpu().numpy(), right.cpu().numpy(), "tf32")
    sizes = {axis: torch.export.Dim(f"axis{axis}", max=12) for axis in (0, 1)}
    plan = package_.compile(module.eval(), (x,), dynamic_shapes=(sizes,), precision="fp16", buckets=1)
    for shape in [(5, 7), (12, 3), (1, 12)]:
        x = torch.randn(*shape, 16, device=device)
        assert_close(plan(x).cpu().numpy(), module(x).detach().cpu().numpy(), "fp16")
