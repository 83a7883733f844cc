"""How far int8 and int4 are from float32 on a model's own greedy replies, and float32 from transformers."""

import argparse
import gc
import json
from pathlib import Path

import torch

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.events import Finished, Round, Started
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions, Request, Sampling, Speculation, Steering
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress
from draftlight_models.text.message import Message
from tests.support.checkpoints import DEFAULT_MODEL

ROWS = 32


def own_reply(engine, prompt, max_tokens, earlier=()):
    """The ids of prompt and reply together, and where the reply starts."""
    request = Request((*earlier, Message("user", prompt)), Sampling(temperature=0), max_tokens)
    ids, start = [], 0
    for event in engine.reply(request, Steering(Speculation())):
        if isinstance(event, Started):
            ids, start = list(event.prompt_token_ids), len(event.prompt_token_ids)
        elif isinstance(event, Round | Finished):
            ids += [token.id for token in event.tokens]
    return ids, start


def log_probabilities(engine, ids, start):
    """One row for each token of the reply."""
    firsts = range(start, len(ids), ROWS)
    ends = [min(first + ROWS, len(ids)) for first in firsts]
    rows = [
        engine.pair.target.score(ids[: end - 1], end - first).logits
        for first, end in zip(firsts, ends, strict=True)
    ]
    return torch.cat(rows).log_softmax(-1)


def divergence(exact, quantised):
    """Takes each model's log-probabilities, reply by reply."""
    q, p = torch.cat(exact).double(), torch.cat(quantised).double()
    same_top = (q.argmax(-1) == p.argmax(-1)).double().mean().item()
    return {
        "positions": len(q),
        "mean_kl": (q.exp() * (q - p)).sum(-1).mean().item(),
        "same_top_token": same_top,
    }


@torch.inference_mode()
def compare(exact, quantised, prompts, max_tokens):
    replies = [own_reply(quantised, prompt, max_tokens) for prompt in prompts]
    return divergence(
        *([log_probabilities(engine, *reply) for reply in replies] for engine in (exact, quantised))
    )


def in_transformers(model, ids, start):
    """Widens one layer at a time, so that the float32 weights are never all in memory."""
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        locate(model, ignore_progress).folder, dtype="auto"
    )
    stored = oracle.dtype
    layers = oracle.model.layers
    oracle.model.layers = None
    oracle.float().model.layers = layers
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, inputs: module.float() and None)
        layer.register_forward_hook(lambda module, inputs, output: module.to(stored) and None)
    with torch.no_grad():
        return oracle(torch.tensor([ids[:-1]])).logits[0, start - 1 :].log_softmax(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--quant", choices=["int8", "int4"], default="int8")
    flags = parser.parse_args()
    with torch.inference_mode():
        # One engine at a time, since a 3B model takes 12 GB in float32.
        engine = load_engine(LoadOptions(flags.model, device="cpu", quant=flags.quant))
        replies = [own_reply(engine, task.prompt, 96) for task in read_tasks(flags.prompts)]
        quantised = [log_probabilities(engine, *reply) for reply in replies]
        engine = None
        gc.collect()
        engine = load_engine(
            LoadOptions(flags.model, load_draft=False, device="cpu", dtype="float32", context=2048)
        )
        exact = [log_probabilities(engine, *reply) for reply in replies]
        engine = None
        gc.collect()
    print(json.dumps(divergence(exact, quantised)), flush=True)
    longest = max(range(len(replies)), key=lambda index: len(replies[index][0]))
    difference = (in_transformers(flags.model, *replies[longest]) - exact[longest]).abs().max().item()
    print(
        json.dumps({"tokens": len(replies[longest][0]), "largest_difference_from_transformers": difference})
    )
