"""`draftlight bench`: is speculation faster on this machine?"""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from draftlight_assets import FOLDER as ASSETS
from draftlight_backend.bench import run_lanes
from draftlight_backend.worker import IDLE_S
from draftlight_models.errors import DraftlightError
from draftlight_models.message import Message

from ..inputs import read_prompts
from ..settings import load_options, reply_settings, speculation
from ..terminal import StatusPrinter
from . import load_in_terminal

REPLY_TOKENS = 96


def run(flags: argparse.Namespace) -> None:
    if flags.random_weights:
        from . import bench_shape  # brings torch

        bench_shape.run(flags)
        return
    prompts = read_prompts(Path(flags.prompts) if flags.prompts else ASSETS / "bench_prompts.txt")
    given, chosen = reply_settings(flags), speculation(flags)
    if not chosen.k:
        raise DraftlightError("bench compares -k with plain decoding, so -k must be at least 1.")
    sampling = {"temperature": 0, "seed": 1} | given.sampling
    settings = replace(given, sampling=sampling, max_tokens=given.max_tokens or REPLY_TOKENS)
    status = StatusPrinter(sys.stderr)
    engine = load_in_terminal(load_options(flags), status)
    while compiling := engine.info.compiling:  # time what the app settles on
        status.progress(compiling)
        time.sleep(IDLE_S)
        engine.advance_compiling()

    requests = [settings.request([Message("user", prompt)], engine.info.sampling) for prompt in prompts]
    plain, drafting = run_lanes(engine, requests, [replace(chosen, k=0), chosen], status.progress)
    status.ready(engine.info)
    status.clear()
    plain_speed, speed = plain.decode_tok_s(), drafting.decode_tok_s()
    if not plain_speed or not speed:
        raise DraftlightError("No reply was longer than one token, so there is no decoding to time.")
    same = sum(a == b for a, b in zip(plain.token_ids, drafting.token_ids, strict=True))
    drafted, accepted = sum(s.drafted for s in drafting.stats), sum(s.accepted for s in drafting.stats)
    greedy = sampling["temperature"] == 0
    if flags.json:
        figures = {
            "prompts": len(prompts),
            "k": chosen.k,
            "plain_tok_s": plain_speed,
            "decode_tok_s": speed,
            "speedup": speed / plain_speed,
            "drafted": drafted,
            "accepted": accepted,
            "identical_replies": same if greedy else None,
        }
        print(json.dumps(figures))
        return
    print(f"plain  {plain_speed:6.1f} tok/s")
    print(
        f"k = {chosen.k:<2} {speed:6.1f} tok/s  {speed / plain_speed:.2f}x  {accepted} of {drafted} accepted"
    )
    if greedy:
        print(f"{same} of {len(prompts)} replies are identical")
