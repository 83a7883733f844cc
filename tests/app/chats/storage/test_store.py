"""Saving, opening and deleting chats."""

import os
import random
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from draftlight.chats.records import Attachment, ChatRecord, RoundRecord
from draftlight.chats.storage import keeper
from draftlight.chats.storage.store import UNDO_S, ChatStore, StoreError
from draftlight_backend.events import Stats, Token
from tests.support.chats import add_turn, contents, fixture_chat, random_chat, random_tokens, without_traces
from tests.support.processes import wait_for


@pytest.fixture
def store():
    with closing(ChatStore(None)) as store:
        yield store


@pytest.mark.parametrize("seed", range(30))
def test_a_chat_saved_as_it_streams_opens_as_it_was(store, seed):
    rng = random.Random(seed)
    chat = random_chat(rng)
    leaf = chat.leaf
    for turn in chat.turns.values():
        tokens, rounds, chat.leaf = turn.tokens, turn.rounds, turn.id
        for part in sorted([0, rng.random(), rng.random(), 1]):
            turn.tokens, turn.rounds = tokens[: int(part * len(tokens))], rounds[: int(part * len(rounds))]
            store.save(chat, turn)
    chat.leaf = leaf
    store.save(chat)
    assert contents(store.open_whole(chat.id)) == contents(chat)
    assert contents(store.open(chat.id)) == contents(without_traces(chat))
    for turn in chat.turns.values():
        traces = [token.trace for token in turn.tokens]
        assert store.outline(turn.id) == [
            (t.round, t.rejected, round(100 * (1 - t.q))) if t else (-1, "", 0) for t in traces
        ]
        assert [store.trace(turn.id, index) for index in range(-1, len(traces) + 1)] == [None, *traces, None]


def test_a_running_reply_opens_as_interrupted_and_continues_with_its_traces(store):
    chat, tokens = ChatRecord(), random_tokens(random.Random(0), 50, traced=1)
    turn = add_turn(chat, "Go", tokens=tokens[:40], ending=None)
    store.save(chat, turn)
    reopened = store.open(chat.id)
    again = reopened.turns[turn.id]
    assert again.ending == "interrupted"
    again.tokens += tokens[40:]
    again.ending = "stop"
    store.save(reopened, again)
    store.save(chat, turn)  # the old copy must not take it back
    stored = store.open_whole(chat.id).turns[turn.id]
    assert (stored.tokens, stored.ending) == (tokens, "stop")


def test_saves_from_several_threads_while_a_reply_grows_lose_nothing(store):
    chat = ChatRecord()
    turn = add_turn(chat, "Go", ending=None)
    with ThreadPoolExecutor(3) as pool:
        saves = []
        for token in random_tokens(random.Random(1), 200):
            saves.append(pool.submit(store.save, chat, turn))
            turn.tokens.append(token)
            turn.rounds.append(RoundRecord(None, token.id, 0, 0.0, 0.0))
            time.sleep(0)
        turn.ending = "stop"
        for save in [*saves, pool.submit(store.save, chat, turn)]:
            save.result(timeout=60)
    assert contents(store.open_whole(chat.id)) == contents(chat)


def test_a_save_writes_no_more_late_in_a_long_reply(store):
    chat, statements, written = ChatRecord(), [], []
    turn = add_turn(chat, "Go", attachments=(Attachment("big", "x" * 100_000),), ending=None)
    store.save(chat, turn)
    store._database._connection.set_trace_callback(statements.append)
    for _ in range(300):
        turn.tokens += [Token(1, " word", "plain")] * 10
        store.save(chat, turn)
        written.append(sum(map(len, statements)))
        statements.clear()
    assert max(written[-50:]) < 1.5 * max(written[:50]) < 50_000


def test_a_turn_is_stored_with_the_turns_it_hangs_from(store):
    chat = ChatRecord()
    for message in "abc":
        add_turn(chat, message, "reply")
    store.save(chat)
    assert contents(store.open(chat.id)) == contents(chat)


