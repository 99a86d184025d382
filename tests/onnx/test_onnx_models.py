"""Exports of public architectures against PyTorch, and against the bundled models that they equal."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

from architectures import COMMON, padded_tokens, padding_mask, randomise, with_one_output
from harness import MODELS, assert_close
from onnx_exports import (
    export,
    export_module,
    exporters_of,
)

pytestmark = pytest.mark.large

# The others are marked slow. The dynamo exporter takes seconds for each model.
QUICK = {"script": ["resnet", "mobilenet_v3", "vit", "xlmr", "gpt2"], "dynamo": ["llama"]}
EXPORTS = [
    pytest.param(name, exporter, marks=[] if name in QUICK[exporter] else pytest.mark.slow)
    for name in COMMON
    for exporter in exporters_of(name)
]


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    @functools.cache
    def folder_of(name, exporter):
        if given := os.environ.get("MPC_ONNX_EXPORTS"):
            return Path(given, f"{name}-{exporter}").resolve()
        pytest.importorskip("onnxscript")
        folder = tmp_path_factory.mktemp(name)
        export(name, exporter, folder)
        return folder

    return folder_of


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_architecture(mpc, target, exported, name, exporter):
    folder = exported(name, exporter)
    inputs, expected = dict(np.load(folder / "inputs.npz")), np.load(folder / "outputs.npz")["y"]
    for precision in ("fp32", "auto", "fp16"):  # auto finds most of these too small for FP16
        outputs = mpc.run(folder / "model.onnx", inputs, target=target, precision=precision)
        assert_close(outputs["y"], expected, precision, f"{name} in {precision}")


@pytest.mark.parametrize("exporter", ["script", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_one_export_serves_other_shapes(mpc, exporter):
    pytest.importorskip("onnxscript")
    import torch

    model, inputs = COMMON["gpt2"]()
    randomise(model)
    model, path, axes = with_one_output(model, list(inputs)), mpc.path(".onnx"), {0: "batch", 1: "seq"}
    dynamic = (
        {"dynamic_axes": dict.fromkeys(inputs, axes)}
        if exporter == "script"
        else {"dynamic_shapes": ((axes, axes),)}
    )
    export_module(model, inputs, path, exporter, **dynamic)
    others = {name: array[[0, 1, 1], :13] for name, array in inputs.items()}
    with torch.no_grad():
        expected = model(*map(torch.from_numpy, others.values())).numpy()
    outputs = mpc.run(path, others, target="host", precision="fp32", set={"batch": 3, "seq": 13})
    assert_close(outputs["y"], expected, "fp32")


@pytest.mark.parametrize("name", [pytest.param("resnet", marks=pytest.mark.slow), "llama"])
def test_an_export_in_fp16(mpc, target, name):
    pytest.importorskip("onnx")
    model, inputs = COMMON[name]()
    randomise(model)
    inputs = {key: x.astype(np.float16) if x.dtype.kind == "f" else x for key, x in inputs.items()}
    path = mpc.path(".onnx")
    expected = export_module(with_one_output(model.half(), list(inputs)), inputs, path, "script")
    y = mpc.run(path, inputs, target=target)["y"]
    assert y.dtype == np.float16
    assert_close(y, expected, "auto")


def vit_twin():
    import timm

    model = timm.create_model("deit_base_patch16_224", img_size=64, depth=2, embed_dim=128, num_heads=2)
    return model, {"x": np.zeros((8, 3, 64, 64), np.float32)}, {"batch": 8, "size": 64}


def xlmr_twin():
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    config = transformers.XLMRobertaConfig(vocab_size=100, num_labels=9, type_vocab_size=1, **sizes)
    settings = {"batch": 2, "seq": 16, "vocabulary": 100}
    return transformers.XLMRobertaForTokenClassification(config), padded_tokens(), settings


@pytest.mark.parametrize(
    ("exporter", "opset"),
    [
        ("script", 14),
        pytest.param("script", 20, marks=pytest.mark.slow),
        pytest.param("dynamo", 20, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("twin", "make"), [("vit_base", vit_twin), ("xlmr_base", xlmr_twin)])
def test_an_export_gets_the_launches_of_its_twin(mpc, twin, make, exporter, opset):
    """Opset 14 spells out layer norm and GELU as well as attention."""
    pytest.importorskip("onnxscript")
    model, inputs, settings = make()
    randomise(model)
    path = mpc.path(".onnx")
    export_module(with_one_output(model, list(inputs)), inputs, path, exporter, opset_version=opset)
    options = {"target": "sm_90", "precision": "fp16"}
    imported = mpc.explain(path, **options)
    written = mpc.explain(
        MODELS / f"{twin}.net", set=settings | {"depth": 2, "width": 128, "heads": 2}, **options
    )

    def library_calls(plan):
        return [(step["kind"], step["flops"]) for step in plan["steps"] if step["kind"] != "kernel"]

    assert library_calls(imported) == library_calls(written)
    # The exported XLM-R prepares its indices in two steps. Dynamo masks with a finite value, so a row
    # without keys gives the mean of the values, which takes a launch in each of the two layers.
    extra = 0 if twin == "vit_base" else 1 if exporter == "script" else 3
    assert imported["launches"] <= written["launches"] + extra


@pytest.mark.slow_on_host
def test_published_minilm(mpc, target):
    from onnx_text import run_onnxruntime

    hub = pytest.importorskip("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:  # the hub's client raises whatever its HTTP library does
        pytest.skip(f"cannot download the model: {type(error).__name__}")
    mask = padding_mask(24, 9, 3)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    expected = run_onnxruntime(path, inputs)["last_hidden_state"]
    settings = {"batch_size": 3, "sequence_length": 24}
    for precision in ("fp32", "auto"):
        outputs = mpc.run(path, inputs, target=target, precision=precision, set=settings)
        assert_close(outputs["last_hidden_state"], expected, precision)
    steps = mpc.explain(path, target="sm_90", precision="fp16", set=settings)["steps"]
    assert [step["kind"] for step in steps].count("attention") == 6
