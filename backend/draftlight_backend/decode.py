"""The one decode loop. Plain decoding is a round with an empty draft."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from draftlight_models.errors import DraftlightError

from .drafters import Drafter
from .events import Notice, Origin, Prefill
from .requests import Steering
from .runner import Runner
from .sampling import Sampler
from .verify import NO_DRAFT, Draft, verify

DRAFT_CONTEXT_FULL = "The draft model's context is full, so the reply goes on without it."


@dataclass(frozen=True)
class Outcome:
    """What one round committed."""

    tokens: list[tuple[int, Origin]]  # the accepted draft tokens, then one of the target's
    drafted: int
    context: int  # tokens before the round
    seconds: float


def decode(
    target: Runner,
    drafters: Mapping[str, Drafter],
    prompt: list[int],
    limit: int,
    sampler: Sampler,
    steering: Steering,
) -> Iterator[Prefill | Notice | Outcome]:
    """Yields rounds until `limit` tokens are out or the reply is cancelled. End tokens are the caller's."""
    for cached in target.prefill(prompt):
        yield Prefill(cached, len(prompt))
        if steering.cancelled:
            return

    tokens, end, told = list(prompt), len(prompt) + limit, False
    while len(tokens) < end and not steering.cancelled:
        speculation = steering.speculation
        drafter = drafters[speculation.drafter]
        k = min(speculation.k, end - len(tokens) - 1)  # the target adds one of its own
        if k and len(tokens) > drafter.context:
            k = 0
            if not told:
                told = True
                yield Notice(DRAFT_CONTEXT_FULL)
        if k and any(steering.cancelled for _ in drafter.prepare(tokens)):
            return

        began = time.perf_counter()
        # The first token is never drafted: it shows sooner, and its pass times plain decoding afresh.
        draft = drafter.propose(tokens, k, sampler) if k and len(tokens) > len(prompt) else NO_DRAFT
        committed = _verify_round(target, tokens, draft, sampler)
        yield Outcome(committed, len(draft.tokens), len(tokens), time.perf_counter() - began)
        tokens += [token for token, _ in committed]


def _verify_round(
    target: Runner, tokens: list[int], draft: Draft, sampler: Sampler
) -> list[tuple[int, Origin]]:
    proposed, rows = [*tokens, *draft.tokens], len(draft.tokens) + 1
    logits = target.logits(proposed, rows)
    if logits.sum().isnan():
        raise DraftlightError(
            "The model gave NaN scores. Its weights are damaged, or it needs a wider --dtype."
        )
    uniforms = [sampler.uniform() for _ in range(rows)]
    accepted, token = verify(draft, sampler.probabilities(logits, proposed), uniforms)
    origin: Origin = "plain" if rows == 1 else "bonus" if accepted == rows - 1 else "resampled"
    kept: list[tuple[int, Origin]] = [(t, "accepted") for t in draft.tokens[:accepted]]
    return [*kept, (token, origin)]