def test_a_turn_that_cannot_be_stored_does_not_hold_up_the_chat_once_dropped(store):
    chat = ChatRecord()
    with pytest.raises(StoreError, match="not valid Unicode"):
        store.save(chat, add_turn(chat, "\ud83d"))
    chat.turns, chat.leaf = {}, None
    store.save(chat, add_turn(chat, "Hello"))
    assert contents(store.open(chat.id)) == contents(chat)


def test_figures_that_are_absent_or_unknown_do_not_stop_a_chat_opening(store):
    store.add_whole(fixture_chat())
    store._database._connection.execute("""UPDATE replies SET stats = '{"tokens": 4, "joules": 2}'""")
    assert store.open("c0").turns["a1"].stats == Stats(tokens=4)


def test_a_deleted_chat_stays_deleted_until_it_is_undeleted(store):
    chat = store.add_whole(fixture_chat())
    store.delete(chat.id)
    store.save(chat, add_turn(chat, "More"))
    assert store.listing() == store.listing("capital") == []
    for missing in (chat.id, "ff"):
        with pytest.raises(StoreError, match="deleted"):
            store.open(missing)
    store.undelete(chat.id)
    assert contents(store.open_whole(chat.id)) == contents(chat)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_file_that_was_restored_open_to_others_becomes_private(tmp_path):
    ChatStore(path := tmp_path / "chats.sqlite").close()
    path.chmod(0o664)
    ChatStore(path).close()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_deleted_chat_is_erased_while_the_app_stays_open(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "SAVES_BETWEEN_PURGES", 1)
    with closing(keeper.Keeper(path := tmp_path / "chats.sqlite")) as kept:
        kept.delete(kept.store.add_whole(ChatRecord("xylophone")).id)
        assert b"ylophone" in path.read_bytes()
        monkeypatch.setattr("draftlight.chats.storage.store.UNDO_S", 0)
        wait_for(lambda: b"ylophone" not in path.read_bytes())


def test_a_chat_deleted_over_a_day_ago_leaves_no_text_in_the_file(tmp_path, monkeypatch):
    path, old, now = tmp_path / "chats.sqlite", ChatRecord("xylophone"), time.time()
    add_turn(old, "quokka", "zeppelin", attachments=(Attachment("jukebox", "vortex"),))
    with closing(ChatStore(path)) as store:
        store.add_whole(old)
        store.delete(store.add_whole(fixture_chat()).id)
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now - UNDO_S - 60)
            store.delete(old.id)
    words = [b"ylophone", b"uokka", b"eppelin", b"ukebox", b"ortex"]
    assert all(word in path.read_bytes() for word in words)
    with closing(ChatStore(path)) as store:
        store.save(old)
        store.undelete("c0")
        with pytest.raises(StoreError, match="over a day"):
            store.undelete(old.id)
        assert [chat.id for chat in store.listing()] == [chat.id for chat in store.listing("paris")] == ["c0"]
    assert not any(word in path.read_bytes() for word in words)
    with closing(sqlite3.connect(path)) as raw:
        raw.execute("INSERT INTO search (search, rank) VALUES ('integrity-check', 1)")


def test_an_import_keeps_its_ids_unless_one_is_taken(store):
    assert store.add_whole(fixture_chat()).id == "c0"
    for chat_id in ("c0", "c1"):
        chat = fixture_chat()
        chat.id = chat_id
        copy = store.add_whole(chat)
        assert not {copy.id, *copy.turns} & {chat_id, *chat.turns}
        assert [turn.message for turn in copy.branch(copy.leaf)] == ["The capital of France?", "And Japan?"]
        assert contents(store.open_whole(copy.id)) == contents(copy)
    assert contents(store.open_whole("c0")) == contents(fixture_chat())


def test_settings_merge_and_persist_and_two_stores_share_a_file(tmp_path):
    path = tmp_path / "new folder #1?" / "chats.sqlite"
    with closing(ChatStore(path)) as one, closing(ChatStore(path)) as other:
        one.save_settings({"k": 3, "stop": ["é"]})
        other.save_settings({"k": None, "seed": 2**64 - 1})
        assert one.settings() == {"k": None, "stop": ["é"], "seed": 2**64 - 1}
