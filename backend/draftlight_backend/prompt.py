"""Fitting a chat into the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.message import Message

REPLY_ROOM = 512


class PromptTooLong(DraftlightError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"The prompt has {size}, which leaves no room to reply in a context of {context}. "
            "Shorten it, or raise --context."
        )


class Prompt(NamedTuple):
    ids: list[int]
    left_out: int  # how many of the oldest messages


def fit_prompt(
    messages: Sequence[Message],
    encode: Callable[[Sequence[Message]], list[int]],
    context: int,
    limit: int | None,
) -> Prompt:
    """Leaves out the oldest turns until there is room to reply. The system prompt and last turn stay."""
    wanted_room = min(limit or REPLY_ROOM, REPLY_ROOM, max(context // 4, 1))
    system = [message for message in messages[:1] if message.role == "system"]
    turns = messages[len(system) :]
    starts = [0, *(index for index, message in enumerate(turns) if index and message.role == "user")]

    @cache
    def ids_from(start: int) -> list[int]:
        return encode([*system, *turns[start:]])

    def fits(start: int) -> bool:
        return len(ids_from(start)) + wanted_room <= context

    start = 0 if fits(0) else starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    return Prompt(with_room_to_reply(ids_from(start), context), start)


def with_room_to_reply(ids: list[int], context: int) -> list[int]:
    if not ids:
        raise DraftlightError("The prompt is empty.")
    if len(ids) >= context:
        raise PromptTooLong(f"{len(ids)} tokens", context)
    return ids
