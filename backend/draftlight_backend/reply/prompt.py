"""Fitting a chat into the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message

REPLY_ROOM = 512
LEFT_OUT_NOTICE = "The chat outgrew the context, so its first {} messages were left out."


class PromptTooLong(DraftlightError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"The prompt has {size}, which leaves no room to reply in a context of {context}. "
            "Shorten it, or raise --context."
        )
        self.size, self.context = size, context


class Prompt(NamedTuple):
    ids: list[int]
    left_out: int  # how many of the oldest messages


def fit_prompt(
    messages: Sequence[Message],
    encode: Callable[[Sequence[Message]], list[int]],
    context: int,
    limit: int | None,
) -> Prompt:
    """Leaves out the oldest turns until there is room to reply. The system prompt and last turn stay.

    A prompt that starts anew must be read anew, which takes a CPU half a minute. So the cut is made at the
    roundest turn that keeps at least half of what would fit. That turn seldom changes as the chat grows,
    and it follows from the messages alone, so a seed still repeats its reply.
    """
    room = context - min(limit or REPLY_ROOM, REPLY_ROOM, max(context // 4, 1))
    system = [message for message in messages[:1] if message.role == "system"]
    turns = messages[len(system) :]
    starts = [0, *(index for index, message in enumerate(turns) if index and message.role == "user")]

    @cache
    def ids_from(turn: int) -> list[int]:
        return encode([*system, *turns[starts[turn] :]])

    def first_within(length: int) -> int:
        return bisect_left(range(len(starts) - 1), True, key=lambda turn: len(ids_from(turn)) <= length)

    cut = 0
    if len(ids_from(0)) > room:
        earliest, needed = first_within(room), len(ids_from(len(starts) - 1))
        cuts = range(earliest, first_within((needed + room) // 2))
        cut = max(cuts, key=lambda turn: turn & -turn, default=earliest)  # its largest power of two
    return Prompt(with_room_to_reply(ids_from(cut), context), starts[cut])


def with_room_to_reply(ids: list[int], context: int) -> list[int]:
    if not ids:
        raise DraftlightError("The prompt is empty.")
    if len(ids) >= context:
        raise PromptTooLong(f"{len(ids)} tokens", context)
    return ids
