"""This experiment ranks the drafters on disk by replaying saved replies, and shows the ranking."""

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING

from draftlight_backend.events import EngineInfo
from draftlight_backend.measure.comparison.records import LOOKUP, Ranked, Ranking, Sample
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import Cancelled
from draftlight_models.hub.identity import lasting_name, short_title
from draftlight_models.progress import Progress, size_in_words

from .charts import series_chart
from .experiment import Experiment
from .replays import assumptions, basis

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

MOST_CHARTED = 6  # as many as the style sheet has colours for
HEADINGS = ("Drafter", "Predicted speedup", "Best k", "Accepted", "Memory", "")
NONE_SAVED = "This model has no saved replies yet, so it answered the benchmark's prompts. "
KEEP_AUTO = (
    '<label class="dl-keep-auto"><input type="checkbox" id="keep-auto" checked> Leave k and the drafter on '
    "Auto, which adds lookup and trees, and is usually faster still</label>"
)


class Compare(Experiment):
    KIND = "compare"

    def __init__(self, worker: Worker, samples_for: Callable[[str], list[Sample]]) -> None:
        """`samples_for` is given the name of the model in use."""
        super().__init__()
        self._worker = worker
        self._samples_for = samples_for
        self.ranking = Ranking()

    def _run(self) -> None:
        self._worker.with_models(self._compare, self._steering)

    def _compare(self, engine: "ReplyEngine") -> None:
        from draftlight_backend.measure.comparison.ranking import Comparison  # torch has come with the model

        self._report(Progress("Reading the saved replies"))
        machine = self._worker.slot.loader.machine_for(None, self._report)
        Comparison(engine, machine, self.ranking, self._report).run(self._samples_for(engine.names[0]))

    def _report(self, progress: Progress) -> None:
        if self._steering.cancelled:  # by the user, or because the app is quitting
            raise Cancelled("Cancelled.")
        self.progress = progress

    def _results(self, is_over: bool) -> str:
        ranking = self.ranking
        if not (drafters := ranking.drafters):
            return ""
        series = [{k: each.speedup for k, each in one.by_k.items()} for one in drafters[:MOST_CHARTED]]
        rows = "".join(self._row(place, each, is_over) for place, each in enumerate(drafters))
        none_pays = is_over and drafters[0].best.speedup < 1
        return (
            '<p class="dl-note">None of these should beat plain decoding here.</p>'
            * none_pays
            + f'<div class="dl-ranking"><table><tr>{"".join(f"<th>{each}</th>" for each in HEADINGS)}</tr>'
            f"{rows}</table></div>{KEEP_AUTO * is_over}"
            '<div class="dl-charts"><figure id="compare-chart"><figcaption>Predicted speedup, by k '
            f"<small>1× is plain decoding</small></figcaption>{series_chart(series)}</figure></div>"
            f'<p class="dl-small-print">{NONE_SAVED * ranking.wrote_replies}{escape(basis(ranking))} '
            f"{assumptions(ranking)}</p>{_left_out(ranking)}"
        )

    def _row(self, place: int, ranked: Ranked, is_over: bool) -> str:
        status = self._worker.status
        info = status if isinstance(status, EngineInfo) else None
        is_loaded = bool(info and info.draft_model and lasting_name(info.draft_model) == ranked.name)
        needs_loading = ranked.name != LOOKUP and not is_loaded
        use = (
            f'<button type="button" data-use-drafter="{"lookup" if ranked.name == LOOKUP else "model"}" '
            f'data-k="{ranked.best_k}" data-model="{escape(self.ranking.model)}" '
            f'data-draft="{escape(ranked.name) * needs_loading}"{" class=dl-primary" * (not place)}>'
            "Use this</button>"
        )
        can_use = is_over and info is not None and info.model == self.ranking.model
        title = "Context lookup" if ranked.name == LOOKUP else short_title(ranked.name)
        cells = (
            f'<i></i><span title="{escape(ranked.name)}">{escape(title)}</span>'
            + " <small>loaded</small>" * is_loaded,
            f"<b>{ranked.best.speedup:.2f}×</b>",
            ranked.best_k,
            f"{ranked.best.acceptance:.0%}",
            size_in_words(ranked.memory_bytes) if ranked.memory_bytes else "none",
            use * can_use,
        )
        return f'<tr data-series="{place}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def _left_out(ranking: Ranking) -> str:
    items = "".join(
        f"<li><b>{escape(short_title(name))}</b>: {escape(reason)}</li>"
        for name, reason in ranking.left_out.items()
    )
    return items and f'<div class="dl-small-print" id="left-out">Left out:<ul>{items}</ul></div>'
