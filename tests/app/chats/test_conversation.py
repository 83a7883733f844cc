import threading
from dataclasses import replace

import pytest

from draftlight.chats.conversation import Conversation
from draftlight.chats.prompting import request_for
from draftlight.chats.records import ChatRecord, Turn
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.preferences import Preferences
from draftlight.ui.tabs import Tabs
from draftlight_backend.events import Token
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_backend.serving.line import Job
from draftlight_backend.serving.worker import Worker
from draftlight_models.hub.choice import PairChoice
from tests.support.processes import wait_for
from tests.support.replies import always_copying, request, says, scripted


def test_a_reply_is_not_continued_by_a_model_that_is_switched_in_first(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    loader = Loader(LoadOptions())
    loader.load = lambda choice, report: replace(scripted(says("abcdef")), names=["new" if choice else "old"])
    loader.download = lambda choice, *_: choice
    worker, may_go_on = Worker(loader, lambda status: None), threading.Event()
    worker.start()
    chat = Conversation(ChatRecord(), worker, Keeper(None))
    settings = ReplySettings({"temperature": 0}, max_tokens=2)
    chat.send("?", [], settings, Speculation(0))
    wait_for(lambda: not chat.running)

    worker.submit(Job(request(), Steering(Speculation(0)), lambda event: may_go_on.wait(60)))
    worker.slot.switch(PairChoice("new"))
    wait_for(worker.slot.attempt.downloaded.is_set)
    (turn,) = chat.shown()
    chat.resume(turn, settings, Speculation(0))
    may_go_on.set()
    wait_for(lambda: not chat.running)
    assert (turn.answer(), turn.model) == ("ab", "old") and "switched" in turn.error
    assert worker.close(30)


def test_an_earlier_reply_that_has_grown_is_sent_as_it_now_stands():
    def sent():
        return [message.content for message in request_for([turn], Turn("next"), ReplySettings()).messages]

    turn = Turn("hi")
    assert sent() == ["hi", "next"]
    turn.ending = "failed"
    assert sent() == ["next"]
    turn.tokens.append(Token(1, "a", "plain"))
    assert sent() == ["hi", "a", "next"]


def test_an_earlier_replys_reasoning_is_left_to_the_template():
    turn = Turn("hi", tokens=[Token(1, "Hm.", "plain", reasoning=True), Token(2, "Yes.", "plain")])
    answer = request_for([turn], Turn("next"), ReplySettings()).messages[1]
    assert (answer.content, answer.reasoning) == ("Yes.", "Hm.")


@pytest.mark.parametrize("deleted", ["nothing", "the chat", "the turn"])
def test_history_forgets_what_is_deleted(tmp_path, monkeypatch, deleted):
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    always_copying(monkeypatch)
    loader = Loader(LoadOptions())
    loader.load = lambda choice, report: scripted(says("abcdefghijklmnop"))
    worker, keeper = Worker(loader, lambda status: None), Keeper(None)
    worker.start()
    tabs = Tabs(worker, keeper, Preferences(keeper, ReplySettings(), {}))

    def new_chat():
        chat = tabs.new_chat()
        chat.send("?", [], ReplySettings({"temperature": 0}), Speculation(history=True))
        wait_for(lambda: not chat.running)
        return chat

    first = new_chat()
    if deleted == "the chat":
        tabs.delete(first.record.id)
    elif deleted == "the turn":
        first.delete_turn(first.shown()[0])
    (turn,) = new_chat().shown()
    assert any(each.drafter == "history" for each in turn.rounds) == (deleted == "nothing")
    assert worker.close(30)
