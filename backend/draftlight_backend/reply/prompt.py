"""This fits a chat into the context, by leaving out its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message

REPLY_ROOM = 512
# Prose has about 4 characters a token. A text with more than the second figure is refused unread.
USUAL_CHARACTERS_PER_TOKEN = 5
MOST_CHARACTERS_PER_TOKEN = 64
LEFT_OUT_NOTICE = "The chat outgrew the context, so its first {} messages were left out."

Encode = Callable[[Sequence[Message]], list[int]]


class PromptTooLong(DraftlightError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"The prompt has {size}, which leaves no room to reply in a context of {context}. "
            "Shorten it, or raise --context."
        )
        self.size = size
        self.context = context


class Prompt(NamedTuple):
    ids: list[int]
    left_out: int  # how many of the oldest messages


def prompt_room(context: int, limit: int | None = None) -> int:
    """Counts the tokens that a prompt may have, beside a reply of at most `limit`."""
    return context - min(limit or REPLY_ROOM, REPLY_ROOM, max(context // 4, 1))


def fit_prompt(messages: Sequence[Message], encode: Encode, context: int, limit: int | None) -> Prompt:
    """Leaves out the oldest turns until there is room to reply. The system prompt and last turn stay.

    A prompt that starts anew must be read anew, which takes a CPU half a minute. So the cut is made at the
    roundest turn that keeps at least half of what would fit. That turn seldom changes as the chat grows,
    and it follows from the messages alone, so a seed still repeats its reply.
    """
    check_characters([message.content for message in messages[-1:]], context)
    room = prompt_room(context, limit)
    system = [message for message in messages[:1] if message.role == "system"]
    history = messages[len(system) :]
    turn_starts = [0, *(index for index, message in enumerate(history) if index and message.role == "user")]
    last_turn = len(turn_starts) - 1

    @cache
    def ids_from(turn: int) -> list[int]:
        return encode([*system, *history[turn_starts[turn] :]])

    # The search starts from the chat's end and widens, so turns far out of reach are never tokenised.
    oldest = bisect_left(turn_starts, _first_within(history, room * USUAL_CHARACTERS_PER_TOKEN), hi=last_turn)
    while oldest > 0 and len(ids_from(oldest)) <= room:
        oldest = max(2 * oldest - last_turn - 1, 0)

    def first_turn_within(length: int) -> int:
        return bisect_left(range(last_turn), True, lo=oldest, key=lambda turn: len(ids_from(turn)) <= length)

    cut = 0
    if len(ids_from(oldest)) > room:
        earliest = first_turn_within(room)
        halfway = (len(ids_from(last_turn)) + room) // 2
        cuts = range(earliest, first_turn_within(halfway))
        cut = max(cuts, key=lambda turn: turn & -turn, default=earliest)  # by its largest power of two
    return Prompt(with_room_to_reply(ids_from(cut), context), turn_starts[cut])


def check_characters(texts: Iterable[str], context: int) -> None:
    """Refuses a text that cannot possibly fit, since tokenising it would take seconds."""
    characters = sum(map(len, texts))
    if characters > context * MOST_CHARACTERS_PER_TOKEN:
        raise PromptTooLong(f"{characters} characters", context)


def with_room_to_reply(ids: list[int], context: int) -> list[int]:
    if not ids:
        raise DraftlightError("The prompt is empty.")
    if len(ids) >= context:
        raise PromptTooLong(f"{len(ids)} tokens", context)
    return ids


def _first_within(messages: Sequence[Message], characters: int) -> int:
    """Gives the index from which the last messages have at most this many characters together."""
    for index in reversed(range(len(messages))):
        characters -= len(messages[index].content) + 1
        if characters < 0:
            return index + 1
    return 0
