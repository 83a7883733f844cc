"""This finds how a drafter would have fared on a reply, from passes over many of its tokens at once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.requests import MAX_K, Sampling
from draftlight_backend.running.prefixes import shared_prefix
from draftlight_backend.running.runner import Runner
from draftlight_backend.sampling.probabilities import (
    penalised,
    stages_and_parameters,
    to_probabilities,
    top_token,
)
from draftlight_backend.speculation.chat_view import ChatView
from draftlight_backend.speculation.chooser import LEAST_ACCEPTANCE
from draftlight_backend.speculation.drafters.lookup import MATCH_ACCEPTANCES, match_group
from draftlight_backend.speculation.drafters.retelling import Language, Retelling
from draftlight_backend.speculation.drafters.spelling import whole_characters
from draftlight_backend.speculation.drafters.suffixes import SuffixIndex

MOST_ROWS = 64  # each has logits for the whole vocabulary

# For a round that begins at each of a reply's tokens, this gives each guess's chance of being kept if those
# before it are. It is empty where the drafter would not draft.
Matches = list[Sequence[float]]
Pause = Callable[[], None]  # is called between passes, and raises to cancel


class Transcript(NamedTuple):
    """A transcript is a sample in the target's tokens."""

    prompt: list[int]
    reply: list[int]
    q: Sequence[float]
    sampling: Sampling
    chat: ChatView


def lookup_matches(transcript: Transcript) -> Matches:
    """A copied token is kept just if the reply has it, at any temperature."""
    index = SuffixIndex()
    for token in transcript.prompt:
        index.add(token)
    matches: Matches = []
    for at, token in enumerate(transcript.reply):
        length, follower = index.match
        copied = (index.tokens[follower : follower + MAX_K] * MAX_K)[:MAX_K]
        would_draft = MATCH_ACCEPTANCES[match_group(length)] >= LEAST_ACCEPTANCE
        following = transcript.reply[at : at + MAX_K] if would_draft else []
        matches.append([float(guess == real) for guess, real in zip(copied, following, strict=False)])
        index.add(token)
    return matches


def model_matches(draft: Runner, transcript: Transcript, pause: Pause) -> Matches:
    """Under the exact rule, a token x comes out as a kept guess with probability min(p(x), q(x)).

    It comes out at all with probability q(x). So given the reply, its guess was kept with the chance
    min(1, p(x) / q(x)), which needs only the q that the reply's trace has saved.
    """
    device = draft.step.device
    stages, values = stages_and_parameters(transcript.sampling, draft.vocabulary, device.type == "cpu")
    parameters = upload(values, device, torch.float32)
    chances: list[float] = []
    for logits in _logits(draft, transcript.prompt, transcript.reply, pause):
        done = len(chances)
        tokens = upload(transcript.reply[done : done + len(logits)], device)
        earlier = (upload(each, device) for each in (transcript.prompt, transcript.reply[:done]))
        counts = torch.stack([each.bincount(minlength=draft.vocabulary).float() for each in earlier])
        logits = penalised(logits, counts, tokens[:-1], parameters, stages)
        if stages.greedy:
            chances += (top_token(logits) == tokens).float().tolist()
        else:
            p = to_probabilities(logits, parameters, stages.for_draft()).gather(1, tokens[:, None])[:, 0]
            pairs = zip(p.tolist(), transcript.q[done:], strict=False)
            chances += [own / max(own, target) if own > 0 else 0.0 for own, target in pairs]
    return _as_matches(chances, len(transcript.reply))


def text_matches(
    draft: Runner, languages: tuple[Language, Language], transcript: Transcript, pause: Pause
) -> Matches:
    """A draft with another vocabulary is right until its own next token would be spelt otherwise."""
    ours, theirs = (language.speller for language in languages)
    retelling = Retelling(*languages, transcript.prompt, transcript.chat)
    opening = retelling.follow(transcript.prompt)
    ids = retelling.follow(transcript.prompt + transcript.reply)
    start = max(shared_prefix(opening, ids), 1)
    guesses = [
        each for rows in _logits(draft, ids[:start], ids[start:], pause) for each in rows.argmax(-1).tolist()
    ]

    # Both spellings end with the reply, so offsets are counted from where its bytes begin.
    text = ours.text(transcript.reply)
    starts = [0, *accumulate(len(ours.bytes_of[token]) for token in transcript.reply)]
    chances = [1.0] * len(transcript.reply)
    at = len(text) - len(theirs.text(ids[start:]))
    for real, guess in zip(ids[start:], guesses, strict=False):
        if guess != real and 0 <= at < len(text):
            # The guess may join the token before it, as "ning" does "run", and so spoil that one too.
            here = bisect_right(starts, at) - 1
            for first in {max(bisect_right(starts, at - 1) - 1, 0), here}:
                before = text[: starts[first]]
                guessed = whole_characters(before, text[starts[first] : at] + theirs.bytes_of[guess])
                spelt = ours.tokens(before, guessed)
                num_right = shared_prefix(spelt, transcript.reply[first:])
                if first + num_right < len(chances) and (
                    num_right < len(spelt) or not theirs.bytes_of[guess]
                ):
                    chances[first + num_right] = 0.0
        at += len(theirs.bytes_of[real])
    return _as_matches(chances[: bisect_right(starts, at) - 1], len(chances))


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


def _as_matches(chances: list[float], length: int) -> Matches:
    """A model's guess depends on the tokens before it, and not on where the round began."""
    return [chances[at : at + MAX_K] for at in range(length)]
