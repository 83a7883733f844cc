"""Exporting and importing chats."""

import json
import random
from dataclasses import fields
from html import escape

import pytest
from markdown_it import MarkdownIt

from draftlight.chats.exchange.file_names import file_name
from draftlight.chats.exchange.json_file import from_json, to_json
from draftlight.chats.exchange.markdown_export import to_markdown
from draftlight.chats.formats import VERSION
from draftlight.chats.records import Attachment, ChatRecord
from draftlight.chats.storage.store import ChatStore
from draftlight_backend.events import Stats, Token
from draftlight_models.errors import DraftlightError
from tests.support.chats import FIXTURES, add_turn, contents, exported_fixture, fixture_chat, random_chat

VIEWER = MarkdownIt("commonmark").enable("table")
ABSENT = object()
START = b'{"format": "draftlight-chat", "turns": '


def imported(document):
    return from_json(json.dumps(document).encode(), "chat.json")


def changed(place, value):
    holder = document = json.loads(to_json(fixture_chat()))
    for step in place[:-1]:
        holder = holder[step]
    if value is ABSENT:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return document


def places(value, above=()):
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield (*above, step), value[step]
            yield from places(value[step], (*above, step))


@pytest.mark.parametrize("seed", range(30))
def test_an_export_imports_whole(seed):
    rng = random.Random(seed)
    chat = random_chat(rng)
    data = to_json(chat).replace("\n", "\r\n").encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert contents(from_json(data, "chat.json")) == contents(chat)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_the_fixture_of_every_version_imports_whole(version):
    chat = from_json((FIXTURES / f"chat-v{version}.json").read_bytes(), "chat.json")
    assert contents(chat) == contents(exported_fixture(version))


def test_every_figure_is_in_the_format():
    exported = json.loads(to_json(fixture_chat()))["turns"][0]["stats"]
    assert set(exported) == {field.name for field in fields(Stats)}


def test_a_running_reply_is_exported_as_interrupted():
    chat = fixture_chat()
    chat.turns["a3"].ending = None
    assert to_json(chat) == to_json(fixture_chat()) and to_markdown(chat) == to_markdown(fixture_chat())


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (["format"], "other", "not a chat"),
        (["version"], VERSION + 1, "newer version"),
        (["id"], 'a" onclick="', "id should match pattern"),
        (["title"], "\ud800", "title should be valid Unicode"),
        (["updated"], 1e15, "updated should be less than or equal to 32000000000"),
        (["leaf"], "ff", "leaf should be the id of one of its turns"),
        (["turns", 0, "parent"], "a3", "own ancestor"),
        (["turns", 1, "parent"], "ff", "parent of turn a2 is missing"),
        (["turns", 1, "id"], "a1", "two turns"),
        (["turns", 0, "message"], ABSENT, r"turns\[0\].message is missing"),
        (["turns", 0, "ending"], "done", "ending should be 'stop', 'length', .*, not 'done'"),
        (
            ["turns", 0, "settings"],
            {"a": json.loads("[" * 40 + "]" * 40)},
            r"settings should be nested at most 16 deep\.$",
        ),
        (["turns", 0, "settings"], {"\ud800": 1}, "valid Unicode"),
        (["turns", 0, "stats", "lossy_rule"], "<b>", "lossy_rule should be 'threshold' or"),
        (["turns", 0, "rounds", 1, "drafter"], 7, "drafter should be a valid string"),
        (["turns", 0, "tokens", 1, "origin"], "<b>", "origin should be 'accepted',"),
        (["turns", 0, "tokens", 1, "trace", "rule"], "<b>", "rule should be 'exact',"),
        (["turns", 0, "tokens", 1, "trace", "target_top", 0], ["a", 0.5, -1], r"target_top\[0\]\[2\] should"),
    ],
)
def test_a_fault_is_named(place, value, cause):
    with pytest.raises(DraftlightError, match=f"chat.json .*{cause}"):
        imported(changed(place, value))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a chat"),
        (START, "not JSON"),
        (START + b"[" * 10**5, "deeply"),
        (START + b"9" * 9999, "digits"),
        (START + '"é"}'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=["empty", "cut short", "deep", "long number", "regional encoding"],
)
def test_a_file_that_is_no_export_is_named(data, cause):
    with pytest.raises(DraftlightError, match=cause):
        from_json(data, "chat.json")


def test_json_that_is_no_chat_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.delattr(json, "loads")
    with pytest.raises(DraftlightError, match="not a chat"):
        from_json(b"[" + b"{}," * 10**6 + b"{}]", "big.json")


def test_no_place_takes_a_value_of_another_type():
    for place, original in places(json.loads(to_json(fixture_chat()))):
        wrong = [float("nan"), float("inf"), "\udc00"]
        if "settings" not in place[:-1] and original is not None:
            wrong += [value for value in ("1", True, 0.5, [[]]) if type(value) is not type(original)]
            wrong += [10**400]
        for value in wrong:
            with pytest.raises(DraftlightError):
                imported(changed(place, value))


