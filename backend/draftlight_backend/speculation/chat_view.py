"""A chat view tells the drafters what the target's prompt was made from."""

from dataclasses import dataclass

from draftlight_models.text.message import Message, Tool


@dataclass(frozen=True)
class ChatView:
    messages: tuple[Message, ...]  # those that fitted the context; none for a raw prompt
    thinking: bool | None  # as the target's template was told
    reply_start: int  # where the reply begins in the target's tokens, before any that are continued
    suggested: tuple[int, ...] = ()  # ids that the reply may well repeat, though they are not in the prompt
    tools: tuple[Tool, ...] = ()
