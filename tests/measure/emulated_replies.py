"""Has a real model write on the emulated sm_86 in bfloat16, and compares its tokens with the CPU's.

Where they part, it gives the gap between the two tokens' log-probabilities on the CPU.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import pytest

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.planning.split import Split
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.running.prompt_cache import shared_prefix
from tests.support.card.driver import emulated, emulated_gpu
from tests.support.replies import Reply, load, request
from tests.support.splits import force_split

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--prompts", type=Path, default=FOLDER / "prompts/bench_prompts.jsonl")
    parser.add_argument("--first", type=int, default=4, help="use only this many of the prompts")
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--split", type=int, nargs=2, metavar=("WHOLE", "MLPS"), help="the CPU's layers")
    flags = parser.parse_args()
    requests = [replace(request(task.prompt, flags.tokens), logprobs=5) for task in read_tasks(flags.prompts)]

    def replies(k):
        engine = load(flags.model, flags.draft_model, context=128)
        print(engine.info.path, *engine.info.checks, sep="\n", flush=True)
        assert ("Triton kernels, CUDA graphs" in engine.info.path) == bool(k)
        for each in requests[: flags.first]:
            yield Reply(list(engine.reply(each, Steering(Speculation(k, "model")))))

    on_cpu = list(replies(0))
    with emulated(86), pytest.MonkeyPatch.context() as patch:
        emulated_gpu(patch)
        if flags.split:
            force_split(patch, Split((flags.split[0],), range(flags.split[0], sum(flags.split))))
        for expected, result in zip(on_cpu, replies(3), strict=True):
            equal = shared_prefix(result.ids, expected.ids)
            report = {
                "equal": equal,
                "tokens": len(result.ids),
                "accepted": result.stats.accepted,
                "text": result.text,
            }
            if result.ids != expected.ids:
                own, *likeliest = expected.tokens[equal].logprobs
                other = result.tokens[equal].logprobs[0].data
                report["gap"] = next(
                    (own.value - each.value for each in likeliest if each.data == other), None
                )
            print(json.dumps(report), flush=True)
