"""models/llama.net against transformers."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mpc as package_api
from harness import BINARY, MODELS, ROOT, assert_close
from pretrained import folder_of

pytestmark = pytest.mark.usefixtures("package")

LLAMA = MODELS / "llama.net"
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
TINY = {"vocabulary": 12, "depth": 1, "width": 16, "hidden": 16, "heads": 2, "seq": 4, "capacity": 12}


def generate(plan, prompts, count, forced=None):
    """The tokens and the logits that follow each prompt. With `forced`, it goes on from those tokens."""
    size = plan.inputs[0].shape[1]
    ids = np.full((len(prompts), -(-max(map(len, prompts)) // size) * size), -1)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)] = prompt
    chunks = [plan.entries["prefill"](ids[:, at : at + size]) for at in range(0, ids.shape[1], size)]
    ends = [chunks[(len(prompt) - 1) // size] for prompt in prompts]
    steps = [[np.stack([end[i][row] for row, end in enumerate(ends)]) for i in range(2)]]
    for i in range(count - 1):
        steps.append(plan.entries["decode"](steps[-1][0] if forced is None else forced[:, i : i + 1]))
    return np.concatenate([step[0] for step in steps], 1), np.stack([step[1] for step in steps], 1)


def greedy_in_pytorch(model, prompts, count):
    import torch

    results = [
        model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for prompt in prompts
    ]
    tokens = np.stack([each.sequences[0, -count:].numpy() for each in results])
    return tokens, np.stack([torch.cat(each.logits).numpy() for each in results])


def assert_generates(plan, model, prompts, count, precision):
    tokens, logits = greedy_in_pytorch(model, prompts, count)
    own_tokens, own_logits = generate(plan, prompts, count, None if precision == "fp32" else tokens)
    for step in range(count):
        assert_close(own_logits[:, step], logits[:, step], precision, f"step {step}")
    np.testing.assert_array_equal(own_tokens, tokens if precision == "fp32" else own_logits.argmax(-1))
    assert plan.fallback_runs == 0


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("Llama", "fp32"), ("Qwen2", "fp16"), pytest.param("Qwen2", "fp32", marks=pytest.mark.slow_on_host)],
)
def test_a_random_model_matches_transformers(mpc, target, kind, precision):
    import torch
    import transformers

    torch.manual_seed(0)
    own = (
        {"rope_parameters": LLAMA_3_ROPE, "head_dim": 32}
        if kind == "Llama"
        else {"tie_word_embeddings": True}
    )
    config = getattr(transformers, f"{kind}Config")(**SIZES, **own)
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    folder = mpc.path()
    model.save_pretrained(folder, max_shard_size="100KB")
    if kind == "Llama":  # as transformers 4 wrote it
        saved = json.loads((folder / "config.json").read_text())
        saved["rope_scaling"] = saved.pop("rope_parameters")
        saved["rope_theta"] = int(saved["rope_scaling"].pop("rope_theta"))
        (folder / "config.json").write_text(json.dumps(saved))
    settings = {"batch": 2, "seq": 8, "capacity": 24}
    plan = package_api.load(
        mpc.compile(LLAMA, weights=folder, set=settings, target=target, precision=precision)
    )
    assert_generates(plan, model, [list(range(5, 16)), [7, 90, 3]], 10, precision)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 50.0},
        {"rope_parameters": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": LLAMA_3_ROPE, "original_max_position_embeddings": 8},
        {"rope_parameters": {key: value for key, value in LLAMA_3_ROPE.items() if "original" not in key}},
    ],
)
def test_rope_settings_are_read_as_transformers_does(mpc, changes):
    import torch
    import transformers

    torch.manual_seed(0)
    folder, ids = mpc.path(), np.arange(12)[None]
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=64)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    expected = transformers.LlamaForCausalLM.from_pretrained(folder)(torch.from_numpy(ids)).logits[:, -1]
    found = mpc.reference(LLAMA, {"input_ids": ids}, weights=folder, set={"seq": 12, "capacity": 12})
    assert_close(found["logits"], expected.detach().numpy(), "fp32")


def test_another_architecture_is_refused(mpc):
    mpc.write('{"model_type": "gemma"}', "config.json")
    assert "of the kind 'gemma'" in mpc.error("run", LLAMA, "--weights", mpc.folder, "--target", "host")
    mpc.write(
        '{"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn"}}', "config.json"
    )
    assert "of the type 'yarn'" in mpc.error("run", LLAMA, "--weights", mpc.folder, "--target", "host")
    mpc.write('{"hidden_size": "wide"}', "config.json")
    assert "gives 'hidden_size' as" in mpc.error("run", LLAMA, "--weights", mpc.folder, "--target", "host")


@pytest.mark.parametrize("setting", ["temperature=-1", "top_p=90"])
def test_a_bad_sampling_setting_is_refused(mpc, setting):
    assert "top_p from 0 to 1" in mpc.error(LLAMA, "--set", setting, "--target", "host", "-o", "m.plan")


@pytest.mark.filterwarnings("ignore:mpc")
def test_contexts_are_independent_and_outlive_errors(mpc, target):
    sampling = {"temperature": 2.0, "top_k": 6, "top_p": 0.9}
    path = mpc.compile(LLAMA, set=TINY | sampling, target=target)
    plan = package_api.load(path)
    prompts = [[[i, 3, 1, 4, 1]] for i in range(8)]
    expected = []
    for prompt in prompts:
        plan.reset_state()
        expected.append(generate(plan, prompt, 8)[0])

    def assert_refused(message, entry, ids):
        before = {name: plan.read_state(name) for name in plan.states}
        with pytest.raises(package_api.Error, match=message):
            plan.entries[entry](np.array([ids]))
        np.testing.assert_equal({name: plan.read_state(name) for name in plan.states}, before)

    assert_refused("the cache is full: it holds 12 tokens", "decode", [1])
    plan.write_state("length", 0)
    assert_refused("outside", "decode", [12])
    assert_refused("must follow a row's tokens", "prefill", [-1, 1, 2, 3])
    plan.write_state("step", 0)
    np.testing.assert_array_equal(generate(plan, prompts[0], 8)[0], expected[0])

    with ThreadPoolExecutor(8) as pool:
        actual = pool.map(
            lambda own, prompt: generate(own, prompt, 8)[0], [plan.new_context() for _ in prompts], prompts
        )
        np.testing.assert_array_equal(list(actual), expected)

    plan.reset_state()
    plan.write_state("seed", 1)
    assert (generate(plan, prompts[0], 8)[0] != expected[0]).any()
    plan.reset_state()
    plan.write_state("temperature", 0)
    tokens, logits = generate(plan, prompts[0], 8)
    np.testing.assert_array_equal(tokens, logits.argmax(-1))

    library = next(BINARY.parent.glob(f"**/libmpc{'host' if target == 'host' else 'rt'}.so"))
    program = mpc.path()
    sources = [ROOT / "examples/generate.c", f"-I{ROOT / 'runtime/include'}", library]
    subprocess.run(["cc", *sources, f"-Wl,-rpath,{library.parent}", "-o", program], check=True)
    printed = subprocess.run(
        [program, path, "8", *map(str, prompts[0][0])], capture_output=True, check=True
    ).stdout
    assert list(map(int, printed.split())) == expected[0][0].tolist()


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 1, 5), (3, 1, 3), (0, 0.8, 3), (3, 0.8, 2)])
def test_sampling_follows_the_distribution(mpc, target, top_k, top_p, kept):
    chances = np.array([0.15, 0.45, 0.04, 0.3, 0.06])
    model = f"input x: f32[5]; output y = sample(expand(x, 20000, 5), 0.5, {top_k}, {top_p})"
    drawn = mpc.run(model, {"x": np.float32(0.5 * np.log(chances))}, target=target)["y"]
    expected = np.where(chances >= np.sort(chances)[-kept], chances, 0)
    counts = np.bincount(drawn, minlength=5)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    np.testing.assert_allclose(counts / 20000, expected / expected.sum(), atol=0.015)


@pytest.mark.slow_on_host
@pytest.mark.large
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_smollm2_generates_what_pytorch_does(mpc, target, precision):
    import torch
    import transformers

    folder = folder_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Why is the sky blue?"}], add_generation_prompt=True, return_dict=True
    )["input_ids"]
    path = mpc.compile(
        LLAMA, weights=folder, set={"seq": 16, "capacity": 128}, target=target, precision=precision
    )
    assert_generates(package_api.load(path), model, [prompt], 64, precision)
    assert path.stat().st_size < 1.1 * model.num_parameters() * (4 if precision == "fp32" else 2)
