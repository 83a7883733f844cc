"""This finds how a drafter would have fared on a reply, from passes over many of its tokens at once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.requests import MAX_K, USUAL_K, Sampling
from draftlight_backend.running.prompt_cache import shared_prefix
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.probabilities import (
    penalised,
    stages_and_parameters,
    to_probabilities,
    top_token,
)
from draftlight_backend.speculation.chooser import LEAST_ACCEPTANCE
from draftlight_backend.speculation.decode import fixed_rounds
from draftlight_backend.speculation.drafters.copying import match_acceptance
from draftlight_backend.speculation.drafters.interface import ChatView
from draftlight_backend.speculation.drafters.retelling import Languages, RetokenizedChat
from draftlight_backend.speculation.drafters.spelling import whole_characters
from draftlight_backend.speculation.drafters.suffixes import SuffixIndex
from draftlight_backend.speculation.pair import Decoder

MOST_ROWS = 64  # each has logits for the whole vocabulary
LIKELIEST = 4  # a draft token and its runners-up
LIVE_TRIALS = 300
LIVE_TOKENS = 64  # of each reply

# For a round that begins at each of a reply's tokens, this gives each draft token's chance of being
# accepted if those before it are. It is empty where the drafter would not draft.
Matches = list[Sequence[float]]
Pause = Callable[[], None]  # is called between passes, and raises to cancel


class Transcript(NamedTuple):
    """A transcript is a sample in the target's tokens."""

    prompt: list[int]
    reply: list[int]
    q: Sequence[float]
    sampling: Sampling
    chat: ChatView


class Replay(NamedTuple):
    """What a drafter that runs a network made of each of a reply's tokens, as far as its context lasts."""

    chances: list[float]  # of being accepted
    length: int  # of the reply
    beliefs: Sequence[dict[int, float]] = ()  # p for its likeliest tokens, in order, and for the reply's own

    @property
    def matches(self) -> Matches:
        """Its draft token depends on the tokens before it, and not on where the round began."""
        return [self.chances[at : at + MAX_K] for at in range(self.length)]


def lookup_matches(transcript: Transcript) -> Matches:
    """A copied token is kept just if the reply has it, at any temperature."""
    index = SuffixIndex()
    for token in transcript.prompt:
        index.add(token)
    matches: Matches = []
    for at, token in enumerate(transcript.reply):
        length, follower = index.match
        copied = (index.tokens[follower : follower + MAX_K] * MAX_K)[:MAX_K]
        would_draft = match_acceptance(length) >= LEAST_ACCEPTANCE
        following = transcript.reply[at : at + MAX_K] if would_draft else []
        matches.append([float(drafted == real) for drafted, real in zip(copied, following, strict=False)])
        index.add(token)
    return matches


def model_replay(draft: Runner, transcript: Transcript, pause: Pause) -> Replay:
    """Under the exact rule, a token x comes out as an accepted draft token with probability min(p(x), q(x)).

    It comes out at all with probability q(x). So given the reply, it was accepted with the chance
    min(1, p(x) / q(x)), which needs only the q that the reply's trace has saved.
    """
    device = draft.step.device
    stages, values = stages_and_parameters(transcript.sampling, draft.vocabulary, device.type == "cpu")
    parameters = upload(values, device, torch.float32)
    chances: list[float] = []
    beliefs = []
    for logits in _logits(draft, transcript.prompt, transcript.reply, pause):
        done = len(chances)
        tokens = upload(transcript.reply[done : done + len(logits)], device)
        earlier = (upload(each, device) for each in (transcript.prompt, transcript.reply[:done]))
        counts = torch.stack([each.bincount(minlength=draft.vocabulary).float() for each in earlier])
        logits = penalised(logits, counts, tokens[:-1], parameters, stages)
        p = to_probabilities(logits, parameters, stages.for_draft())
        ids = torch.cat([p.topk(min(LIKELIEST, p.shape[1])).indices, tokens[:, None]], dim=1)
        rows = p.gather(1, ids).tolist()
        beliefs += [dict(zip(*each, strict=True)) for each in zip(ids.tolist(), rows, strict=True)]
        if stages.greedy:
            chances += (top_token(logits) == tokens).float().tolist()
        else:
            pairs = zip(rows, transcript.q[done:], strict=False)
            chances += [own / max(own, target) if own > 0 else 0.0 for (*_, own), target in pairs]
    return Replay(chances, len(transcript.reply), beliefs)


def text_replay(draft: Runner, languages: Languages, transcript: Transcript, pause: Pause) -> Replay:
    """A draft with another vocabulary is right until its own next token would be spelt otherwise."""
    ours, theirs = (language.speller for language in languages)
    chat = RetokenizedChat(*languages, transcript.prompt, transcript.chat)
    opening = chat.follow(transcript.prompt)
    ids = chat.follow(transcript.prompt + transcript.reply)
    start = max(shared_prefix(opening, ids), 1)
    predictions = [
        each for rows in _logits(draft, ids[:start], ids[start:], pause) for each in rows.argmax(-1).tolist()
    ]

    # Both spellings end with the reply, so offsets are counted from where its bytes begin.
    text = ours.text(transcript.reply)
    starts = [0, *accumulate(len(ours.bytes_of[token]) for token in transcript.reply)]
    chances = [1.0] * len(transcript.reply)
    at = len(text) - len(theirs.text(ids[start:]))
    for real, drafted in zip(ids[start:], predictions, strict=False):
        if drafted != real and 0 <= at < len(text):
            # The draft token may join the token before it, as "ning" does "run", and so spoil that one too.
            here = bisect_right(starts, at) - 1
            for first in {max(bisect_right(starts, at - 1) - 1, 0), here}:
                before = text[: starts[first]]
                predicted_text = whole_characters(before, text[starts[first] : at] + theirs.bytes_of[drafted])
                spelt = ours.tokens(before, predicted_text)
                num_right = shared_prefix(spelt, transcript.reply[first:])
                if first + num_right < len(chances) and (
                    num_right < len(spelt) or not theirs.bytes_of[drafted]
                ):
                    chances[first + num_right] = 0.0
        at += len(theirs.bytes_of[real])
    return Replay(chances[: bisect_right(starts, at) - 1], len(chances))


def _logits(draft: Runner, prompt: list[int], reply: list[int], pause: Pause) -> Iterator[Tensor]:
    """Yields the rows that predict the reply's tokens, for as long as the draft's context lasts."""
    tokens = (prompt + reply[:-1])[: draft.context] if reply else []
    if len(tokens) < len(prompt):
        return
    for _ in draft.prefill(prompt):
        pause()
    chunk = min(draft.step.max_rows, MOST_ROWS)
    for first in range(len(prompt) - 1, len(tokens), chunk):
        pause()
        end = min(first + chunk, len(tokens))
        yield draft.score(tokens[:end], rows=end - first).logits.float()


def live_replays(trial: Decoder, replies: Sequence[Transcript], pause: Pause) -> list[Replay]:
    """A trained drafter reads hidden states, which no saved reply holds. Its acceptance is measured live."""
    tried = accepted = 0
    for each in replies:
        if tried < LIVE_TRIALS:
            trial.target.invalidate()  # so that the drafter hears the prompt
            limit = min(len(each.reply), LIVE_TOKENS)
            for outcome in fixed_rounds(trial, each.prompt, USUAL_K, limit, each.sampling, each.chat, pause):
                tried += min(outcome.num_accepted + 1, outcome.num_drafted)
                accepted += outcome.num_accepted
    return [Replay([accepted / max(tried, 1)] * len(each.reply), len(each.reply)) for each in replies]
