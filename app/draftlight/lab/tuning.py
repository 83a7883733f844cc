"""This experiment predicts each drafter's speed on the user's own replies, and recommends one setting."""

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING

from draftlight_backend.events import EngineInfo
from draftlight_backend.measure.comparison.records import LOOKUP, MTP, Ranked, Ranking, Recommendation, Sample
from draftlight_backend.requests import AUTO, Speculation
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import lasting_name, short_title
from draftlight_models.progress import Progress, size_in_words

from .charts import series_chart
from .experiment import Experiment
from .replays import basis

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

MOST_CHARTED = 6  # as many as the style sheet has colours for
HEADINGS = ("Drafter", "Auto", "Auto, no trees", "Best fixed k", "Memory")
TITLES = {LOOKUP: "Context lookup", MTP: "The MTP head"}


class Tuning(Experiment):
    KIND = "tune"

    def __init__(self, worker: Worker, samples_for: Callable[[str], list[Sample]]) -> None:
        """`samples_for` is given the name of the model in use."""
        super().__init__()
        self._worker = worker
        self._samples_for = samples_for
        self.ranking = Ranking()

    def take_up(self) -> Speculation:
        """Gives the recommended setting, and starts to load its draft unless that is in use."""
        best = self.ranking.recommendation()
        status = self._worker.status
        if not best or not isinstance(status, EngineInfo) or status.model != self.ranking.model:
            raise DraftlightError(f"That advice is for {self.ranking.model}, which is not loaded now.")
        if self._needs_loading(best):
            self._worker.slot.switch(PairChoice(status.model, best.draft))
        return best.speculation

    def _needs_loading(self, best: Recommendation) -> bool:
        status = self._worker.status
        loaded = status.draft_model if isinstance(status, EngineInfo) else None
        return best.draft not in (None, loaded and lasting_name(loaded))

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
        if not is_over or self._ended_by:
            return ""
        if not (best := ranking.recommendation()):
            return f"<p>The replies have only {ranking.tokens} tokens, which is too short to time.</p>"
        drafters = ranking.drafters
        series = [{k: each.speedup for k, each in one.by_k.items()} for one in drafters[:MOST_CHARTED]]
        left_out = (f"Left out {short_title(name)}: {reason}" for name, reason in ranking.left_out.items())
        return (
            f'{self._verdict(best)}<details id="predictions"><summary>All predictions</summary>'
            f'<table class="dl-ranking"><tr>{"".join(f"<th>{each}</th>" for each in HEADINGS)}</tr>'
            f"{''.join(map(_row, range(len(drafters)), drafters))}</table>"
            '<div class="dl-charts"><figure id="compare-chart"><figcaption>Speedup at each fixed k '
            f"<small>1× is plain decoding</small></figcaption>{series_chart(series)}</figure></div>"
            f"{''.join(f'<p>{escape(line)}</p>' for line in (basis(ranking), *left_out))}</details>"
        )

    def _verdict(self, best: Recommendation) -> str:
        k = best.speculation.k
        length = f"k = {k}" if k != AUTO else "Auto" if best.speculation.tree else "Auto, without trees"
        drafter = _title(best.draft or best.speculation.drafter.replace("auto", MTP))
        advice = f"<b>{length}</b>, with <b>{drafter}</b> drafting: about {best.speedup:.1f}× plain speed."
        loading = "Load it and " * self._needs_loading(best)
        race, use = (f"{loading}{label}".capitalize() for label in ("confirm by a race", "use it"))
        return (
            '<div class="dl-verdict" id="recommendation">'
            f"<p>Recommended: {advice if k else '<b>speculation off</b>, since no drafter pays here.'}</p>"
            + f'<button type="button" data-lab="confirm">{race}</button>' * bool(k)
            + f'<button type="button" class="dl-primary" data-lab="use">{use}</button></div>'
        )


def _title(name: str) -> str:
    return TITLES.get(name) or escape(short_title(name))


def _row(place: int, ranked: Ranked) -> str:
    cells = (
        f'<i></i><span title="{escape(ranked.name)}">{_title(ranked.name)}</span>',
        f"{ranked.auto:.2f}×",
        f"{ranked.auto_chains:.2f}×",
        f"{ranked.best.speedup:.2f}× <small>at {ranked.best_k}</small>",
        size_in_words(ranked.memory_bytes) if ranked.memory_bytes else "–",
    )
    return f'<tr data-series="{place}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
