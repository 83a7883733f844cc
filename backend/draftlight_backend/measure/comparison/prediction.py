"""This predicts a drafter's speedup from its matches, and from rounds timed in the middle of a real reply.

Costs are multiples of the plain rounds timed beside them, so they still hold if the machine gets busier.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from draftlight_backend.machine.timing import Timing
from draftlight_backend.planning.costs import CostModel, DraftCosts, stop_chances, verify_curve
from draftlight_backend.requests import MAX_K
from draftlight_backend.speculation.decode import fixed_rounds
from draftlight_backend.speculation.drafters.interface import Offer
from draftlight_backend.speculation.drafters.lookup import LookupDrafter
from draftlight_backend.speculation.pair import Decoder
from draftlight_models.errors import DraftlightError

from .records import LENGTHS, Forecast
from .replay import Matches, Pause, Transcript

REPEATS = 5
DRAFT_LENGTHS = (2, 8)  # the time to draft is a straight line in k
ROOM = MAX_K + 2 + REPEATS  # the tokens that the timed rounds need after their start

PauseAt = Callable[[int, int], Pause]  # is given how many of how many steps are done


@dataclass
class Counts:
    """These are expected values, over all the ways in which the verdicts could have fallen."""

    tokens: int = 0  # after the first of each reply
    plain_rounds: float = 0.0
    drafted_rounds: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0


def count_rounds(replies: Iterable[Matches], k: int) -> Counts:
    """Plays each reply at a fixed k. Its first token is never drafted, and is in no figure."""
    counts = Counts()
    for matches in replies:
        counts.tokens += len(matches) - 1
        begins = [0.0, 1.0] + [0.0] * (len(matches) + k)  # the chance that a round begins at each token
        for at in range(1, len(matches)):
            if chances := matches[at][:k]:
                counts.drafted_rounds += begins[at]
            else:
                counts.plain_rounds += begins[at]
            for accepted, share in enumerate(stop_chances(chances)):
                chance = begins[at] * share
                begins[at + accepted + 1] += chance
                counts.accepted += chance * accepted
                counts.drafted += chance * (k if accepted < len(chances) else accepted)
    return counts


def forecasts(replies: list[Matches], round_costs: Mapping[int, float]) -> dict[int, Forecast]:
    """`round_costs` gives the time of a round at each k, as a multiple of a plain round's."""
    by_k = {}
    for k, cost in round_costs.items():
        counts = count_rounds(replies, k)
        speedup = counts.tokens / (counts.plain_rounds + counts.drafted_rounds * cost)
        by_k[k] = Forecast(speedup, counts.accepted / counts.drafted if counts.drafted else 0.0)
    return by_k


class Filler(LookupDrafter):
    """Verifying takes as long whatever the tokens are, so this copies some even where nothing matches."""

    def offer(self, tokens: list[int]) -> Offer:
        return super().offer(tokens)._replace(acceptance=1.0)


def time_verifying(pair: Decoder, transcript: Transcript, pause_at: PauseAt) -> CostModel:
    costs = _time_rounds(pair.with_only(Filler()), transcript, LENGTHS, lambda each: each.total_s, pause_at)
    return CostModel(verify_curve([0, *costs], [1.0, *(max(cost, 1.0) for cost in costs.values())]))


def time_drafting(trial: Decoder, transcript: Transcript, pause_at: PauseAt) -> DraftCosts:
    costs = _time_rounds(trial, transcript, DRAFT_LENGTHS, lambda each: each.draft_s, pause_at)
    if len(costs) < len(DRAFT_LENGTHS):
        raise DraftlightError("Its context is too short for these chats.")
    step, once = statistics.linear_regression(list(costs), list(costs.values()))
    step = max(step, 0)
    quick = trial.drafters[0].measure_costs()
    read = step * quick.read_s / max(quick.step_s, quick.read_s, 1e-9)
    return DraftCosts(step, read, block_s=max(once, -step))  # noise must not make a draft cost less than 0


def _time_rounds(
    trial: Decoder,
    transcript: Transcript,
    lengths: Sequence[int],
    part: Callable[[Timing], float],
    pause_at: PauseAt,
) -> dict[int, float]:
    tokens = transcript.prompt + transcript.reply
    start = max(
        min(len(tokens) - len(transcript.reply) // 2, trial.target.context - ROOM), len(transcript.prompt)
    )
    plain_s = []
    seconds: dict[int, list[float]] = defaultdict(list)
    for repeat in range(REPEATS):
        for k in lengths:
            before = tokens[: start + repeat]
            pause = pause_at(repeat, REPEATS)
            played = fixed_rounds(trial, before, k, k + 2, transcript.sampling, transcript.chat, pause)
            rounds = list(islice(played, 2))  # a plain one, and then one that drafts
            plain_s += [each.timing.total_s for each in rounds[:1]]
            seconds[k] += [part(each.timing) for each in rounds[1:] if each.num_drafted]
    return {k: _usual(each) / _usual(plain_s) for k, each in seconds.items() if each}


def _usual(seconds: list[float]) -> float:
    """Takes the lower quartile, since a stall only ever adds time, and a first pass has to warm up."""
    return max(sorted(seconds)[len(seconds) // 4], 1e-9)
