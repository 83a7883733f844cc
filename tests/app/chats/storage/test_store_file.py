"""The database file: its versions, and what happens when it or its disk fails."""

import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from draftlight.chats.records import ChatRecord
from draftlight.chats.storage import database, schema
from draftlight.chats.storage.keeper import Keeper
from draftlight.chats.storage.store import ChatStore, StoreError
from draftlight.figures import main_figures
from tests.support.chats import FIXTURES, add_turn, contents, fixture_chat, random_tokens, stored_fixture
from tests.support.processes import LAYERS, ROOT


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as raw:
        raw.executescript(script)


def start_python(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / layer) for layer in (*LAYERS, "."))}
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], env=environment)


def finish(*processes):
    try:
        return [process.wait(timeout=60) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def path(tmp_path):
    with closing(ChatStore(tmp_path / "chats.sqlite")) as store:
        store.add_whole(fixture_chat())
    return tmp_path / "chats.sqlite"


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
def test_the_fixture_of_every_version_opens_whole(tmp_path, version):
    run_sql(tmp_path / "old", (FIXTURES / f"chats-v{version}.sql").read_text(encoding="utf-8"))
    with closing(ChatStore(tmp_path / "old")) as store:
        assert contents(store.open_whole("c0")) == contents(stored_fixture(version))
        assert store.outline("a1") == [(-1, "", 0), (1, " Lyon is", 67)]
        assert [chat.id for chat in store.listing("東京 atlas.txt")] == ["c0"]
        assert store.settings() == {"k": 3}
        chat = store.open_whole("c0")
        store.save(chat, add_turn(chat, "And Chad?", "N'Djamena"))
        assert contents(store.open_whole("c0")) == contents(chat)


def test_the_search_index_of_the_first_version_loses_its_accents(tmp_path):
    accented = "INSERT INTO passages VALUES ((1 << 28) + 99, 'Café', 'café');"
    run_sql(tmp_path / "old", (FIXTURES / "chats-v1.sql").read_text(encoding="utf-8") + accented)
    with closing(ChatStore(tmp_path / "old")) as store:
        assert [chat.snippet for chat in store.listing("cafe")] == ["Café"]


def test_migrations_run_in_order_and_one_that_fails_is_undone(path, monkeypatch):
    later = [("CREATE TABLE a (x)",), ("ALTER TABLE a ADD y",), ("ALTER TABLE a ADD z", "DROP TABLE absent")]
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, *later))
    with pytest.raises(StoreError, match="absent"):
        ChatStore(path)
    with closing(sqlite3.connect(path)) as raw:
        assert raw.execute("PRAGMA user_version").fetchone() == (len(schema.MIGRATIONS) - 1,)
        assert [column[0] for column in raw.execute("SELECT * FROM a").description] == ["x", "y"]


def wreck(path, table):
    with closing(sqlite3.connect(path)) as raw:
        (page,) = raw.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
        (size,) = raw.execute("PRAGMA page_size").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


FAULTS = {
    "newer": (lambda path: run_sql(path, "PRAGMA user_version = 999"), "newer version"),
    "foreign": (lambda path: run_sql(path, "PRAGMA application_id = 0"), "not a Draftlight database"),
    "text": (lambda path: path.write_text("My notes\n" * 99), "not a Draftlight database"),
    "one byte": (lambda path: path.write_text("x"), "not a Draftlight database"),
    "cut short": (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
    "bad page": (lambda path: wreck(path, "tokens"), "damaged"),
}


@pytest.mark.parametrize("checked_bytes", [0, database.WHOLLY_CHECKED_BYTES])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_that_cannot_be_used_is_named_and_left_alone(path, monkeypatch, fault, checked_bytes):
    monkeypatch.setattr(database, "WHOLLY_CHECKED_BYTES", checked_bytes)
    spoil, cause = FAULTS[fault]
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=cause):
        ChatStore(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_damaged_trace_is_named_and_its_text_still_opens(path):
    run_sql(path, "UPDATE traces SET data = substr(data, 1, 40)")
    with closing(ChatStore(path)) as store:
        with pytest.raises(StoreError, match="damaged"):
            store.trace("a1", 1)
        assert store.open("c0").turns["a1"].answer() == " Paris"


def test_an_export_names_the_traces_that_it_lost(path):
    run_sql(path, "UPDATE traces SET data = substr(data, 1, 40)")
    with closing(Keeper(path)) as keeper:
        chat, loss = keeper.with_traces(keeper.store.open("c0"))
    assert "traces were damaged" in loss and "traces of 1 of" in chat.turns["a1"].notices[-1]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE turns SET parent = 'a9' WHERE id = 'a3'",
        "UPDATE chats SET leaf = 'a9'",
        "UPDATE replies SET ending = 'stoq'",
        "UPDATE replies SET context = 'x'",
        "UPDATE tokens SET data = replace(data, 'plain', 'plaim')",
        "UPDATE rounds SET data = replace(data, '\"model\"', '1234567')",
        "UPDATE tokens SET turn = turn + 9",
    ],
)
def test_a_changed_value_that_sqlite_cannot_notice_is_named_as_damage(path, damage):
    run_sql(path, damage)
    with closing(ChatStore(path)) as store, pytest.raises(StoreError, match="damaged"):
        store.open("c0")


