"""This is the one decode loop. Plain decoding is a round with an empty draft."""

from collections.abc import Iterator

from draftlight_backend.events import Notice, Prefill
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.running.step_down import with_step_down
from draftlight_backend.sampling.constraint import UNGUIDED, Guidance

from .chat_view import ChatView
from .forced import GRAMMAR, fitted_to_grammar
from .generation import Generation
from .outcome import Outcome
from .pair import Pair
from .prefill import prefill
from .stopwatch import Stopwatch


def decode(
    pair: Pair,
    prompt: list[int],
    limit: int,
    sampling: Sampling,
    steering: Steering,
    logprobs: int | None = None,
    trace: bool = False,
    chat: ChatView | None = None,
    guidance: Guidance = UNGUIDED,
) -> Iterator[Prefill | Notice | Outcome]:
    """Plays rounds until `limit` tokens are out or the reply is cancelled. The caller spots end tokens."""
    pair.sampler.begin_reply(sampling, prompt, logprobs, trace, guidance)
    for drafter in pair.drafters:
        drafter.begin_reply(prompt, chat or ChatView((), None, len(prompt)))
    generation = Generation(list(prompt), len(prompt), len(prompt) + limit, pair.target.context)
    while generation.num_remaining > 0 and not steering.cancelled:
        speculation = steering.speculation.with_rule(sampling)
        next_round = play_round(pair, generation, speculation, steering)
        yield from with_step_down(pair.fast_paths, generation.tokens, next_round)


def play_round(
    pair: Pair, generation: Generation, speculation: Speculation, steering: Steering
) -> Iterator[Prefill | Notice | Outcome]:
    tokens = generation.tokens
    constraint = pair.sampler.constraint

    # Choose a drafter and a length, and let the models read what they have not seen.
    choice = pair.chooser.choose(generation, speculation)
    yield from choice.notices
    yield from prefill(pair.target, choice.to_prefill, tokens, steering)
    if steering.cancelled:
        return

    # Propose a chain of up to k tokens, and perhaps alternatives to them.
    pair.sampler.begin_round(len(tokens), speculation)
    stopwatch = Stopwatch(pair.sampler.device)
    tree = choice.propose(tokens, pair.sampler)
    if constraint and speculation.k:
        tree = fitted_to_grammar(tree, constraint, generation)
    stopwatch.end_draft()

    # Score the last token and the whole draft in one pass of the target.
    scores = pair.target.score(tokens, draft=tree.tokens(), parents=tree.parents())

    # Judge the draft: accept a path through it, and draw one token more.
    judgement = pair.sampler.judge(scores.logits, tree)

    # Commit the accepted tokens. The caches drop the rest.
    pair.target.commit(judgement.accepted, judgement.path)
    choice.commit(judgement, scores)
    drafter = choice.drafter_name or (GRAMMAR if tree.nodes else None)
    outcome = Outcome(judgement, speculation, drafter, len(tokens), stopwatch.stop())
    pair.chooser.learn(generation, choice, outcome)
    tokens += judgement.committed
    if constraint:
        constraint.advance(judgement.committed)
    yield outcome
