"""This turns a benchmark's lanes into figures, and the figures into text."""

from collections.abc import Sequence
from typing import Any

from draftlight.figures import setting_name
from draftlight_backend.events import EngineInfo
from draftlight_backend.measure.bench import Lane, decode_tok_s
from draftlight_backend.requests import LOSSY_RULES, Sampling
from draftlight_models.errors import DraftlightError

Figures = dict[str, Any]
SHOWN_POSITIONS = 8


def summarise(
    lanes: Sequence[Lane], categories: Sequence[str], sampling: Sampling, info: EngineInfo
) -> Figures:
    """The first lane is plain, and the last gives the headline."""
    plain = lanes[0]
    rule = lanes[0].speculation.rule
    plain_speed = decode_tok_s(plain.runs)
    comparable = sampling.temperature == 0 or rule == "coupled"

    def figures(lane: Lane) -> Figures:
        if not (speed := decode_tok_s(lane.runs)) or not plain_speed:
            raise DraftlightError("No reply was longer than one token, so there is no decoding to time.")
        same = sum(a.token_ids == b.token_ids for a, b in zip(lane.runs, plain.runs, strict=True))
        return {
            "k": lane.speculation.k,
            "decode_tok_s": speed,
            "speedup": speed / plain_speed,
            "drafted": sum(run.stats.drafted for run in lane.runs),
            "accepted": sum(run.stats.accepted for run in lane.runs),
            "identical_replies": same if comparable else None,
            "mean_draft_length": lane.mean_draft_length(),
            "acceptance_by_position": [kept / tried for kept, tried in lane.acceptance_by_position()],
            "tok_s_by_task": {
                task: decode_tok_s(run for run, its in zip(lane.runs, categories, strict=True) if its == task)
                for task in dict.fromkeys(categories)
            },
        }

    all_figures = list(map(figures, lanes))
    setting = {"model": info.model, "draft_model": info.draft_model, "path": info.path, "rule": rule}
    setting |= {"drafter": plain.speculation.drafter}
    totals = {"temperature": sampling.temperature, "prompts": len(categories), "plain_tok_s": plain_speed}
    return {**setting, **totals, **all_figures[-1], "lanes": all_figures}


def conditions(report: Figures) -> str:
    lossy = " (lossy)" * (report["rule"] in LOSSY_RULES)
    return f"{report['prompts']} prompts, temperature {report['temperature']:g}, {report['rule']} rule{lossy}"


def as_text(report: Figures) -> str:
    lanes = report["lanes"]
    plain = lanes[0]
    drafting = lanes[1:]
    overview = [["", "tok/s", "Speedup", "Mean k", "Accepted", "Same text"]]
    overview.append(["plain", f"{plain['decode_tok_s']:.1f}", "", "", "", ""])
    for lane in drafting:
        same = (
            "" if lane["identical_replies"] is None else f"{lane['identical_replies']} of {report['prompts']}"
        )
        speeds = [
            f"{lane['decode_tok_s']:.1f}",
            f"{lane['speedup']:.2f}x",
            f"{lane['mean_draft_length']:.1f}",
        ]
        overview.append([setting_name(lane["k"]), *speeds, f"{lane['accepted']} of {lane['drafted']}", same])

    by_task = [["Speedup by task", *(setting_name(lane["k"]) for lane in drafting)]]
    for task, base in plain["tok_s_by_task"].items():
        timed = [lane["tok_s_by_task"][task] for lane in drafting]
        by_task.append([task, *(f"{speed / base:.2f}x" if speed and base else "" for speed in timed)])

    places = range(min(max(len(lane["acceptance_by_position"]) for lane in drafting), SHOWN_POSITIONS))
    by_position = [["Kept at position", *(str(place + 1) for place in places)]]
    for lane in drafting:
        fractions = [f"{fraction:.0%}" for fraction in lane["acceptance_by_position"]] + [""] * len(places)
        by_position.append([setting_name(lane["k"]), *fractions[: len(places)]])

    bandwidth = (
        f"Plain decoding reads {report['weights_gb']:.3g} GB of weights a token: "
        f"{report['bandwidth_share']:.0%} of the measured {report['bandwidth_gb_s']:.0f} GB/s."
    )
    return "\n\n".join([conditions(report), *map(_table, (overview, by_task, by_position)), bandwidth])


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