def test_a_reply_that_has_lost_a_figure_shows_the_others(path):
    run_sql(path, "UPDATE replies SET stats = replace(stats, 'plain_tok_s', 'plain_tok_t')")
    with closing(ChatStore(path)) as store:
        names = {figure.name for figure in main_figures(store.open("c0").turns["a1"].stats)}
    assert "speed" in names and "speedup" not in names


def test_a_damaged_text_is_named(path):
    run_sql(path, "UPDATE turns SET message = CAST(x'ff' AS TEXT)")
    with closing(ChatStore(path)) as store, pytest.raises(StoreError, match="damaged"):
        store.open("c0")


def test_a_folder_that_cannot_be_made_is_named(path):
    with pytest.raises(StoreError, match=r"Cannot open the chats in .*inner"):
        ChatStore(path / "inner")


@pytest.mark.parametrize(
    ("fault", "mend", "cause"),
    [
        ("max_page_count = 1", "max_page_count = 99999", "disk is full"),
        ("query_only = ON", "query_only = OFF", "read-only"),
    ],
)
def test_a_failed_save_names_its_cause_harms_nothing_and_is_caught_up(path, fault, mend, cause):
    rng, chat = random.Random(0), ChatRecord()
    with closing(ChatStore(path)) as store:
        first = add_turn(chat, "Go", tokens=random_tokens(rng, 5))
        store.save(chat, first)
        stored = contents(store.open_whole(chat.id))
        store._database._connection.execute(f"PRAGMA {fault}")
        first.tokens += random_tokens(rng, 300)
        for turn in (first, add_turn(chat, "An edit", "Reply", parent=None)):
            with pytest.raises(StoreError, match=cause):
                store.save(chat, turn)
        assert contents(store.open_whole(chat.id)) == stored
        store._database._connection.execute(f"PRAGMA {mend}")
        store.save(chat, add_turn(chat, "Another edit", "Reply", parent=None))
    with closing(ChatStore(path)) as store:
        assert contents(store.open_whole(chat.id)) == contents(chat)
        assert contents(store.open_whole("c0")) == contents(fixture_chat())


@pytest.mark.parametrize("lock", ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM chats"])
def test_a_locked_file_is_named(path, monkeypatch, lock):
    monkeypatch.setattr(database, "LOCK_WAIT_S", 0.01)
    with closing(ChatStore(path)) as store:
        with closing(sqlite3.connect(path)) as other:
            other.executescript(lock)
            with pytest.raises(StoreError, match="locked"):
                store.rename("c0", "Lost")
        assert store.open("c0").title == "Capitals"


def test_a_write_cut_off_by_a_kill_is_undone(path):
    script = """import os, sqlite3, sys
raw = sqlite3.connect(sys.argv[1])
raw.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE turns SET message = hex(zeroblob(500000))")
os._exit(0)"""
    assert finish(start_python(script, path)) == [0] and path.with_name("chats.sqlite-journal").exists()
    with closing(ChatStore(path)) as store:
        assert contents(store.open_whole("c0")) == contents(fixture_chat())


def test_two_processes_make_and_fill_one_file(tmp_path):
    script = """import pathlib, sys
from draftlight.chats.storage.store import ChatStore
from tests.support.chats import fixture_chat
for _ in range(10):
    ChatStore(pathlib.Path(sys.argv[1])).add_whole(fixture_chat())"""
    assert finish(start_python(script, tmp_path / "new"), start_python(script, tmp_path / "new")) == [0, 0]
    with closing(ChatStore(tmp_path / "new")) as store:
        assert [len(store.open(chat.id).turns) for chat in store.listing("paris")] == [3] * 20
