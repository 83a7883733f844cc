"""These actions of the page need its settings: they start a reply or an experiment."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from draftlight.chats.composer import Box
from draftlight.chats.conversation import Conversation
from draftlight.chats.prompting import request_for
from draftlight.chats.records import MESSAGE_BOX, Attachment, Turn
from draftlight.chats.samples import saved_samples
from draftlight.chats.storage.keeper import Keeper
from draftlight.lab.compare import Compare
from draftlight.lab.race import Race
from draftlight.lab.replays import prompt_samples
from draftlight.lab.sweep import Sweep
from draftlight.settings import ReplySettings
from draftlight_assets import read
from draftlight_backend.measure.comparison.records import Sample
from draftlight_backend.requests import Request
from draftlight_models.errors import DraftlightError

from .tabs import Tab, Tabs


def act(tabs: Tabs, tab: Tab, conversation: Conversation, action: Mapping[str, object]) -> None:
    worker = tabs.worker
    settings = tab.settings.reply(conversation.record.system, conversation.record.preset)
    speculation = tab.settings.speculation()
    match action:
        case {"name": "send", "place": str(place), "text": str(text), "refused": list(refused)}:
            start = partial(_send, tab, conversation, place, settings)
            conversation.composer.send(place, text, refused, start)
        case {"name": "regenerate", "turn": str(turn_id)}:
            conversation.regenerate(conversation.turn(turn_id), settings, speculation)
            tab.steers.add(conversation)
        case {"name": "continue", "turn": str(turn_id)}:
            conversation.resume(conversation.turn(turn_id), settings, speculation)
            tab.steers.add(conversation)
        case {"name": "branch", "turn": str(turn_id), "index": int(index), "option": int(option)}:
            conversation.branch(conversation.turn(turn_id), index, option, settings, speculation)
            tab.steers.add(conversation)
        case {"name": "race"}:
            tab.begin(Race(worker, _subject(conversation, settings), speculation))
        case {"name": "tune"}:
            tab.begin(Sweep(worker, _subject(conversation, settings), speculation))
        case {"name": "compare"}:
            tab.begin(Compare(worker, partial(_samples, tabs.keeper, settings)))
        case _:
            raise DraftlightError("This page is out of date. Reload it.")


def _send(
    tab: Tab,
    conversation: Conversation,
    place: str,
    settings: ReplySettings,
    message: str,
    attachments: Sequence[Attachment],
) -> None:
    """This runs once the message's files are read, by when the speculation may have been changed."""
    conversation.send(message, attachments, settings, tab.settings.speculation(), place)
    tab.steers.add(conversation)


def _samples(keeper: Keeper, settings: ReplySettings, model: str) -> list[Sample]:
    keeper.flush()
    return saved_samples(keeper.store, model) or prompt_samples(replace(settings, max_tokens=None, stop=()))


def _subject(conversation: Conversation, settings: ReplySettings) -> Request:
    """Takes the message in the box, else the chat's last one, else an example."""
    text, files = conversation.composer.boxes.get(MESSAGE_BOX, Box()).unsent()
    if unread := [file.name for file in files if file.is_being_read()]:
        raise DraftlightError(f"{unread[0]} is still being read. Try again in a moment.")
    attachments = tuple(conversation.composer.room.fitted([file for file in files if file.text], text))
    turns = conversation.shown()
    if text.strip() or attachments:
        turns.append(Turn(text, attachments=attachments))
    *history, last = turns or [Turn(read("prompts/examples.txt").splitlines()[0])]
    return request_for(history, last, settings)
