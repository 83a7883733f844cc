"""This builds the request for a turn, and checks that the model has room to reply."""

import re
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from draftlight.settings import ReplySettings
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.requests import Request
from draftlight_backend.serving.worker import NoModel, Worker
from draftlight_models.errors import DraftlightError
from draftlight_models.images import mark_of
from draftlight_models.text.message import Message

from .records import Attachment, Turn

# Each message goes with all earlier turns, and joining a long chat's tokens every time would be slow.
_cached_messages: WeakKeyDictionary[Turn, tuple[object, list[Message]]] = WeakKeyDictionary()


def request_for(history: Sequence[Turn], turn: Turn, settings: ReplySettings) -> Request:
    return with_turns(settings.request([]), history, turn)


def with_turns(request: Request, history: Sequence[Turn], turn: Turn) -> Request:
    messages = (
        *request.messages,
        *(message for each in history for message in messages_of(each)),
        _asked(turn),
    )
    images = (image for each in (*history, turn) for file in each.attachments for image in file.images)
    return replace(request, messages=messages, images=tuple(images))


def reply_request(history: Sequence[Turn], turn: Turn, settings: ReplySettings) -> Request:
    """Asks for a traced reply that goes on from whatever the turn's reply already holds."""
    continues = tuple(token.id for token in turn.tokens)
    return replace(request_for(history, turn, settings), trace=True, continues=continues)


def turns_holding(history: Sequence[Turn], messages: int) -> int:
    """Counts how many of the first turns make up that many messages."""
    turns = 0
    while messages > 0:
        messages -= len(messages_of(history[turns]))
        turns += 1
    return turns


def check_room(worker: Worker, turn: Turn, settings: ReplySettings) -> None:
    """Refuses a turn that would not fit even alone, while the user still has its text and files."""
    try:
        worker.whole_prompt(reply_request([], turn, settings))
    except NoModel:
        pass  # the engine will tell, once it has loaded
    except PromptTooLong as error:
        raise DraftlightError(_no_room(turn, error)) from error


def _no_room(turn: Turn, error: PromptTooLong) -> str:
    context = f"the context of {error.context} tokens"
    if turn.tokens:
        return f"This reply fills {context}. Choose a larger context under Models to continue it."
    names = ", ".join(each.name for each in turn.attachments if each.text or each.images)
    subject, advice = (f"With {names}, the", "Attach less") if names else ("The", "Shorten it")
    return (
        f"{subject} prompt has {error.size}, which leaves no room to reply in {context}. "
        f"{advice}, or choose a larger context under Models."
    )


def _asked(turn: Turn) -> Message:
    return Message("user", with_attachments(turn.message, turn.attachments))


def with_attachments(message: str, attachments: Sequence[Attachment]) -> str:
    """Returns the text that the model is given: the files, the images' marks, and then the message."""
    # Under a bare "File:", a small model often answers that it cannot open files.
    files = [f"Here is the text of {each.name}:\n{fenced(each.text)}" for each in attachments if each.text]
    scans = [
        f"Here is page {number} of {each.name}:\n{mark_of(image.digest)}"
        for each in attachments
        for number, image in zip(each.pages, each.images, strict=False)
    ]
    images = [mark_of(image.digest) for each in attachments if not each.pages for image in each.images]
    return "\n\n".join(filter(None, [*files, *scans, "".join(images) + message]))


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence, text.removesuffix("\n"), fence])


def messages_of(turn: Turn) -> list[Message]:
    """The template decides whether old reasoning is shown. A refused message must not spoil the next one."""
    state = (len(turn.tokens), turn.ending)
    cached_state, messages = _cached_messages.get(turn, (None, []))
    if cached_state != state:
        if answer := turn.answer():
            messages = [_asked(turn), Message("assistant", answer, reasoning=turn.reasoning())]
        else:
            messages = [] if turn.ending == "failed" else [_asked(turn)]
        _cached_messages[turn] = (state, messages)
    return messages
