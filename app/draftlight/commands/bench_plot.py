"""This draws a benchmark's figures as a picture."""

import importlib.util
from pathlib import Path

from draftlight.figures import setting_name
from draftlight_backend.requests import AUTO
from draftlight_models.errors import DraftlightError

from .bench_report import Figures, conditions

FORMATS = (".png", ".svg", ".pdf")
FIXED = "#0f766e"
CHOSEN = "#4f46e5"
PLAIN = "#63666c"


def check_plot_path(path: Path) -> None:
    """Refuses a bad path before the benchmark starts, since that takes minutes."""
    if path.suffix.lower() not in FORMATS:
        raise DraftlightError(f"The plot's name must end in {', '.join(FORMATS)}, unlike {path}.")
    if not path.parent.is_dir():
        raise DraftlightError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not importlib.util.find_spec("matplotlib"):
        raise DraftlightError("--plot needs matplotlib, which is not installed.")


def save_plot(report: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(
        f"{report['model']} ({report['path']}): {conditions(report)}", fontsize=10, parse_math=False
    )
    by_k, by_task, by_position = figure.subplots(1, 3)
    plain, *drafting = report["lanes"]

    fixed = sorted((lane["k"], lane["decode_tok_s"]) for lane in drafting if lane["k"] != AUTO)
    if fixed:
        by_k.plot(*zip(*fixed, strict=True), "o-", color=FIXED, label="fixed k")
    by_k.axhline(plain["decode_tok_s"], color=PLAIN, linestyle=":", label="plain")
    if report["k"] == AUTO:
        by_k.axhline(report["decode_tok_s"], color=CHOSEN, linestyle="--", label="auto")
    highest = max(lane["decode_tok_s"] for lane in report["lanes"])
    by_k.set(title="Speed", xlabel="k", ylabel="tok/s", ylim=(0, 1.1 * highest), xticks=[k for k, _ in fixed])
    by_k.legend(loc="lower right")

    bases = plain["tok_s_by_task"]
    speeds = report["tok_s_by_task"]
    speedups = {task: speeds[task] / base for task, base in bases.items() if base and speeds[task]}
    bars = by_task.barh(range(len(speedups)), list(speedups.values()), color=CHOSEN)
    by_task.bar_label(bars, fmt="%.2fx", padding=3)
    by_task.set_yticks(range(len(speedups)), list(speedups), parse_math=False)
    by_task.axvline(1, color=PLAIN, linestyle=":")
    by_task.set(title=f"Speedup by task, {setting_name(report['k'])}", xmargin=0.15)
    by_task.invert_yaxis()

    longest = max(drafting, key=lambda lane: 0 if lane["k"] == AUTO else lane["k"])
    fractions = [100 * fraction for fraction in longest["acceptance_by_position"]]
    places = range(1, len(fractions) + 1)
    by_position.bar(places, fractions, color=FIXED)
    by_position.set(
        title=f"Acceptance by position, {setting_name(longest['k'])}", xlabel="place in the draft"
    )
    by_position.set(ylabel="% kept of those reached", ylim=(0, 100), xticks=places)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise DraftlightError(f"Cannot write {path}: {error.strerror}.") from error
