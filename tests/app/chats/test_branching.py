"""A reply goes on from a token that the user chose."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from draftlight.chats.branching import options
from draftlight.chats.conversation import Conversation
from draftlight.chats.exchange.json_file import from_json, to_json
from draftlight.chats.records import ChatRecord
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight_backend.events import Token
from draftlight_backend.requests import Speculation
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from tests.support.chats import contents
from tests.support.processes import wait_for
from tests.support.replies import END, certain, says, scripted

SETTINGS = ReplySettings({"temperature": 0})


@pytest.fixture
def chat_with(tmp_path):
    """Gives a chat whose one reply is `text`. The model's next likeliest tokens are always `others`."""
    with closing(Keeper(tmp_path / "chats.sqlite")) as keeper:
        workers = []

        def begin(text, others, draft=None):
            def model(tokens):
                return says(text)(tokens) + 0.9 * torch.stack([certain(each) for each in others]).sum(0)

            engine = scripted(model, draft)
            engine.tokenizer.pieces = dict.fromkeys(range(END + 1), "")
            workers.append(Worker(SimpleNamespace(load=lambda choice, report: engine), lambda status: None))
            workers[0].start()
            workers[0].wait_until_loaded()
            chat = Conversation(ChatRecord(), workers[0], keeper)
            chat.send("?", [], SETTINGS, Speculation(3))
            wait_for(lambda: not chat.running)
            return SimpleNamespace(chat=chat, keeper=keeper, engine=engine, worker=workers[0])

        yield begin
        workers[0].close(30)


def choose(app, index, text, k=3):
    (turn,) = app.chat.shown()
    option = [each.text for each in options(app.keeper.trace(turn, index))].index(text)
    app.chat.branch(turn, index, option, SETTINGS, Speculation(k))
    wait_for(lambda: not app.chat.running)
    return app.chat.shown()[0]


def test_a_branch_keeps_the_start_reads_one_token_and_outlives_a_restart_and_an_export(chat_with, tmp_path):
    app = chat_with("abcdefghijkl", b"Z", draft=says("abcdeXghijkl"))
    (old,) = app.chat.shown()
    before = app.keeper.traced_tokens(old)
    step = app.engine.pair.target.step
    step.rows_read = 0
    new = choose(app, 3, "Z", k=0)
    assert (old.answer(), new.answer()) == ("abcdefghijkl", "abcZefghijkl")
    assert step.rows_read == len("Zefghijkl")
    tokens = app.keeper.traced_tokens(new)
    assert tokens[:3] == before[:3] and tokens[3].origin == "chosen"
    assert [(each.drafted, each.accepted) for each in new.rounds[:3]] == [(0, 0), (2, 2), (0, 0)]
    assert (new.stats.tokens, new.stats.accepted, new.stats.drafted) == (12, 2, 2)
    assert [token.trace.round for token in tokens[4:]] == list(range(2, 10))

    with closing(Keeper(tmp_path / "chats.sqlite")) as restarted:
        stored = restarted.store.open_whole(app.chat.record.id)
    assert stored.turns[stored.leaf].tokens == tokens and len(stored.turns) == 2
    assert contents(from_json(to_json(stored).encode(), "chat.json")) == contents(stored)


def test_a_rejected_draft_can_be_chosen_and_the_choice_can_be_changed_again(chat_with):
    app = chat_with("abcdef", b"Z", draft=says("abXdef"))
    assert choose(app, 2, "X").answer() == "abXdef"
    assert choose(app, 2, "Z").answer() == "abZdef"
    assert [token.origin for token in choose(app, 0, "Z").tokens[:2]] == ["chosen", "plain"]


def test_lookup_drafts_from_the_remainder_of_the_old_reply(chat_with):
    app = chat_with("abcdefghijklmnop", b"Z")
    assert app.chat.shown()[0].stats.accepted == 0
    assert choose(app, 1, "Z").stats.accepted >= 9


def test_choosing_the_end_token_ends_the_reply_there(chat_with):
    app = chat_with("abcdef", [END])
    new = choose(app, 3, "(end of reply)")
    assert (new.answer(), new.ending, len(app.chat.versions(new))) == ("abc", "stop", 2)


def test_a_chosen_token_completes_a_character_and_stays_within_the_reasoning(chat_with):
    app = chat_with("<think>é!</think>ok", [0xA8])
    new = choose(app, 8, r"\xa8")
    assert (new.reasoning(), new.answer(), new.tokens[8].text) == ("è!", "ok", "è")


