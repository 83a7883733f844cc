import io
import signal

import pytest

from draftlight.cli import main
from draftlight.commands.terminal import TokenPrinter
from tests.support.replies import certain, says, scripted
from tests.support.serving import Tap


@pytest.fixture
def chat(monkeypatch, capsys):
    tap = Tap(scripted(*[lambda tokens: certain(120)] * 2))
    monkeypatch.setattr("draftlight.commands.chat.Loader.load", lambda *_: tap)

    def run(typed, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return tap, main(["chat", *flags]), *capsys.readouterr()

    run.tap = tap
    return run


def test_a_piped_chat_keeps_its_history_and_obeys_commands(chat):
    typed = "one\n/spec off\ntwo\\\nlines\n/k 5\n/spec\n/spec\n/new\n//three\n/k 99\n/what\n/quit\nunread\n"
    tap, status, output, errors = chat(typed, "--max-tokens=8", "-k3")
    assert output == "xxxxxxxx\n" * 3
    assert [[m.content for m in r.messages] for r in tap.requests] == [
        ["one"],
        ["one", "x" * 8, "two\nlines"],
        ["/three"],
    ]
    assert [max(getattr(event, "drafted", 0) for event in events) for events in tap.replies] == [3, 0, 5]
    assert status == 1 and "from 0 to 16" in errors and "/help" in errors


def test_thinking_is_switched_only_where_there_is_a_switch(chat):
    assert "no thinking switch" in chat("/think off\n")[3]
    chat.tap.engine.template.can_switch_thinking = True
    tap, status, _, _ = chat("a\n/think off\nb\n/think on\nc\n", "--max-tokens=1")
    assert (status, [request.thinking for request in tap.requests]) == (0, [None, False, True])


def test_earlier_reasoning_and_the_effort_reach_the_template(chat):
    chat.tap.engine = scripted(says("<think>Hm.</think>Yes."))
    last = chat("?\nmore\n", "--reasoning-effort=low", "-k0")[0].requests[-1]
    assert (last.messages[1].reasoning, last.messages[1].content, last.effort) == ("Hm.", "Yes.", "low")


def test_ctrl_c_stops_only_the_reply(chat, monkeypatch):
    def interrupt_once(printer, tokens):
        monkeypatch.setattr(TokenPrinter, "write", write)
        signal.raise_signal(signal.SIGINT)
        chat.tap.hold_at = None

    write, chat.tap.hold_at = TokenPrinter.write, 1
    monkeypatch.setattr(TokenPrinter, "write", interrupt_once)
    tap, status, _, _ = chat("a\nb\n", "--max-tokens=50")
    assert (status, [events[-1].reason for events in tap.replies]) == (0, ["cancelled", "length"])
