"""This is the one decode loop. Plain decoding is a round with an empty draft."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial

from draftlight_backend.events import Notice, Paused, Prefill, Resumed
from draftlight_backend.machine.timing import Stopwatch
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.running.step_down import with_step_down
from draftlight_backend.sampling.constraint import UNGUIDED, Guidance

from .drafters.interface import ChatView, Drafter
from .forced import GRAMMAR, fitted_to_grammar
from .outcome import Generation, Outcome
from .pair import Decoder

WARM_UP_ROUNDS = 2
TIMED_ROUNDS = 5


def decode(
    decoder: Decoder,
    prompt: list[int],
    limit: int,
    sampling: Sampling,
    steering: Steering,
    logprobs: int | None = None,
    trace: bool = False,
    chat: ChatView | None = None,
    guidance: Guidance = UNGUIDED,
) -> Iterator[Prefill | Notice | Paused | Resumed | Outcome]:
    """Plays rounds until `limit` tokens are out or the reply is cancelled. The caller spots end tokens."""
    decoder.sampler.begin_reply(sampling, prompt, logprobs, trace, guidance)
    for drafter in decoder.drafters:
        drafter.begin_reply(prompt, chat or ChatView((), None, len(prompt)))
    generation = Generation(list(prompt), len(prompt), len(prompt) + limit, decoder.target.context)
    while generation.num_remaining > 0 and not steering.cancelled:
        speculation = steering.speculation.with_rule(sampling)
        next_round = partial(play_round, decoder, generation, speculation, steering)
        yield from with_step_down(decoder.fast_paths, generation.tokens, next_round)
        if generation.num_remaining > 0 and not steering.cancelled:
            yield from give_way(decoder, steering)


def give_way(decoder: Decoder, steering: Steering) -> Iterator[Paused | Resumed]:
    """Lets other replies run, if this one's turn is over."""
    if _must_pause(decoder, steering):
        with decoder.paused():
            yield Paused()
        yield Resumed()


def _must_pause(decoder: Decoder, steering: Steering) -> bool:
    return steering.is_turn_over() and decoder.target.can_pause()


def play_round(
    decoder: Decoder, generation: Generation, speculation: Speculation, steering: Steering
) -> Iterator[Prefill | Notice | Outcome]:
    tokens = generation.tokens
    constraint = decoder.sampler.constraint

    # Choose a drafter and a length, and let the models read what they have not seen.
    choice = decoder.chooser.choose(generation, speculation)
    yield from choice.notices
    if not (yield from _prefill(decoder, choice.to_prefill, tokens, steering)):
        return

    # Propose a chain of up to k tokens, and perhaps alternatives to them.
    decoder.sampler.begin_round(len(tokens), speculation)
    stopwatch = Stopwatch(decoder.sampler.device)
    tree = choice.propose(tokens, decoder.sampler)
    if constraint and speculation.k:
        tree = fitted_to_grammar(tree, constraint, generation)
    stopwatch.end_draft()

    # Score the last token and the whole draft in one pass of the target.
    scores = decoder.target.score(tokens, draft=tree.tokens(), parents=tree.parents())

    # Verify the draft: accept a path through it, and draw one token more.
    judgement = decoder.sampler.judge(scores.logits, tree)

    # Commit the accepted tokens. The caches drop the rest.
    decoder.target.commit(judgement.accepted, judgement.path)
    drafter = GRAMMAR if tree.nodes else None
    if choice.offer:
        choice.offer.drafter.commit(judgement, scores)
        drafter = choice.offer.drafter.name
    timing = stopwatch.stop()._replace(host_s=decoder.target.step.host_s)
    outcome = Outcome(judgement, speculation, drafter, len(tokens), timing)
    decoder.chooser.learn(generation, choice, tree, outcome)
    tokens += judgement.committed
    if constraint:
        constraint.advance(judgement.committed)
    yield outcome


def _prefill(
    decoder: Decoder, drafters: Iterable[Drafter], tokens: list[int], steering: Steering
) -> Generator[Prefill, None, bool]:
    """Yields the target's progress. Gives False if the reply must stop or pause between two chunks."""
    readers = [decoder.target.prefill(tokens), *(drafter.prefill(tokens) for drafter in drafters)]
    for reader in readers:
        for num_chunks, num_cached in enumerate(reader):
            if reader is readers[0]:
                images = decoder.target.images
                yield Prefill(num_cached, len(tokens), images.share_encoded if images else None)
            if steering.cancelled or (num_chunks and _must_pause(decoder, steering)):
                return False
    return not steering.cancelled


def fixed_rounds(
    decoder: Decoder,
    tokens: list[int],
    k: int,
    limit: int,
    sampling: Sampling,
    chat: ChatView | None = None,
    pause: Callable[[], None] = lambda: None,
) -> Iterator[Outcome]:
    """Plays rounds only for their timings. The first is plain. `pause` may raise between passes to cancel."""
    limit = min(limit, decoder.target.context - len(tokens))
    for event in decode(decoder, tokens, limit, sampling, Steering(Speculation(k)), chat=chat):
        pause()
        if isinstance(event, Outcome):
            yield event


def calibrate(decoder: Decoder) -> None:
    """Gives the first reply a baseline, and `auto` its costs. This overwrites the models' caches."""
    for count in (WARM_UP_ROUNDS, TIMED_ROUNDS):
        decoder.chooser.plain_speed.clear()
        list(fixed_rounds(decoder, [0], 0, count, Sampling(temperature=0)))
    decoder.chooser.policy()
