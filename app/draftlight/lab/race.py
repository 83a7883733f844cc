"""The race records one reply plainly and speculatively, so that the page can play both side by side."""

import secrets
import time
from dataclasses import replace
from html import escape
from itertools import zip_longest

from draftlight.figures import setting_name
from draftlight_backend.measure.bench import Run
from draftlight_backend.requests import Request, Speculation, Steering
from draftlight_backend.serving.slot import POLL_S
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Progress

from .experiment import Experiment

RACE_TOKENS = 128
FEWEST_TIMED = 16  # tokens
PROMPT_SHOWN = 160


class Race(Experiment):
    KIND = "race"

    def __init__(self, worker: Worker, request: Request, speculation: Speculation) -> None:
        super().__init__()
        self._worker = worker
        # With one seed under the coupled rule, both lanes write the same text.
        seed = secrets.randbits(32) if request.sampling.seed is None else request.sampling.seed
        sampling = replace(request.sampling, seed=seed)
        self._request = replace(
            request, sampling=sampling, max_tokens=request.max_tokens or RACE_TOKENS, cold=True
        )
        self._chosen = replace(speculation, rule="coupled")
        self.lanes = (Run(), Run())  # plain, and then speculative

    def _run(self) -> None:
        slot = self._worker.slot
        while slot.attempt:  # the draft that is to race may be on its way
            self._check_wanted()
            time.sleep(POLL_S)
            if slot.error and not slot.attempt:
                raise DraftlightError(slot.error)
        limit = self._request.max_tokens or 0
        for number, lane in enumerate(self.lanes):
            label = "Recording speculation" if number else "Recording plain decoding"
            self._steering = Steering(self._chosen if number else replace(self._chosen, k=0))
            self._check_wanted()
            for event in self._worker.events(self._request, self._steering):
                self._check_wanted()
                lane.receive(event)
                self.progress = Progress(label, number * limit + len(lane.tokens) // 8 * 8, 2 * limit)

    def _results(self, is_over: bool) -> str:
        asked = " ".join(self._request.messages[-1].content.split())
        prompt = f'<p class="dl-prompt">{escape(asked[:PROMPT_SHOWN])}{"…" * (len(asked) > PROMPT_SHOWN)}</p>'
        if not is_over or self._ended_by:
            return prompt
        plain, fast = self.lanes
        pairs = zip_longest(plain.token_ids, fast.token_ids)
        split = next((index for index, (a, b) in enumerate(pairs) if a != b), None)
        text = "Both lanes wrote the same text."
        if split is not None:
            text = f"The lanes part at token {split + 1}, marked below: rounding broke a near tie."
        return (
            f'{prompt}<div class="dl-verdict"><p>{_verdict(plain, fast)} {text}</p>'
            '<button type="button" id="replay">Replay</button></div>'
            f'<div class="dl-lanes">{_lane(plain, "Plain", split)}'
            f"{_lane(fast, f'Speculative, {setting_name(self._chosen.k)}', split)}</div>"
        )


def _clock(lane: Run) -> float:
    """Gives the seconds that the lane shows at its end, which include the hidden end token's pass."""
    return round(lane.stats.decode_s, 3)


def _verdict(plain: Run, fast: Run) -> str:
    if not all(_clock(lane) and lane.stats.decoded >= FEWEST_TIMED for lane in (plain, fast)):
        return "The reply is too short to time."
    speedup = (fast.stats.decoded / _clock(fast)) / (plain.stats.decoded / _clock(plain))
    basis = f"{_clock(plain):.3f} s against {_clock(fast):.3f} s"
    if plain.stats.decoded != fast.stats.decoded:
        basis = "by tokens a second, since the lanes differ in length"
    return f'<b id="race-speedup"{" data-slower" * (speedup < 1)}>{speedup:.2f}×</b> plain speed: {basis}.'


def _lane(lane: Run, name: str, split: int | None) -> str:
    spans = "".join(
        f'<span data-mark="{token.origin}" data-at="{at:.3f}"{" data-split" * (index == split)}>'
        f"{escape(token.text)}</span>"
        for index, (token, at) in enumerate(zip(lane.tokens, lane.times, strict=True))
    )
    stats = lane.stats
    return (
        f'<section class="dl-lane" data-clock="{_clock(lane)}">'
        f'<h3>{name}<span role="timer">{_clock(lane):.3f} s</span></h3>'
        f'<div class="dl-lane-text" tabindex="0">{spans}</div>'
        f'<p class="dl-figures"><span><b data-speed>{stats.decode_tok_s or 0:.1f}</b> tok/s</span>'
        f"<span><b>{stats.rounds}</b> passes</span>"
        f"<span><b>{stats.first_token_s or 0:.2f} s</b> to first token</span></p></section>"
    )
