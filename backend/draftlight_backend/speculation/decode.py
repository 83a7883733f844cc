"""The one decode loop. Plain decoding is a round with an empty draft."""

from collections.abc import Iterator
from dataclasses import dataclass

from draftlight_backend.events import Notice, Origin, Prefill
from draftlight_backend.requests import AUTO, MAX_K, Sampling, Speculation, Steering
from draftlight_backend.sampling.sampler import Judgement

from .auto.policy import Choice, Situation
from .drafters import Drafter, GoOn
from .drafters.model import READ_WITH_FIRST_STEP
from .pair import Pair
from .stopwatch import Stopwatch

DRAFT_CONTEXT_FULL = "The draft model's context is full, so the reply goes on without it."
# With a fixed k a seed must repeat its text, so the drafter is chosen from the tokens alone.
LEAST_MATCH, BETTER_THAN_MODEL = 2, 6


@dataclass(frozen=True)
class Outcome:
    """What one round committed."""

    judgement: Judgement
    speculation: Speculation  # with the rule filled in
    drafter: str | None
    context: int  # tokens before the round
    draft_s: float
    verify_s: float
    is_timed: bool  # whether those seconds are the round's alone

    @property
    def drafted(self) -> int:
        return len(self.judgement.drafted)

    @property
    def accepted(self) -> int:
        return len(self.judgement.committed) - 1

    @property
    def seconds(self) -> float:
        return self.draft_s + self.verify_s

    @property
    def tokens(self) -> list[tuple[int, Origin]]:
        *kept, own = self.judgement.committed
        origin: Origin = (
            "plain" if not self.drafted else "bonus" if len(kept) == self.drafted else "resampled"
        )
        accepted: list[tuple[int, Origin]] = [(token, "accepted") for token in kept]
        return [*accepted, (own, origin)]


def decode(
    pair: Pair,
    prompt: list[int],
    limit: int,
    sampling: Sampling,
    steering: Steering,
    logprobs: int | None = None,
    trace: bool = False,
) -> Iterator[Prefill | Notice | Outcome]:
    """Yields rounds until `limit` tokens are out or the reply is cancelled. End tokens are the caller's."""
    pair.sampler.begin_reply(sampling, prompt, logprobs, trace)
    pair.lookup.begin_reply(prompt)
    tokens, end, told = list(prompt), len(prompt) + limit, False
    while len(tokens) < end and not steering.cancelled:
        speculation = steering.speculation.with_rule(sampling)
        model = pair.model if speculation.k and speculation.drafter != "lookup" else None
        if model and len(tokens) > model.runner.context:
            model = None
            if not told:
                told = True
                yield Notice(DRAFT_CONTEXT_FULL)
        try:
            # The first token is never drafted: it shows sooner, and on a CPU it times plain decoding afresh.
            is_first = len(tokens) == len(prompt)
            room = 0 if is_first else min(end - len(tokens) - 1, MAX_K)  # the target adds one of its own
            choice = _choose(pair, speculation, tokens, room, has_model=model is not None)
            for cached in pair.target.prefill(tokens):
                yield Prefill(cached, len(tokens))
                if steering.cancelled:
                    return
            if model and _needs_model(pair, speculation, choice, is_first and limit > 1):
                # Within a reply, a CPU takes the few tokens that it has missed along in its first step.
                few = MAX_K + 1 if pair.sampler.may_read and not is_first else READ_WITH_FIRST_STEP
                if any(steering.cancelled for _ in model.runner.prefill(tokens, unless_within=few)):
                    return
            # A GPU is still reading the prompt when the first round starts.
            is_timed = not (is_first and pair.fast_paths.plan.device.is_gpu)
            outcome = _play_round(pair, speculation, choice, tokens, is_timed)
        except Exception as error:
            yield Notice(pair.fast_paths.step_down(error))  # raises if there is nothing slower to try
            continue
        yield outcome
        tokens += outcome.judgement.committed


def _choose(pair: Pair, speculation: Speculation, tokens: list[int], room: int, has_model: bool) -> Choice:
    if not speculation.k:
        return Choice("lookup", 0)
    may_copy = speculation.drafter != "model" or not pair.model
    match = pair.lookup.match_length(tokens) if may_copy else 0
    if speculation.k == AUTO:
        behind = pair.model.runner.missing(tokens) if pair.model and has_model else None
        sampler = pair.sampler
        return pair.policy().choose(
            Situation(len(tokens), room, match, behind, sampler.is_greedy, sampler.may_read)
        )
    k = min(int(speculation.k), room)
    if has_model and match < BETTER_THAN_MODEL:
        return Choice("model", k)
    return Choice("lookup", k if match >= LEAST_MATCH else 0)


def _needs_model(pair: Pair, speculation: Speculation, choice: Choice, reads_prompt: bool) -> bool:
    """A draft that is likely to be used reads the prompt before the first token, so that no round stalls."""
    if reads_prompt:
        return speculation.k != AUTO or not pair.policy().avoids_the_model()
    return choice.k > 0 and choice.drafter == "model"


def _play_round(
    pair: Pair, speculation: Speculation, choice: Choice, tokens: list[int], is_timed: bool
) -> Outcome:
    sampler, policy = pair.sampler, pair.policy() if speculation.k == AUTO else None
    drafter: Drafter = pair.model if pair.model and choice.drafter == "model" else pair.lookup
    go_on: GoOn | None = policy.go_on if policy and sampler.may_read else None
    was_current = bool(pair.model and pair.model.runner.missing(tokens) <= READ_WITH_FIRST_STEP)

    stopwatch = Stopwatch(sampler.device)
    sampler.begin_round(len(tokens), speculation.rule or "exact", speculation.threshold)
    draft = drafter.propose(tokens, choice.k, sampler, go_on) if choice.k else sampler.draft(0)
    stopwatch.split()
    judgement = sampler.judge(pair.target.logits(tokens, len(draft.tokens) + 1, draft.tokens), draft)
    pair.target.reveal(judgement.drafted)
    drafter.reveal(judgement.drafted)
    name = choice.drafter if judgement.drafted else None
    outcome = Outcome(judgement, speculation, name, len(tokens), *stopwatch.stop(), is_timed)

    if policy:
        if is_timed:
            policy.costs.record_verify(outcome.context, outcome.drafted, outcome.verify_s)
        if name == "model" and was_current:
            policy.costs.at(outcome.context).record_draft_step(outcome.draft_s / outcome.drafted)
        policy.learn(name, outcome.drafted, outcome.accepted, outcome.seconds)
        pair.lookup.match_length(tokens)
        for match, hit in pair.lookup.hindsight(judgement.committed):
            policy.learn_lookup(match, hit)
    return outcome
