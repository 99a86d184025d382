"""One plan of a whole model at many sizes: 50 seeded ones on a GPU, and a few small ones on the host."""

from pathlib import Path

import numpy as np
import pytest

from harness import MODELS, assert_close, gpu_target

pytestmark = [pytest.mark.usefixtures("package"), pytest.mark.slow_on_host]


def compile_and_load(mpc, model, target, **options):
    from mpc import load

    return load(mpc.compile(model, target=target, buckets=2 if target == "host" else None, **options))


def sizes_for(target, rng):
    """The largest batch and length, and the points to try."""
    if target == "host":
        return 3, 20, [(1, 1), (2, 7), (3, 13), (1, 20)]
    seeded = zip(rng.integers(1, 65, 48), rng.integers(1, 513, 48), strict=True)
    return 64, 512, [(1, 1), (64, 512), *seeded]


def reference_device(target):
    """On a CPU, PyTorch takes minutes for a GPU's 50 sizes."""
    import torch

    return "cpu" if target == "host" or not torch.cuda.is_available() else "cuda"


def padded_rows(rng, batch, length):
    return np.arange(length) < rng.integers(1, length + 1, (batch, 1))


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_minilm_matches_onnx_runtime(mpc, target, precision, rng):
    import onnxruntime

    hub = pytest.importorskip("huggingface_hub")
    try:
        path = Path(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:  # the hub's client raises whatever its HTTP library does
        pytest.skip(f"cannot download the model: {type(error).__name__}")
    most_rows, most_tokens, points = sizes_for(target, rng)
    ranges = {"batch_size": f"1..{most_rows}", "sequence_length": f"1..{most_tokens}"}
    plan = compile_and_load(mpc, path, target, set=ranges, precision=precision)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for point in points:
        mask = padded_rows(rng, *point).astype(np.int64)
        ids = rng.integers(1000, 30000, point) * mask
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        assert_close(plan(**inputs), session.run(None, inputs)[0], precision, f"the output at {point}")
    assert plan.fallback_runs == 0


def check_bert_at_seeded_shapes(model, target, rng, folder, **options):
    """One plan for batches of 1..64 and lengths of 1..512, at the two corners and 48 other shapes."""
    import torch

    from mpc import compile as compile_module
    from peer.modules import FirstResult

    names = ["input_ids", "attention_mask"]
    module = FirstResult(model.eval().requires_grad_(False), names)

    def inputs(point):
        mask = padded_rows(rng, *point).astype(np.int64)
        return torch.from_numpy(rng.integers(1000, 30000, point) * mask), torch.from_numpy(mask)

    axes = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("seq", min=1, max=512)}
    options |= {"target": target, "tune": "off", "output": folder / "bert.plan"}
    plan = compile_module(module, inputs((4, 96)), dynamic_shapes=((axes, axes),), **options)
    device = reference_device(target)
    module.to(device)
    for point in sizes_for("gpu", rng)[2]:
        given = inputs(point)
        expected = module(*(x.to(device) for x in given)).cpu()
        assert_close(plan(*(x.numpy() for x in given)), expected.numpy(), "auto", f"the output at {point}")
    assert plan.fallback_runs == 0


@pytest.mark.gpu
def test_minilm_with_random_weights_at_50_shapes(rng, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = transformers.BertModel(config, add_pooling_layer=False)
    check_bert_at_seeded_shapes(model, gpu_target(), rng, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 6])
def test_published_minilm_at_50_shapes(rng, tmp_path, layers):
    import transformers

    try:
        model = transformers.AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=layers, add_pooling_layer=False
        )
    except OSError as error:
        pytest.skip(f"cannot download the model: {type(error).__name__}")
    check_bert_at_seeded_shapes(model, "host", rng, tmp_path, buckets=2)


def test_xlmr_matches_pytorch(mpc, target, rng):
    import torch

    from peer import twins

    module = twins.build("xlmr_base", {"batch": 1, "seq": 1, "vocabulary": 1000}).module
    module.roberta.encoder.layer = module.roberta.encoder.layer[:2]
    most_rows, most_tokens, points = sizes_for(target, rng)
    settings = {"batch": f"1..{most_rows}", "seq": f"1..{most_tokens}", "vocabulary": 1000, "depth": 2}
    plan = compile_and_load(mpc, MODELS / "xlmr_base.net", target, set=settings, weights=module.state_dict())
    device = reference_device(target)
    module.to(device)
    for point in points:
        mask = padded_rows(rng, *point)
        inputs = [np.where(mask, rng.integers(2, 1000, point), twins.PADDING_TOKEN), mask.astype(np.int64)]
        expected = module(*(torch.from_numpy(x).to(device) for x in inputs)).logits.cpu()
        assert_close(plan(*inputs), expected.numpy(), "auto", f"the logits at {point}")
    assert plan.fallback_runs == 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_llama_fills_its_cache_from_prompts_of_any_length(mpc, target, rng, precision):
    tiny = {"vocabulary": 12, "depth": 2, "width": 16, "hidden": 16, "heads": 2, "batch": 2, "capacity": 48}
    ranged, single = (
        compile_and_load(mpc, MODELS / "llama.net", target, set=tiny | {"seq": seq}, precision=precision)
        for seq in ("1..24", 1)
    )
    for entry, length in [("prefill", 3), ("decode", 1), ("prefill", 1), ("prefill", 24), ("prefill", 15)]:
        ids = rng.integers(0, 12, (2, length))
        expected = [single.entries["decode"](ids[:, i : i + 1]) for i in range(length)][-1]
        assert_close(ranged.entries[entry](ids)[1], expected[1], precision)


def test_attention_stays_fused(mpc):
    settings = {"batch": "1..8", "seq": "1..128", "vocabulary": 100, "depth": 2}
    options = {"set": settings, "buckets": 1, "target": "sm_90", "precision": "fp16"}
    steps = mpc.explain(MODELS / "xlmr_base.net", **options)["steps"]
    assert [step["kind"] for step in steps].count("attention") == 2
