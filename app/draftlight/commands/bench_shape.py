"""`draftlight bench --random-weights SHAPE` times a model's shape, with no download."""

import argparse
import json
import sys
from dataclasses import asdict

from draftlight.settings import load_options, reply_settings
from draftlight_backend.measure.shape_bench import ACCEPTANCES, PROMPT_TOKENS, ShapeReport, time_shape
from draftlight_backend.requests import Sampling

from .terminal import StatusPrinter, printable


def run(flags: argparse.Namespace) -> None:
    sampling = Sampling(**reply_settings(flags).sampling)
    status = StatusPrinter(sys.stderr)
    try:
        report = time_shape(flags.random_weights, load_options(flags), sampling, status.progress)
    finally:
        status.clear()
    print(json.dumps(asdict(report)) if flags.json else printable(_as_text(report)))


def _as_text(report: ShapeReport) -> str:
    one_row = report.verify_ms[1]
    lines = [
        f"{report.shape} with random weights, after {PROMPT_TOKENS} tokens, on {report.path}",
        *report.notices,
        "",
        f"Plain decoding  {report.plain_tok_s:.1f} tok/s over {report.weights_gb:.3g} GB of weights: "
        f"{report.bandwidth_share:.0%} of the measured {report.bandwidth_gb_s:.0f} GB/s",
        "One row         " + ", ".join(f"{way} {ms:.2f} ms" for way, ms in report.one_row_ms.items()),
        f"Draft step      {report.draft_step_ms:.2f} ms",
        "",
        "Rows  Verify ms  Against one row",
        *(f"{rows:>4}  {ms:>9.2f}  {ms / one_row:>14.2f}x" for rows, ms in report.verify_ms.items()),
        "",
        "Rounds are timed. Random weights say nothing of acceptance, so the speedups are projections.",
        " k  Round ms  Breaks even at" + "".join(f"  If {acceptance} accepted" for acceptance in ACCEPTANCES),
    ]
    for cost in report.rounds:
        break_even = "never" if cost.break_even_acceptance is None else f"{cost.break_even_acceptance:.2f}"
        speedups = "".join(f"{speedup:>16.2f}x" for speedup in cost.projected_speedup.values())
        lines.append(f"{cost.k:>2}  {cost.ms:>8.2f}  {break_even:>14}{speedups}")
    return "\n".join(lines)
