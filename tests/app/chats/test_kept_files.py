"""A file stays with its chat: what each later message is given of it."""

import random
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from draftlight.chats import composer
from draftlight.chats.conversation import Conversation
from draftlight.chats.exchange.json_file import from_json, to_json
from draftlight.chats.records import MESSAGE_BOX, Attachment, ChatRecord, UnsentFile
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.views.turn import Place, TurnView
from draftlight.ui.views.unsent import Boxes
from draftlight_backend.requests import Speculation
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from tests.support.chats import add_turn
from tests.support.processes import wait_for
from tests.support.replies import certain, scripted
from tests.support.serving import Tap

FACTS = {9: "The quokka sleeps in hut 4.", 27: "The ferry leaves at dawn.", 38: "The safe opens with 5821."}
PAGES = [f"{'Nothing of note. ' * 60}{FACTS.get(page, '')} {'All is well. ' * 30}" for page in range(1, 51)]
REPORT = "\f".join(PAGES)
SETTINGS = ReplySettings(max_tokens=2)


@pytest.fixture
def start(monkeypatch):
    """Opens a chat on a model whose tokens are bytes. Each file's text is its bytes, and has a note."""
    monkeypatch.setattr(
        composer,
        "read_file",
        lambda name, data, _: UnsentFile("", name, text=data.decode(), notes=("<Blank>",)),
    )
    workers = []

    def open_chat(context=20_000, record=None, before_load=lambda: None):
        tap = Tap(scripted(lambda tokens: certain(120), context=context))
        loader = SimpleNamespace(load=lambda *_: before_load() or tap)
        workers.append(Worker(loader, lambda status: None))
        workers[-1].start()
        chat = Conversation(record or ChatRecord(), workers[-1], keeper)
        chat.tap = tap
        return chat

    with closing(Keeper(None)) as keeper:
        open_chat.keeper = keeper
        yield open_chat
        assert all(worker.close(30) for worker in workers)


def post(chat, text, place=MESSAGE_BOX, **files):
    for name, contents in files.items():
        chat.composer.attach(place, f"{name}.pdf", contents.encode())
    chat.composer.send(
        place, text, [], partial(chat.send, settings=SETTINGS, speculation=Speculation(0), place=place)
    )


def answered(chat):
    """Gives the last message as the model got it."""
    wait_for(lambda: not any(box.held for box in list(chat.composer.boxes.values())) and not chat.running)
    assert chat.shown()[-1].ending == "length"
    return chat.tap.requests[-1].messages[-1].content


def say(chat, text, place=MESSAGE_BOX, **files):
    post(chat, text, place, **files)
    return answered(chat)


def prompt(chat, number=-1):
    return bytes(chat.tap.replies[number][0].prompt_token_ids).decode()


def kept(chat):
    return [file.name for file in chat.composer.kept(MESSAGE_BOX)]


def test_each_question_gets_a_few_passages_of_its_own_and_the_earlier_prompt_stands(start):
    chat = start(context=100_000)  # which would hold all of it
    for question, page in [("When is the ferry?", 27), ("What opens the safe?", 38), ("The quokka?", 9)]:
        given = say(chat, question, **({"report": REPORT} if page == 27 else {}))
        assert [fact in given for fact in FACTS.values()] == [each == page for each in FACTS]
        assert len(given) < 1500
    assert prompt(chat, 2).startswith(prompt(chat, 1)) and prompt(chat, 1).startswith(prompt(chat, 0))
    assert to_json(chat.record).count("All is well") < 1.5 * REPORT.count("All is well")  # stored once

    assert say(chat, "And the ferry again?") == "And the ferry again?"
    assert chat.shown()[-1].attachments[0].parts.endswith("An earlier message has that text.")
    assert say(chat, "Thanks! Summarise that.") == "Thanks! Summarise that."
    assert chat.shown()[-1].attachments[0].parts == "No passage matches the message."
    assert f"[Page 27]\n{PAGES[26]}" in say(chat, "Read me page 27.")


