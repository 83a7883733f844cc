"""The one decode loop. Plain decoding is a round with an empty draft."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from .drafters import Drafter
from .events import Notice, Origin, Prefill
from .pair import Pair
from .requests import Sampling, Steering
from .sampler import Scored

DRAFT_CONTEXT_FULL = "The draft model's context is full, so the reply goes on without it."


@dataclass(frozen=True)
class Outcome:
    """What one round committed."""

    tokens: list[tuple[int, Origin]]  # the accepted draft tokens, then one of the target's
    logprobs: list[Scored]
    drafted: int
    context: int  # tokens before the round
    seconds: float


def decode(
    pair: Pair,
    prompt: list[int],
    limit: int,
    sampling: Sampling,
    steering: Steering,
    logprobs: int | None = None,
) -> Iterator[Prefill | Notice | Outcome]:
    """Yields rounds until `limit` tokens are out or the reply is cancelled. End tokens are the caller's."""
    pair.sampler.begin_reply(sampling, prompt, logprobs)
    tokens, end, told = list(prompt), len(prompt) + limit, False
    while len(tokens) < end and not steering.cancelled:
        speculation = steering.speculation
        drafter = pair.drafters[speculation.drafter]
        k = min(speculation.k, end - len(tokens) - 1)  # the target adds one of its own
        if k and len(tokens) > drafter.context:
            k = 0
            if not told:
                told = True
                yield Notice(DRAFT_CONTEXT_FULL)
        try:
            for cached in pair.target.prefill(tokens):
                yield Prefill(cached, len(tokens))
                if steering.cancelled:
                    return
            if k and any(steering.cancelled for _ in drafter.prepare(tokens)):
                return
            # The first token is never drafted: it shows sooner, and on a CPU it times plain decoding afresh.
            outcome = _play_round(pair, drafter, tokens, k if len(tokens) > len(prompt) else 0)
        except Exception as error:
            yield Notice(pair.fast_paths.step_down(error))  # raises if there is nothing slower to try
            continue
        yield outcome
        tokens += [token for token, _ in outcome.tokens]


def _play_round(pair: Pair, drafter: Drafter, tokens: list[int], k: int) -> Outcome:
    began, sampler = time.perf_counter(), pair.sampler
    sampler.begin_round()
    draft = drafter.propose(tokens, k, sampler) if k else sampler.draft(0)
    logits = pair.target.logits(tokens, len(draft.tokens) + 1, draft.tokens)
    drafted, (*accepted, last), logprobs = sampler.judge(logits, draft)
    pair.target.reveal(drafted)
    drafter.reveal(drafted)

    origin: Origin = "plain" if not drafted else "bonus" if accepted == drafted else "resampled"
    kept: list[tuple[int, Origin]] = [(token, "accepted") for token in accepted]
    return Outcome([*kept, (last, origin)], logprobs, len(drafted), len(tokens), time.perf_counter() - began)
