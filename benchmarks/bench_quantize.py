#!/usr/bin/env python3
"""What --quantize does to a language model's perplexity, on prose from Python's own manual."""

import argparse
import re
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mpc


class Losses(torch.nn.Module):
    """The negative log-likelihood of each token after the first."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self.model(ids[:, :-1], use_cache=False).logits
        return -logits.log_softmax(-1).gather(-1, ids[:, 1:, None])


def prose() -> str:
    """The paragraphs that are neither code nor tables."""
    paragraphs = (each for text in topics.values() for each in text.split("\n\n"))
    return "\n\n".join(
        dict.fromkeys(" ".join(each.split()) for each in paragraphs if re.match(r"[A-Z][^|]{200}", each))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["int8", "fp8", "int4"], help="a type, or TYPE:GROUP")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=128, help="of each passage")
    parser.add_argument("--passages", type=int, default=8)
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model)(
        prose(), return_tensors="pt", verbose=False
    ).input_ids
    starts = torch.linspace(0, tokens.shape[1] - options.length - 1, options.passages).long().tolist()
    passages = [tokens[:, start : start + options.length + 1].clone() for start in starts]
    module = Losses(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)).eval()
    with torch.no_grad():
        exact = torch.cat([module(ids) for ids in passages]).mean().exp()
    print(f"PyTorch in FP32: {exact:.2f}, over {options.passages * options.length} tokens", flush=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in options.formats:
        kind, _, group = name.partition(":")
        plan = mpc.compile(
            module, passages[0], precision="fp16", quantize=kind, group_size=group or None, device=device
        )
        found = torch.cat([torch.as_tensor(plan(ids)) for ids in passages]).mean().exp()
        print(f"{name}: {found:.2f} ({found / exact - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
