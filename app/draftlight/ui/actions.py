"""These actions of the page need its settings: they start a reply or an experiment."""

from collections.abc import Mapping

from draftlight.chats.prompting import request_for
from draftlight.chats.records import Turn
from draftlight.lab.race import Race
from draftlight.lab.sweep import Sweep
from draftlight.settings import ReplySettings
from draftlight_assets import read
from draftlight_backend.requests import Request, Speculation
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError

from .tabs import Tab


def act(
    tab: Tab,
    worker: Worker,
    action: Mapping[str, str],
    typed: str,
    settings: ReplySettings,
    speculation: Speculation,
) -> None:
    """`typed` is the text in the message box."""
    conversation = tab.conversation
    match action:
        case {"name": "send"}:
            conversation.send(typed, tab.attachments, settings, speculation)
            tab.attachments = []
        case {"name": "edit", "turn": turn_id, "message": message}:
            conversation.redo(conversation.turn(turn_id), message, settings, speculation)
        case {"name": "regenerate", "turn": turn_id}:
            turn = conversation.turn(turn_id)
            conversation.redo(turn, turn.message, settings, speculation)
        case {"name": "continue", "turn": turn_id}:
            conversation.resume(conversation.turn(turn_id), settings, speculation)
        case {"name": "race"}:
            tab.begin(Race(worker, _subject(tab, typed, settings), speculation))
        case {"name": "tune"}:
            tab.begin(Sweep(worker, _subject(tab, typed, settings), speculation))
        case _:
            raise DraftlightError("This page is out of date. Reload it.")


def _subject(tab: Tab, typed: str, settings: ReplySettings) -> Request:
    """Takes the message in the box, else the chat's last one, else an example."""
    turns = tab.conversation.shown()
    if typed.strip() or tab.attachments:
        turns.append(Turn(typed, attachments=tuple(tab.attachments)))
    *history, last = turns or [Turn(read("prompts/examples.txt").splitlines()[0])]
    return request_for(history, last, settings)
