"""`draftlight bench` finds out whether speculation is faster on this machine, and at which k."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from draftlight.settings import load_options, reply_settings, speculation
from draftlight_assets import FOLDER as ASSETS
from draftlight_backend.measure.bench import SWEPT_LENGTHS, lanes_for, schedule
from draftlight_backend.requests import AUTO, MAX_K, Steering, check_number
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Progress
from draftlight_models.text.message import Message

from . import load_in_terminal
from .bench_plot import check_plot_path, save_plot
from .bench_report import as_text, summarise
from .terminal import StatusPrinter, printable
from .text_input import read_tasks

REPLY_TOKENS = 96


def run(flags: argparse.Namespace) -> None:
    if flags.random_weights:
        if flags.plot or flags.lengths:
            raise DraftlightError("--plot and --lengths are for real replies, not for --random-weights.")
        from . import bench_shape  # brings torch

        bench_shape.run(flags)
        return
    if flags.file_type:
        raise DraftlightError("--file-type is for --random-weights. Name a real file with --model.")
    if flags.prompts:
        tasks = read_tasks(Path(flags.prompts), flags.encoding)
    else:
        tasks = read_tasks(ASSETS / "prompts/bench_prompts.jsonl", "utf-8")
    given = reply_settings(flags)
    chosen = speculation(flags)
    if not chosen.k:
        raise DraftlightError("bench compares -k with plain decoding, so -k must be at least 1.")
    lengths = flags.lengths if flags.lengths is not None else SWEPT_LENGTHS if chosen.k == AUTO else ()
    for length in lengths:
        check_number("Each of --lengths", length, 1, MAX_K, whole=True)
    if flags.plot:
        check_plot_path(Path(flags.plot))
    sampling = {"temperature": 0, "seed": 1} | given.sampling
    settings = replace(given, sampling=sampling, max_tokens=given.max_tokens or REPLY_TOKENS)
    status = StatusPrinter(sys.stderr)
    engine = load_in_terminal(load_options(flags), status)

    requests = [settings.request([Message("user", task.prompt)]) for task in tasks]
    for number, request in enumerate(requests, start=1):
        try:
            engine.whole_prompt(request)
        except DraftlightError as error:
            raise DraftlightError(f"Prompt {number}: {error}") from error
    lanes = lanes_for(chosen, lengths, requests[0].sampling)
    for done, (request, setting, result) in enumerate(schedule(lanes, requests)):
        status.progress(Progress("Timing replies", done, len(lanes) * len(requests)))
        for event in engine.reply(request, Steering(setting)):
            result.receive(event)
    status.ready(engine.info)
    status.clear()

    from draftlight_backend.measure.memory import measure_traffic  # needs torch, which is there by now

    report = summarise(lanes, [task.category for task in tasks], requests[0].sampling, engine.info)
    report |= measure_traffic(engine.pair, report["plain_tok_s"])._asdict()
    print(json.dumps(report) if flags.json else printable(as_text(report)), flush=True)
    if flags.plot:
        save_plot(report, Path(flags.plot))
