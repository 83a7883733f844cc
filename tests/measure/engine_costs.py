"""A warm start, a step at 4,000 tokens of context, and the cost of the trace. Run the app once first."""

import argparse
import json
import statistics
import time

import torch

from draftlight.commands.text_input import read_tasks
from draftlight_assets import FOLDER
from draftlight_backend.loading.pipeline import load_engine
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_backend.steps.interface import Pass
from tests.support.replies import request

SHORT, LONG = 128, 4000


@torch.inference_mode()
def long_context(runner):
    tokens = torch.randint(runner.vocabulary, (LONG + 4,), generator=torch.Generator().manual_seed(0))
    runner.score(tokens.tolist())
    times = {(context, rows): [] for context in (SHORT, LONG) for rows in (1, 4)}
    for _ in range(25):
        for (context, rows), seconds in times.items():
            began = time.perf_counter()
            runner.step(Pass(tokens[context : context + rows], context, rows))
            seconds.append(time.perf_counter() - began)
    ms = {case: 1000 * statistics.median(seconds) for case, seconds in times.items()}
    weights = runner.step.network.bytes_read_each_pass()
    token_bytes = runner.step.cache.bytes_read(1)
    growth = (weights + LONG * token_bytes) / (weights + SHORT * token_bytes)
    return {
        f"{rows} rows": {
            "ms": [ms[SHORT, rows], ms[LONG, rows]],
            "over_bytes": ms[LONG, rows] / ms[SHORT, rows] / growth,
        }
        for rows in (1, 4)
    }


def trace_cost(engine, temperature):
    """Pairs of the very same reply. Both spend the same in the models' passes, so those are averaged: their
    noise is larger than the difference."""
    in_passes, step = [0.0], type(engine.pair.target.step)
    untimed = step.__call__

    def timed(*arguments):
        began = time.perf_counter()
        result = untimed(*arguments)
        in_passes[0] += time.perf_counter() - began
        return result

    step.__call__, passes, rest = timed, 0.0, {False: 0.0, True: 0.0}
    for task in read_tasks(FOLDER / "prompts/bench_prompts.jsonl")[:4]:
        list(engine.reply(request(task.prompt, 3), Steering(Speculation(4))))  # reads the prompt
        for trace in (False, True):
            asked = request(task.prompt, 96, trace=trace, temperature=temperature, seed=1)
            in_passes[0], began = 0.0, time.perf_counter()
            list(engine.reply(asked, Steering(Speculation(4))))
            rest[trace] += time.perf_counter() - began - in_passes[0]
            passes += in_passes[0] / 2
    step.__call__ = untimed
    return 1 - (passes + rest[False]) / (passes + rest[True])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    began = time.perf_counter()
    engine = load_engine(LoadOptions(device="cpu"))
    figures = {"warm_start_s": time.perf_counter() - began}
    figures["trace_cost"] = {temperature: trace_cost(engine, temperature) for temperature in (0, 0.7)}
    print(json.dumps(figures | long_context(engine.pair.target)))
