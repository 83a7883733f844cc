"""What a draft's bits and its shortlist cost in acceptance, and save in bytes. No timing enters into it."""

import argparse
import json
from pathlib import Path

import torch

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.drafters.shortlist import Shortlist
from draftlight_backend.steps.step import Step
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.sources import locate
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.assembly import load_transformer
from tests.measure.quality import log_probabilities, own_reply
from tests.support.checkpoints import DEFAULT_MODEL

TEMPERATURE = 0.7


def load_draft(reader, backend, bits, vocabulary):
    kernels = NativeKernels(reader.spec(), backend.pool, bits)
    network = load_transformer(reader.weights(), reader.spec(), kernels)
    return Runner(Step([backend.stage(network, 4096)], 4096), 4096, vocabulary)


@torch.inference_mode()
def acceptance(draft, replies, is_shortlisted):
    """Each reply is its ids, where it starts in them, and the target's log-probabilities from there."""
    network = draft.step.network
    head_bytes = network.head[0].panels.nbytes
    shortlist = Shortlist(draft.step) if is_shortlisted else None
    rows = []
    for ids, start, targets in replies:
        if shortlist:
            shortlist.clear()
        for end, target in enumerate(targets, start):
            if shortlist:
                shortlist.update(ids[:end])
                shortlist.note_likely(target[None])
            (logits,) = draft.score(ids[:end]).logits
            p, q = ((each / TEMPERATURE).softmax(-1) for each in (logits, target))
            read = network.bytes_read_each_pass() - head_bytes * logits.isinf().float().mean()
            rows.append([logits[ids[end]] == logits.max(), torch.minimum(p, q).sum(), read / 1e6])
    means = torch.tensor(rows).mean(0).tolist()
    return {"positions": len(rows), **dict(zip(("greedy", "sampled", "megabytes"), means, strict=True))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    flags = parser.parse_args()
    engine = load_engine(LoadOptions(flags.model, device="cpu"))
    replies = []
    for task in read_tasks(flags.prompts):
        ids, start = own_reply(engine, task.prompt, 112)
        replies.append((ids, start, log_probabilities(engine, ids, start).float()))
    reader = locate(DRAFT_FOR[flags.model], ignore_progress).reader
    for bits, is_shortlisted in [(8, False), (4, False), (5, False), (5, True)]:
        draft = load_draft(reader, engine.pair.fast_paths.plan.backend, bits, engine.pair.target.vocabulary)
        print(
            json.dumps(
                {"bits": bits, "shortlist": is_shortlisted} | acceptance(draft, replies, is_shortlisted)
            )
        )
