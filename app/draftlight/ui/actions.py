"""These actions of the page need its settings: they start a reply or an experiment."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from draftlight.chats.composer import Box
from draftlight.chats.conversation import Conversation
from draftlight.chats.prompting import request_for
from draftlight.chats.records import MESSAGE_BOX, Turn, UnsentFile
from draftlight.chats.samples import saved_samples
from draftlight.chats.storage.keeper import Keeper
from draftlight.lab.race import Race
from draftlight.lab.replays import SMALL_SAMPLE, prompt_samples
from draftlight.lab.tuning import Tuning
from draftlight.settings import ReplySettings
from draftlight_assets import read
from draftlight_backend.measure.comparison.records import Sample
from draftlight_backend.requests import Request
from draftlight_models.errors import DraftlightError

from .preferences import fields_for_k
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
        case {"name": "branch", "turn": str(turn_id), "index": int(index), "text": str(text)}:
            conversation.branch(conversation.turn(turn_id), index, text, settings, speculation)
            tab.steers.add(conversation)
        case {"name": "edit-reply", "turn": str(turn_id), "text": str(text)}:
            conversation.edit_reply(conversation.turn(turn_id), text, settings)
        case {"name": "race"}:
            tab.begin(Race(worker, _subject(conversation, settings), tab.settings.speculation(as_if_on=True)))
        case {"name": "tune"}:
            tab.experiments = {name: each for name, each in tab.experiments.items() if each.progress}
            tab.begin(Tuning(worker, partial(_samples, tabs.keeper, settings)))
        case {"name": "confirm"} if isinstance(tuning := tab.experiments.get(Tuning.KIND), Tuning):
            tab.begin(Race(worker, _subject(conversation, settings), tuning.take_up()))
        case {"name": "use"} if isinstance(tuning := tab.experiments.get(Tuning.KIND), Tuning):
            best = tuning.take_up()
            drafting = {"drafter": best.drafter, "tree": best.tree} if best.k else {}
            for name, value in (fields_for_k(best.k) | drafting).items():
                tab.change_setting(name, value)
        case _:
            raise DraftlightError("This page is out of date. Reload it.")


def _send(
    tab: Tab,
    conversation: Conversation,
    place: str,
    settings: ReplySettings,
    message: str,
    files: Sequence[UnsentFile],
) -> None:
    """This runs once the message can go, by when the speculation may have been changed."""
    conversation.send(message, files, settings, tab.settings.speculation(), place)
    tab.steers.add(conversation)


def _samples(keeper: Keeper, settings: ReplySettings, model: str) -> list[Sample]:
    keeper.flush()
    saved = saved_samples(keeper.store, model)
    if sum(len(each.reply) for each in saved) >= SMALL_SAMPLE:
        return saved
    return saved + prompt_samples(replace(settings, max_tokens=None, stop=()))


def _subject(conversation: Conversation, settings: ReplySettings) -> Request:
    """Takes the message in the box, else the chat's last one, else an example."""
    text, files = conversation.composer.boxes.get(MESSAGE_BOX, Box()).unsent()
    if unread := [file.name for file in files if file.is_being_read()]:
        raise DraftlightError(f"{unread[0]} is still being read. Try again in a moment.")
    turns = conversation.shown()
    record = conversation.record
    read_files = [file for file in files if not file.problem]
    if text.strip() or read_files:
        turns.append(conversation.new_turn(text, record.leaf, read_files, settings, record.removed))
    *history, last = turns or [Turn(read("prompts/examples.txt").splitlines()[0])]
    return request_for(history, last, settings)