def test_a_mutated_file_is_refused_or_can_be_stored_and_exported():
    rng, store, accepted = random.Random(0), ChatStore(None), 0
    text = to_json(fixture_chat())
    everywhere = [place for place, _ in places(json.loads(text))]
    for _ in range(600):
        if rng.random() < 0.5:
            value = rng.choice([ABSENT, None, -1, 0, 2**63, "", "a1", "a3", [], {}])
            data = json.dumps(changed(rng.choice(everywhere), value)).encode()
        else:
            at, data = rng.randrange(len(text)), bytearray(text.encode())
            data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([b"", b"1", b"-", b"e9", rng.randbytes(1)])
        try:
            chat = from_json(bytes(data), "chat.json")
        except DraftlightError as error:
            assert str(error).encode().startswith(b"chat.json ")
            continue
        accepted += 1
        chat = store.add_whole(chat)
        assert to_json(store.open_whole(chat.id)) == to_json(chat) and to_markdown(chat).startswith("# ")
    assert 30 < accepted < 400


def test_markdown_shows_the_branch_and_how_it_came_about():
    assert to_markdown(fixture_chat()).split("\n\n") == [
        *("# Capitals", "## System prompt", "Be brief.", "## You", "The capital of France?"),
        *("**Attachment:** atlas.txt", "```\nFrance: Paris\n```", "## Assistant (target)"),
        "**Lossy:** the threshold rule can change the distribution of the output.",
        *("**Reasoning**", "> Easy.", " Paris", "## You", "And Japan?", "## Assistant", "東京"),
        "*Interrupted before its end.*\n",
    ]


@pytest.mark.parametrize(
    ("answer", "html"),
    [
        ("<b>a</b> `<i>` **b**", "<p>&lt;b&gt;a&lt;/b&gt; <code>&lt;i&gt;</code> <strong>b</strong></p>"),
        ("![a](b)", "<p>![a](b)</p>"),
        ("[a]: b", "<p>[a]: b</p>"),
        ("<https://a.example>", '<p><a href="https://a.example">https://a.example</a></p>'),
        ("```c\n<a> ![b]\n```", '<pre><code class="language-c">&lt;a&gt; ![b]\n</code></pre>'),
        ("- a\n\n      <b>", "<p>a</p>\n<pre><code>&lt;b&gt;\n</code></pre>"),
        ("**a**\n````\n<cut", "<p><strong>a</strong></p>\n<pre><code>&lt;cut\n</code></pre>"),
        ("|a|b|\n|-|-|\n|`<i>`|<u>|", "<td><code>&lt;i&gt;</code></td>\n<td>&lt;u&gt;</td>"),
    ],
)
def test_markdown_keeps_markup_as_text_and_code_as_it_is(answer, html):
    chat = ChatRecord()
    add_turn(chat, "Go", answer)
    assert html in VIEWER.render(to_markdown(chat))


@pytest.mark.parametrize(
    "typed", ["def __init__(*a, **b):\n    # x\n    return a*b*c", "1. a\n1. b", "a &amp; b"]
)
def test_markdown_shows_a_message_as_it_was_typed(typed):
    chat = ChatRecord()
    add_turn(chat, typed)
    assert f"<code>{escape(typed)}\n</code>" in VIEWER.render(to_markdown(chat))


def test_no_text_brings_html_into_the_markdown_or_swallows_what_follows():
    pieces = [
        "<img src=x>",
        "<!--",
        "<div",
        "![a](b)",
        "![a]",
        "[a]: b",
        "[a](",
        ")",
        "`",
        "``",
        "```",
        "~~~",
    ]
    pieces += ["\n", "\n", "\n\n", "\r", "\\", "    ", "\t", "> ", "- ", "|", "|a|b|\n|-|-|\n", "!", "<", "a"]
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(12)))

    for _ in range(150):
        chat = ChatRecord(text(), text())
        for _ in range(2):
            tokens = [Token(1, text(), "plain", reasoning=True), Token(2, text(), "plain")]
            files = (Attachment(text(), text()),)
            add_turn(
                chat, text(), tokens=tokens, attachments=files, model=text(), ending="failed", error=text()
            )
        blocks = VIEWER.parse(to_markdown(chat))
        kinds = {token.type for block in blocks for token in (block, *(block.children or ()))}
        assert not kinds & {"html_block", "html_inline", "image"}
        assert sum(block.content == "You" or block.content.startswith("*Failed.*") for block in blocks) == 4


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("Crème brûlée 猫", "Crème brûlée 猫.md"),
        ('../a\\b: "c"?\n\u202e\ud800. ', "a b c.md"),
        ("...", "chat.md"),
        ("nul.txt", "chat nul.txt.md"),
        ("COM1", "chat COM1.md"),
        ("a" + "猫" * 200, "a" + "猫" * 39 + ".md"),
    ],
    ids=range(6),
)
def test_a_file_name_is_safe_everywhere(title, name):
    assert file_name(ChatRecord(title), "md") == file_name(ChatRecord(title), ".md") == name
