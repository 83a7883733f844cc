"""How far an int8 cache moves a model's output from that with its usual cache, through one long chat.

The prompts are the chat's turns, and every position of the model's own greedy replies is compared. On the CPU
kernels the figure includes the rounding of activations, which any change stirs up; `--quant none` has none.
"""

import argparse
import json
from pathlib import Path

import torch

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions
from draftlight_models.text.message import Message
from tests.measure.quality import divergence, log_probabilities, own_reply
from tests.support.checkpoints import DEFAULT_MODEL


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--quant", default="auto")
    flags = parser.parse_args()
    usual, rounded = (
        load_engine(LoadOptions(flags.model, device="cpu", quant=flags.quant, context=8192, cache_quant=kind))
        for kind in ("none", "int8")
    )
    chat, exact, approximate = [], [], []
    for task in read_tasks(flags.prompts):
        ids, start = own_reply(usual, task.prompt, 96, chat)
        answer = b"".join(map(usual.tokenizer.token_bytes, ids[start:])).decode(errors="ignore")
        chat += [Message("user", task.prompt), Message("assistant", answer)]
        exact.append(log_probabilities(usual, ids, start))
        approximate.append(log_probabilities(rounded, ids, start))
    print(json.dumps({"chat_tokens": len(ids), **divergence(exact, approximate)}))


if __name__ == "__main__":
    main()
