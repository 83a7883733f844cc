"""Listing and searching chats."""

import random
import string
from contextlib import closing

import pytest

from draftlight.chats.records import Attachment, ChatRecord
from draftlight.chats.storage.store import ChatStore
from draftlight_backend.events import Token
from tests.support.chats import add_turn


@pytest.fixture
def store():
    with closing(ChatStore(None)) as store:
        chat = ChatRecord("Holiday in ZÜRICH", id="aa", updated=1.0)
        files = (Attachment("budget_2024.csv", "unlisted"),)
        add_turn(chat, 'Is "C++" 100% safe, NEAR(x)?', "我喜欢东京的猫 🦊", attachments=files)
        add_turn(chat, "Привет किताब", "Große Straße " * 30 + "then <b>unfinished", ending=None)
        store.add_whole(chat)
        store.add_whole(ChatRecord("C is 100 times safer", id="bb", updated=2.0))
        yield store


def found(store, query):
    return [chat.id for chat in store.listing(query)]


@pytest.mark.parametrize(
    "query",
    [
        *(
            "holi",
            "zürich",
            "zu\u0308rich",
            "c++",
            '"C++"',
            "100%",
            "near(",
            "budget_2024.csv",
            "2024",
            "东京",
        ),
        *("猫", "🦊", "ПРИВ", "किता", "strasse", "<b>unfin", "?", '"', "safe holiday", "holiday\0"),
        *("zurich", '"holiday in zurich"', "“in zür", '"then <b>unfinished" safe'),
    ],
)
def test_a_search_finds(store, query):
    assert found(store, query) == ["aa"]


@pytest.mark.parametrize(
    "query",
    ["oliday", "京东", "unlisted", "holiday times", "holiday OR times", "h*", '"in holiday"', '"in zür"'],
)
def test_a_search_does_not_find(store, query):
    assert found(store, query) == []


def test_no_query_is_read_as_syntax(store):
    rng = random.Random(0)
    for _ in range(200):
        query = "".join(rng.choices(string.punctuation + "a猫", k=rng.randint(1, 8)))
        store.rename("bb", f"see {query}")
        assert "bb" in found(store, query), query


def test_chats_are_listed_newest_first_up_to_a_limit(store):
    assert store.listing(" ", limit=1) == [("bb", "C is 100 times safer", 2.0, "")]
    assert found(store, "") == found(store, "safe") == ["bb", "aa"]
    assert [store.listing(query)[1].id for query in ("", "safe")] == ["aa", "aa"]
    assert [chat.id for chat in store.listing("safe", limit=1)] == ["bb"]


def test_a_snippet_is_the_text_around_the_match(store):
    assert (
        store.listing("UNFIN")[0].snippet
        == "…" + ("Große Straße " * 30 + "then <b>")[-30:].lstrip() + "unfinished"
    )
    assert store.listing("东京")[0].snippet == "我喜欢东京的猫 🦊"


def test_a_new_title_replaces_the_old_one(store):
    store.rename("aa", "Travel")
    assert (found(store, "holiday"), found(store, "travel"), store.open("aa").title) == ([], ["aa"], "Travel")
    store.save(ChatRecord("Journey", id="aa"))
    assert (found(store, "travel"), found(store, "journey")) == ([], ["aa"])


@pytest.mark.parametrize("gap", [" ", ""])
def test_every_word_of_a_long_streamed_reply_is_found(store, gap):
    words = [f"word{n}x" if gap else "".join(chr(0x5000 + 5 * n + i) for i in range(5)) for n in range(500)]
    text, chat = gap.join(words), ChatRecord()
    turn = add_turn(chat, "Go", ending=None)
    for start in range(0, len(text), 37):
        turn.tokens.append(Token(1, text[start : start + 37], "plain"))
        store.save(chat, turn)
    for word in words:
        (hit,) = store.listing(word)
        assert word in hit.snippet
