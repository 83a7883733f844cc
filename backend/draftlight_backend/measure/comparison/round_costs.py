"""This times single rounds in the middle of a real reply, as multiples of the plain rounds between them.

A ratio still holds if the machine gets busier while one candidate after another is timed.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from draftlight_backend.machine.graphs import upload
from draftlight_backend.requests import MAX_K, Speculation, Steering
from draftlight_backend.sampling.probabilities import point_masses
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.verify import Draft
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.drafters.interface import Drafter, Offer, ShouldContinue
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.speculation.pair import Pair
from draftlight_backend.speculation.stopwatch import Timing

from .records import LENGTHS
from .replay import Pause, Transcript

REPEATS = 5
DRAFT_LENGTHS = (2, 8)  # the time to draft is a straight line in k
ROOM = MAX_K + 2 + REPEATS  # the tokens that the timed rounds need after their start

PauseAt = Callable[[int, int], Pause]  # is given how many of how many steps are done


class Filler(Drafter):
    """Checking a draft takes as long whatever its tokens are, so this drafts any at no cost."""

    name = "lookup"

    def offer(self, tokens: list[int]) -> Offer:
        return Offer(self, 1.0)

    def propose(
        self, tokens: list[int], k: int, sampler: Sampler, should_continue: ShouldContinue | None
    ) -> Draft:
        copied = upload((tokens * k)[-k:], sampler.device)
        return Draft(copied, point_masses(copied, sampler.vocabulary))


class TrialPair(Pair):
    """This shares a pair's target, with a drafter and a chooser of its own, so the pair learns nothing."""

    def __init__(self, pair: Pair, drafter: Drafter) -> None:
        vars(self).update(vars(pair))
        self.drafters = [drafter]
        self._choosers = {}


def verify_costs(pair: Pair, transcript: Transcript, pause_at: PauseAt) -> dict[int, float]:
    """Gives the cost of a round at each k, if drafting is next to free, as it is for lookup."""
    costs = _costs(TrialPair(pair, Filler()), transcript, LENGTHS, lambda timing: timing.total_s, pause_at)
    return {k: max(cost, 1.0) for k, cost in costs.items()}


def draft_costs(pair: Pair, drafter: Drafter, transcript: Transcript, pause_at: PauseAt) -> dict[int, float]:
    """Gives what drafting adds to a round. It is empty if the drafter's context is too short to time it."""
    costs = _costs(
        TrialPair(pair, drafter), transcript, DRAFT_LENGTHS, lambda timing: timing.draft_s, pause_at
    )
    if len(costs) < len(DRAFT_LENGTHS):
        return {}
    step, once = statistics.linear_regression(list(costs), list(costs.values()))
    return {k: max(once + max(step, 0) * k, 0) for k in LENGTHS}


def _costs(
    pair: Pair,
    transcript: Transcript,
    lengths: Sequence[int],
    part: Callable[[Timing], float],
    pause_at: PauseAt,
) -> dict[int, float]:
    tokens = transcript.prompt + transcript.reply
    start = max(
        min(len(tokens) - len(transcript.reply) // 2, pair.target.context - ROOM), len(transcript.prompt)
    )
    plain_s = []
    seconds: dict[int, list[float]] = defaultdict(list)
    for repeat in range(REPEATS):
        for k in lengths:
            rounds = _two_rounds(pair, tokens[: start + repeat], k, transcript, pause_at(repeat, REPEATS))
            plain_s += [each.timing.total_s for each in rounds[:1]]
            seconds[k] += [part(each.timing) for each in rounds[1:] if each.num_drafted]
    return {k: _usual(each) / _usual(plain_s) for k, each in seconds.items() if each}


def _two_rounds(pair: Pair, tokens: list[int], k: int, transcript: Transcript, pause: Pause) -> list[Outcome]:
    """The first round is always plain, and the second drafts k tokens."""
    steering = Steering(Speculation(k, rule="exact"))
    limit = min(k + 2, pair.target.context - len(tokens))
    rounds = []
    for event in decode(pair, tokens, limit, transcript.sampling, steering, chat=transcript.chat):
        pause()
        if isinstance(event, Outcome):
            rounds.append(event)
            steering.cancelled = len(rounds) == 2
    return rounds


def _usual(seconds: list[float]) -> float:
    """Takes the lower quartile, since a stall only ever adds time, and a first pass has to warm up."""
    return max(sorted(seconds)[len(seconds) // 4], 1e-9)
