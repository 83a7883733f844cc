"""`draftlight bench --random-weights SHAPE` times a model's shape, and prints a report in Markdown."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from draftlight.settings import load_options, reply_settings
from draftlight_backend.measure.shape_bench import (
    ACCEPTANCES,
    COMPARED_K,
    PROMPT_TOKENS,
    RoundCost,
    ShapeReport,
    time_shape,
)
from draftlight_backend.requests import Sampling

from .terminal import StatusPrinter, printable


def run(flags: argparse.Namespace) -> None:
    sampling = Sampling(**reply_settings(flags).sampling)
    status = StatusPrinter(sys.stderr)
    try:
        report = time_shape(
            flags.random_weights, load_options(flags), sampling, status.progress, flags.file_type
        )
    finally:
        status.clear()
    print(json.dumps(asdict(report)) if flags.json else printable(_as_markdown(report)))


def _as_markdown(report: ShapeReport) -> str:
    paragraphs = [
        f"### {report.shape} with random weights, on {report.path}",
        " ".join([report.reason, f"It ran with {report.software}."]),
        *report.notices,
        _summary(report),
        _by_context(report),
        _by_rows(report),
        _by_prompt(report),
        "Rounds are timed. Random weights say nothing of acceptance, so the speedups are projections.",
        _by_round(report),
        _by_drafter(report),
    ]
    return "\n\n".join(paragraphs)


def _summary(report: ShapeReport) -> str:
    share = f"{report.bandwidth_share:.0%} of the measured {report.bandwidth_gb_s:.0f} GB/s"
    rows = [
        ["Plain decoding", f"{report.plain_tok_s:.1f} tok/s"],
        ["Weights read", f"{report.weights_gb:.3g} GB a token, at {share}"],
        ["One row", ", ".join(f"{way} {ms:.2f} ms" for way, ms in report.one_row_ms.items())],
        ["Draft step", f"{report.draft_step_ms:.2f} ms"],
        ["Peak memory", f"{report.peak_gb:.2f} GB, against an estimate of {report.estimated_gb:.2f} GB"],
    ]
    return _table([f"After {PROMPT_TOKENS} tokens", "Result"], rows)


def _by_context(report: ShapeReport) -> str:
    rows = [
        [
            str(cost.context),
            f"{cost.one_row_ms:.2f}",
            f"{cost.eight_rows_ms:.2f}",
            f"{cost.read_gb:.3g}",
            f"{1000 * cost.read_gb / cost.one_row_ms / report.bandwidth_gb_s:.0%}",
        ]
        for cost in report.contexts
    ]
    return _table(["Context", "One row, ms", "8 rows, ms", "GB to read", "Share of bandwidth"], rows)


def _by_rows(report: ShapeReport) -> str:
    one_row = report.verify_ms[1]
    rows = [[str(rows), f"{ms:.2f}", f"{ms / one_row:.2f}x"] for rows, ms in report.verify_ms.items()]
    return _table(["Rows", "Verify, ms", "Against one row"], rows)


def _by_prompt(report: ShapeReport) -> str:
    rows = [
        [str(cost.tokens), f"{cost.ms:.1f}", f"{1000 * cost.tokens / cost.ms:.0f}"]
        if cost.ms
        else [str(cost.tokens), "too slow to time", ""]
        for cost in report.prefills
    ]
    return _table(["Prompt", "Prefill, ms", "tok/s"], rows)


def _by_round(report: ShapeReport) -> str:
    rows = [
        [str(cost.k), *_round_cells(cost), *(f"{each:.2f}x" for each in cost.projected_speedup.values())]
        for cost in report.rounds
    ]
    return _table(
        ["k", "Round, ms", "Breaks even at", *(f"If {each} accepted" for each in ACCEPTANCES)], rows
    )


def _by_drafter(report: ShapeReport) -> str:
    plain_ms = 1000 / report.plain_tok_s
    rows = [
        [
            cost.name,
            *(f"{ms:.2f}" for ms in (cost.first_token_ms, cost.further_token_ms, cost.catch_up_ms)),
            f"{(cost.first_token_ms + (COMPARED_K - 1) * cost.further_token_ms) / plain_ms:.2f}x",
            *_round_cells(cost.round),
        ]
        for cost in report.drafters
    ]
    times = ["First token, ms", "Each further, ms", "Catching up, ms a token"]
    whole = [f"{COMPARED_K} tokens against a plain round", f"Round at k = {COMPARED_K}, ms", "Breaks even at"]
    return _table(["Drafter", *times, *whole], rows)


def _round_cells(cost: RoundCost) -> list[str]:
    break_even = cost.break_even_acceptance
    return [f"{cost.ms:.2f}", "never" if break_even is None else f"{break_even:.2f}"]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The columns are padded, so that the table reads well in a terminal too."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
