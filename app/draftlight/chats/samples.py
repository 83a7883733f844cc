"""This gathers a model's latest saved replies, for a comparison of drafters to replay."""

import contextlib
from collections.abc import Iterator

from draftlight.settings import ReplySettings
from draftlight_backend.measure.comparison.records import FEWEST_TOKENS, MOST_REPLIES, MOST_TOKENS, Sample
from draftlight_models.errors import DraftlightError

from .prompting import request_for
from .records import ChatRecord, Turn
from .storage.store import ChatStore


def saved_samples(store: ChatStore, model: str) -> list[Sample]:
    """Takes only this model's replies, since another's are not what it would have said.

    They come chat by chat and oldest first, so that a draft's cache holds most of each next prompt.
    """
    samples = []
    for chat_id in store.chats_answered_by(model):
        with contextlib.suppress(DraftlightError):  # one damaged chat need not spoil the comparison
            for sample in _newest_first(store, store.open(chat_id), model):
                samples.append(sample)
                if len(samples) == MOST_REPLIES:
                    return samples[::-1]
    return samples[::-1]


def _newest_first(store: ChatStore, chat: ChatRecord, model: str) -> Iterator[Sample]:
    for turn in reversed(chat.turns.values()):
        if turn.model == model and len(turn.tokens) >= FEWEST_TOKENS and _is_the_models_own(turn):
            tokens = turn.tokens[:MOST_TOKENS]
            traces = store.traces(turn.id)
            with contextlib.suppress(DraftlightError, KeyError, TypeError):  # a trace or a setting is missing
                saved = turn.settings
                settings = ReplySettings(
                    saved["sampling"], saved["system"], thinking=saved["thinking"], effort=saved.get("effort")
                )
                request = request_for(chat.branch(turn.parent)[turn.left_out :], turn, settings)
                q = tuple(traces[index].q for index in range(len(tokens)))
                if not request.images:  # a replay knows only the prompt's ids
                    yield Sample(request, tuple(token.id for token in tokens), q)


def _is_the_models_own(turn: Turn) -> bool:
    """A lossy rule favours the draft that it was used with, and a branch repeats another reply's start."""
    return not turn.stats.lossy_rule and all(token.origin != "chosen" for token in turn.tokens)
