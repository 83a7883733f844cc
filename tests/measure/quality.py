"""How far int8 and int4 are from float32 on a model's own greedy replies. Holds both in memory."""

import argparse
import json
from pathlib import Path

import torch

from draftlight.commands.bench_prompts import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.events import Finished, Round, Started
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions, Request, Sampling, Speculation, Steering
from draftlight_models.hub.catalog import DEFAULT_MODEL
from draftlight_models.text.message import Message

ROWS = 32


def own_reply(engine, prompt, max_tokens):
    """The ids of prompt and reply together, and where the reply starts."""
    request = Request((Message("user", prompt),), Sampling(temperature=0), max_tokens)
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
    return torch.cat(rows).double().log_softmax(-1)


@torch.inference_mode()
def compare(exact, quantised, prompts, max_tokens):
    divergences, same_top = [], []
    for prompt in prompts:
        ids, start = own_reply(quantised, prompt, max_tokens)
        q, p = log_probabilities(exact, ids, start), log_probabilities(quantised, ids, start)
        divergences += (q.exp() * (q - p)).sum(-1).tolist()
        same_top += (q.argmax(-1) == p.argmax(-1)).tolist()
    count = len(divergences)
    return {"positions": count, "mean_kl": sum(divergences) / count, "same_top_token": sum(same_top) / count}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--quant", choices=["int8", "int4"], default="int8")
    flags = parser.parse_args()
    quantised = load_engine(LoadOptions(flags.model, device="cpu", quant=flags.quant))
    exact = load_engine(
        LoadOptions(flags.model, load_draft=False, device="cpu", dtype="float32", context=2048)
    )
    print(json.dumps(compare(exact, quantised, [task.prompt for task in read_tasks(flags.prompts)], 96)))
