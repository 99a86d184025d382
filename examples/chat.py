#!/usr/bin/env python3
"""Answers a question with a Llama, SmolLM2 or Qwen2 model: chat.py QUESTION [MODEL]

MODEL is a folder, or a name on the Hugging Face hub.
"""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, TextStreamer

import mpc

LLAMA = Path(__file__).resolve().parents[1] / "models" / "llama.net"
CHUNK, CAPACITY = 32, 512


def main(question: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    folder = (
        model
        if Path(model).is_dir()
        else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]
    settings = {"seq": CHUNK, "capacity": CAPACITY, "temperature": 0.3, "top_k": 50, "top_p": 0.9}
    plan = mpc.compile(LLAMA, weights=folder, set=settings)

    for chunk in np.pad(prompt, (0, -len(prompt) % CHUNK), constant_values=-1).reshape(-1, 1, CHUNK):
        token, _ = plan.entries["prefill"](chunk)
    streamer = TextStreamer(tokenizer)
    for _ in range(CAPACITY - len(prompt)):
        if token.item() == tokenizer.eos_token_id:
            break
        streamer.put(token)
        token, _ = plan.entries["decode"](token)
    streamer.end()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
