"""Images and scanned pages go with a chat's messages, and stay with the chat."""

import json
import sqlite3
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from PIL import Image

from draftlight.chats.conversation import Conversation
from draftlight.chats.exchange.json_file import from_json, to_json
from draftlight.chats.exchange.markdown_export import to_markdown
from draftlight.chats.records import MESSAGE_BOX, ChatRecord
from draftlight.chats.storage.keeper import Keeper
from draftlight.cli import main
from draftlight.settings import ReplySettings
from draftlight.ui.views.export_html import to_html
from draftlight_backend.requests import Speculation
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from tests.support.documents import pdf, words
from tests.support.pictures import noise, saved
from tests.support.processes import wait_for
from tests.support.replies import load
from tests.support.seeing import write_seer

SETTINGS = ReplySettings(max_tokens=2)
PHOTO = noise(0, (60, 40))
PAGES = [Image.new("RGB", (60, 80), (40 * number, 0, 0)) for number in range(1, 7)]
SCAN = saved(PAGES[0], "PDF", save_all=True, append_images=PAGES[1:])


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return write_seer(tmp_path_factory.mktemp("seer"), "smolvlm")


@pytest.fixture
def open_chat(seer, tmp_path):
    opened = []

    def start(chat_id=None, model=seer):
        for worker, keeper in opened[-1:]:
            worker.close(30)
            keeper.close()
        worker = Worker(SimpleNamespace(load=lambda *_: load(model, context=2000)), lambda status: None)
        opened.append((worker, keeper := Keeper(tmp_path / "chats.sqlite")))
        worker.start()
        worker.wait_until_loaded()
        return Conversation(keeper.store.open(chat_id) if chat_id else ChatRecord(), worker, keeper)

    yield start
    opened[-1][0].close(30)
    opened[-1][1].close()


def attach(chat, name, data):
    chat.composer.attach(MESSAGE_BOX, name, data)
    wait_for(lambda: not any(file.is_being_read() for file in chat.composer.boxes[""].files.values()))


def say(chat, text):
    chat.composer.send(
        MESSAGE_BOX, text, [], partial(chat.send, settings=SETTINGS, speculation=Speculation())
    )
    wait_for(lambda: not chat.running and not chat.composer.boxes[""].held)
    assert not chat.shown()[-1].error
    return chat.shown()[-1]


def test_an_image_outlasts_restarts_versions_and_exports_and_goes_with_its_last_turn(open_chat, tmp_path):
    chat = open_chat()
    attach(chat, "a.png", PHOTO.data)
    chat = open_chat(chat.record.id)
    wait_for(lambda: chat.composer.boxes[""].images())
    first = say(chat, "what?")
    chat.regenerate(first, SETTINGS, Speculation())
    wait_for(lambda: not chat.running)
    assert say(chat, "and?").prompt_tokens > first.prompt_tokens > 100

    chat = open_chat(chat.record.id)
    exported = to_json(chat.record)
    assert len(json.loads(exported)["blobs"]) == 1
    for record in (chat.record, from_json(exported.encode(), "a.json")):
        assert [[each.images[0].data for each in turn.attachments] for turn in record.turns.values()] == [
            [PHOTO.data]
        ] * 2 + [[]]
    assert "](data:image/jpeg;base64," in to_markdown(chat.record) and '<img src="data:' in to_html(
        chat.record
    )
    with pytest.raises(DraftlightError, match=r"images\[0\] should name one of the blobs"):
        from_json(json.dumps(json.loads(exported) | {"blobs": {}}).encode(), "a.json")

    for left in (1, 0):
        chat.delete_turn(next(iter(chat.record.turns.values())))
        chat = open_chat(chat.record.id)
        with closing(sqlite3.connect(tmp_path / "chats.sqlite")) as db:
            assert db.execute("SELECT count(*) FROM blobs").fetchone() == (left,)


def test_a_damaged_image_costs_only_itself(open_chat, tmp_path):
    chat = open_chat()
    attach(chat, "a.png", PHOTO.data)
    say(chat, "what?")
    open_chat()
    with closing(sqlite3.connect(tmp_path / "chats.sqlite")) as db, db:
        db.execute("UPDATE blobs SET data = x'00'")
    ((file,),) = (turn.attachments for turn in open_chat(chat.record.id).shown())
    assert not file.images and "damaged" in file.notes[0]


def pages_of(turn):
    """Tells each image's page by its colour."""
    shown = [
        round(image.pixels().getpixel((9, 9))[0] / 40) for each in turn.attachments for image in each.images
    ]
    assert shown == [number for each in turn.attachments for number in each.pages]
    return shown


def test_scanned_pages_go_as_images_when_they_are_named_or_picked(open_chat):
    chat = open_chat()
    attach(chat, "scan.pdf", SCAN)
    assert pages_of(say(chat, "What is on page 5?")) == [5]
    assert pages_of(say(chat, "Are you sure?")) == []
    chat = open_chat(chat.record.id)
    assert pages_of(say(chat, "Compare page 5 with the last page.")) == [6]
    chat.composer.narrow(MESSAGE_BOX, chat.composer.kept(MESSAGE_BOX)[0].id, "2")
    assert pages_of(say(chat, "And this?")) == [2]

    chat = open_chat()
    attach(chat, "scan.pdf", SCAN)
    turn = say(chat, "Summarise it.")
    assert pages_of(turn) == [1, 2, 3, 4] and "Not given: pages 5–6." in turn.attachments[0].parts

    chat = open_chat()
    attach(chat, "mixed.pdf", pdf(words(b"Some text"), b""))
    assert [len(say(chat, text).attachments[0].images) for text in ("What?", "And page 2?")] == [0, 1]


@pytest.mark.parametrize(("name", "data"), [("a.png", PHOTO.data), ("scan.pdf", SCAN)], ids=["image", "scan"])
def test_a_model_that_cannot_see_refuses_and_the_file_stays(open_chat, pair, name, data):
    chat = open_chat(model=pair[0])
    attach(chat, name, data)
    with pytest.raises(DraftlightError, match="target cannot see images"):
        say(chat, "what?")
    assert not chat.record.turns and chat.composer.boxes[""].files


def test_generate_takes_an_image(seer, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(PHOTO.data)
    flags = ["--model", str(seer), "--attach", str(tmp_path / "a.png"), "--json", "--max-tokens", "2"]
    assert main(["generate", "what?", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["attachments"][0]["name"] == "a.png" and len(result["prompt_token_ids"]) > 7 * 16
