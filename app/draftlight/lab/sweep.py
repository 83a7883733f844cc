"""The sweep times each k on the current chat."""

from dataclasses import replace

from draftlight.figures import setting_name
from draftlight_backend.measure.bench import SWEPT_LENGTHS, Lane, decode_tok_s, lanes_for, schedule
from draftlight_backend.requests import AUTO, Request, Speculation
from draftlight_backend.serving.worker import Worker
from draftlight_models.progress import Progress

from .charts import Level, bar_chart, line_chart
from .experiment import Experiment, prompt_line, repeatable

SWEEP_TOKENS = 48
PASSES = 2  # there and back, so that a drift of the machine favours no k


class Sweep(Experiment):
    KIND = "tune"

    def __init__(self, worker: Worker, request: Request, speculation: Speculation) -> None:
        super().__init__()
        self._worker = worker
        self._request = repeatable(request, SWEEP_TOKENS)
        self.lanes = lanes_for(replace(speculation, k=AUTO, rule="coupled"), SWEPT_LENGTHS, request.sampling)
        self._charts = ""

    def _run(self) -> None:
        for done, (request, speculation, run) in enumerate(schedule(self.lanes, [self._request] * PASSES)):
            self.progress = Progress(f"Timing {setting_name(speculation.k)}", done, PASSES * len(self.lanes))
            for event in list(self._events(self._worker, request, speculation)):  # a cancelled run is no run
                run.receive(event)
            self._charts = self._draw()

    def _speeds(self) -> dict[int | str, float]:
        return {lane.speculation.k: speed for lane in self.lanes if (speed := decode_tok_s(lane.runs))}

    def _draw(self) -> str:
        if not (speeds := self._speeds()):
            return ""
        fixed = {k: speed for k, speed in speeds.items() if isinstance(k, int) and k}
        levels = [Level(setting_name(k), speeds[k]) for k in (0, AUTO) if k in speeds]
        longest = max(self.lanes, key=_reach)
        fractions = [kept / tried for kept, tried in longest.acceptance_by_position()]
        places = [str(place + 1) for place in range(len(fractions))]
        notes = [f"{kept} of {tried} kept" for kept, tried in longest.acceptance_by_position()]
        return (
            f'<div class="dl-charts"><figure id="speed-chart"><figcaption>Tokens a second, by k</figcaption>'
            f"{line_chart(fixed, levels, max(SWEPT_LENGTHS))}</figure>"
            '<figure id="position-chart"><figcaption>Guesses kept, by place in the draft '
            "<small>of those reached</small></figcaption>"
            f"{bar_chart(places, fractions, notes=notes)}</figure></div>"
        )

    def _results(self, is_over: bool) -> str:
        speeds = self._speeds()
        verdict = ""
        if is_over and not self._ended_by:
            verdict = "<p>The reply is too short to time. Try a message with a longer answer.</p>"
            if 0 in speeds:
                best = max(speeds, key=lambda k: speeds[k])
                verdict = (
                    f"<p>Fastest here: <b>{setting_name(best)}</b>, at {speeds[best]:.1f} tok/s, "
                    f"{speeds[best] / speeds[0]:.2f}× plain speed.</p>"
                    f'<button type="button" class="dl-primary" id="apply-k" data-k="{best}">Use it</button>'
                )
        return f'{prompt_line(self._request)}<div class="dl-verdict">{verdict}</div>{self._charts}'


def _reach(lane: Lane) -> int:
    """`auto` drafts far only when it is sure, which would flatter the later places."""
    k = lane.speculation.k
    return k if isinstance(k, int) and any(run.rounds for run in lane.runs) else -1