def test_a_reply_without_ids_branches_where_the_spelling_names_one_token(chat_with):
    app = chat_with("abc", b"YZ")
    (turn,) = app.chat.shown()
    trace = app.keeper.trace(turn, 1)
    unnumbered = trace._replace(target_top=tuple(each._replace(id=None) for each in trace.target_top))
    turn.tokens[1] = replace(turn.tokens[1], trace=unnumbered)
    app.engine.tokenizer.token_bytes = lambda token: bytes([token % END]).replace(b"y", b"Y")
    with pytest.raises(DraftlightError, match="2 tokens of the model are spelt like this one"):
        choose(app, 1, "Y")
    assert choose(app, 1, "Z").answer() == "aZc"


def test_another_model_cannot_branch_a_reply(chat_with):
    app = chat_with("abc", b"Z")
    app.chat.shown()[0].model = "other"
    with pytest.raises(DraftlightError, match="load other, which wrote this reply"):
        choose(app, 1, "Z")


def marked(turn):
    return "".join(token.text.upper() if token.origin == "chosen" else token.text for token in turn.tokens)


def test_a_branch_keeps_to_the_longest_reply(chat_with):
    app = chat_with("abcdefghijkl", [END])
    (turn,) = app.chat.shown()
    app.chat.branch(turn, 4, "xy", replace(SETTINGS, max_tokens=9), Speculation(3))
    wait_for(lambda: not app.chat.running)
    assert marked(app.chat.shown()[0]) == "abcdXYghi"


def test_an_edit_marks_only_what_was_typed_and_the_model_goes_on_from_it(chat_with):
    app = chat_with("abcdefghijkl", b"Z", draft=says("abcdeXghijkl"))
    (old,) = app.chat.shown()
    app.chat.edit_reply(old, "abcxeyzh", SETTINGS)
    (new,) = app.chat.shown()
    assert (marked(new), new.ending, old.answer()) == ("abcXeYZh", "edited", "abcdefghijkl")
    assert [bool(app.keeper.trace(new, at)) for at in range(8)] == [True] * 3 + [False] * 5
    assert (new.stats.tokens, new.stats.from_draft) == (
        8,
        [each.origin for each in new.tokens].count("accepted"),
    )
    app.chat.resume(new, SETTINGS, Speculation(3))
    wait_for(lambda: not app.chat.running)
    assert marked(new) == "abcXeYZhijkl"
    stored = app.keeper.store.open_whole(app.chat.record.id)
    assert contents(from_json(to_json(stored).encode(), "a file")) == contents(stored)
    assert marked(stored.turns[new.id]) == marked(new)
    with pytest.raises(DraftlightError, match="empty"):
        app.chat.edit_reply(new, " ", SETTINGS)


def test_another_models_reply_is_edited_in_the_loaded_models_tokens(chat_with):
    app = chat_with("abcd", b"Z")
    (old,) = app.chat.shown()
    old.model, old.tokens = "another", [Token(70000, "abcd", "accepted")]
    app.chat.edit_reply(old, "abxd", SETTINGS)
    (new,) = app.chat.shown()
    assert (marked(new), [each.id for each in new.tokens]) == ("abXd", list(b"abxd"))
    assert new.model == app.engine.info.model and "another" in new.notices[0]


def test_a_deleted_turn_leaves_no_text_and_the_rest_moves_up(chat_with, tmp_path):
    app = chat_with("abcd", b"Z")
    chat = app.chat
    for message in ("xylophone?", "quokka?"):
        chat.send(message, [], SETTINGS, Speculation(3))
        wait_for(lambda: not chat.running)
    chat.edit_reply(chat.shown()[-1], "zeppelin", SETTINGS)
    chat.delete_turn(chat.shown()[-1])
    assert [turn.message for turn in chat.shown()] == ["?", "xylophone?", "quokka?"]
    for _ in range(2):
        chat.delete_turn(chat.shown()[0])
    stored = app.keeper.store.open(chat.record.id)
    assert [turn.message for turn in stored.branch(stored.leaf)] == [stored.title] == ["quokka?"]
    assert [len(app.keeper.store.listing(word)) for word in ("quokka", "xylophone", "zeppelin")] == [1, 0, 0]
    assert not any(word in (tmp_path / "chats.sqlite").read_bytes() for word in (b"ylophone", b"eppelin"))