@pytest.mark.parametrize("seed", range(2))
def test_what_was_given_is_given_again_exactly_when_the_context_has_lost_it(start, seed):
    rng = random.Random(seed)
    chat = start(context=3000)
    say(chat, "The ferry?", report=REPORT, note="Bring a torch.")
    for _ in range(12):
        word, page = rng.choice([("quokka", 9), ("ferry", 27), ("safe", 38)])
        say(chat, f"The {word}?" + "!" * rng.randrange(500))
        assert FACTS[page] in prompt(chat) and "Bring a torch." in prompt(chat)
    texts = [each.text for turn in chat.shown() for each in turn.attachments]
    assert chat.shown()[-1].left_out and 1 < texts.count("Bring a torch.") < 12


def test_a_file_outlives_a_restart_and_an_export_until_it_is_removed(start):
    chat = start()
    say(chat, "The ferry?", report=REPORT)
    chat = start(record=from_json(to_json(start.keeper.store.open(chat.record.id)).encode(), "a.json"))
    assert FACTS[38] in say(chat, "The safe?")
    chips = Boxes().of(chat, None)[MESSAGE_BOX]["files"]
    assert "report.pdf" in chips and "&lt;Blank&gt;" in chips
    assert "&lt;Blank&gt;" in TurnView(chat.shown()[0]).pieces(Place())["files"][0]

    chat.composer.detach(MESSAGE_BOX, chat.composer.kept(MESSAGE_BOX)[0].id)
    start.keeper.flush()
    chat = start(record=from_json(to_json(start.keeper.store.open(chat.record.id)).encode(), "a.json"))
    assert say(chat, "The quokka?") == "The quokka?"
    assert FACTS[9] in say(chat, "The quokka?", report=REPORT) and kept(chat) == ["report.pdf"]


def test_files_follow_the_version_on_show(start):
    chat = start()
    say(chat, "The ferry?", report=REPORT)
    asked = say(chat, "The safe?")
    first, second = chat.shown()
    assert FACTS[9] in say(chat, "The quokka?", second.id) and FACTS[38] not in prompt(chat)

    chat.composer.write(first.id, "Hello")
    chat.composer.detach(first.id, next(iter(chat.composer.boxes[first.id].files)))
    say(chat, "Hello", first.id, note="Bring a torch.")
    assert kept(chat) == ["note.pdf"]
    chat.show_version(second)
    assert kept(chat) == ["report.pdf"]

    chat.composer.detach(MESSAGE_BOX, chat.composer.kept(MESSAGE_BOX)[0].id)
    chat.regenerate(second, SETTINGS, Speculation(0))
    assert answered(chat) == asked and kept(chat) == []


def test_the_files_of_an_old_chat_stay_with_it(start):
    record = ChatRecord("Old")
    note = Attachment("note.txt", "Bring a torch.")
    report = Attachment("report.pdf", f"[Page 27]\n{FACTS[27]}", source=REPORT, parts="Page 27.")
    add_turn(record, "The ferry?", "At dawn.", attachments=(note, report))
    add_turn(record, "Again?", "At dawn.", attachments=(report,))
    chat = start(record=record)
    assert kept(chat) == ["note.txt", "report.pdf"]
    assert FACTS[38] in say(chat, "The safe?") and prompt(chat).count("Bring a torch.") == 1


def test_kept_files_never_crowd_out_a_message(start):
    chat = start(context=1000)
    for number in range(4):
        assert str(number) * 500 in say(chat, "Read it.", **{f"part{number}": str(number) * 500})
    assert len(kept(chat)) == 4


def test_a_message_waits_for_a_model_to_measure_its_files_and_comes_back_if_none_loads(start):
    record = ChatRecord("Old")
    add_turn(record, "Hello", "Hi.", attachments=(Attachment("report.pdf", "", source=REPORT),))
    may_load = threading.Event()

    def fail():
        may_load.wait(60)
        raise DraftlightError("No memory.")

    chat = start(record=record, before_load=lambda: not may_load.wait(60))
    failing = start(record=replace(record, id="b", turns=dict(record.turns)), before_load=fail)
    for each in (chat, failing):
        post(each, "The safe?")
        assert len(each.shown()) == 1
    may_load.set()
    assert FACTS[38] in answered(chat)
    assert wait_for(lambda: failing.composer.boxes[MESSAGE_BOX].returned)[1:] == ("The safe?", "No memory.")
