"""Whatever Markdown does to a reply, each letter and digit is shown, in its own token's span."""

import re
from collections import defaultdict
from html import unescape

import pytest

from draftlight.chats.records import ChatRecord, Turn
from draftlight.ui.views.export_html import to_html
from tests.support.markup import generated, pieces_of, tokens_of

SPAN = re.compile(r'<span data-origin="(\w+)" data-token="(\d+)">([^<]*)</span>')
COLOUR = re.compile(r'<span class="dl-syntax-\w+">([^<]*)</span>')


def shown(pieces):
    turn = Turn("", tokens=tokens_of(pieces), ending="stop")
    page = to_html(ChatRecord(leaf=turn.id, turns={turn.id: turn}))
    return COLOUR.sub(r"\1", page[page.index('<div class="dl-reply">') : page.index("</article>")])


def letters(text):
    return "".join(filter(str.isalnum, text))


def assert_nothing_vanishes(pieces):
    """A drawn formula has no spans inside. Its tokens have empty ones, in the strip under it."""
    tokens, texts, in_formula = tokens_of(pieces), defaultdict(str), set()
    for origin, index, text in SPAN.findall(shown(pieces)):
        assert origin == tokens[int(index)].origin
        texts[int(index)] += unescape(text)
        if not text:
            in_formula.add(int(index))
    assert list(texts) == sorted(texts)
    for index, piece in enumerate(pieces):
        assert index in in_formula or letters(texts[index]) == letters(piece), (index, pieces)


def structure(text):
    """Gives the HTML without the tokens' spans, or attributes."""
    html = re.sub(r"<span [^>]*data-break></span>", "", shown(pieces_of(text)))
    html = re.sub(r"<(\w+) [^>]*>", r"<\1>", SPAN.sub(r"\3", html))
    return unescape(
        html.removeprefix("<div>").removesuffix("</div><div></div><div></div><small></small>").strip()
    )


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_generated_markdown_loses_no_letter_or_digit(first_seed):
    for seed in range(first_seed, first_seed + 100):
        assert_nothing_vanishes(generated(seed))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("> " * 101 + "deep", id="quotes"),
        pytest.param("".join(f"{'  ' * depth}- item {depth}\n" for depth in range(60)), id="lists"),
        pytest.param("[" * 200 + "a" + "](http://a.b)" * 200, id="links"),
        pytest.param("some **bold words**, `co de` and $x + y$ " * 300, id="long paragraph"),
        pytest.param("x" * 9000, id="long word"),
        pytest.param("```js\n" + "f(1);" * 2000 + "\n/* a\n" + " * b\n" * 2000, id="long code"),
        "1. one\n1. one again\n7. seven\n\n1945. The war ended.",
        "[docs](http://a.b/c 'A title') <http://xn--e1a.b/%41> &amp; [](http://d.e)",
        "```print(1) and more\n```",
    ],
)
def test_markdown_that_is_known_to_hide_text_hides_none(text):
    assert_nothing_vanishes(pieces_of(text))


@pytest.mark.parametrize("text", ["1945.", "86400.", "1. 2. 3. 4.", "1. 2. 3", "1) 2) go"])
def test_a_bare_number_or_a_count_is_no_list(text):
    assert structure(text) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| $|x|$ | size of x |", ["<span><math>", "size of x"]),
        ("| `a || b` | or |", ["<code>a || b</code>", "or"]),
        ("| $5 | $6 |", ["$5", "$6"]),
        ("| 1 | 2 | 3 | 4 |", ["1", "2", "3", "4"]),
        ("| $5 | $6 | $7 |", ["$5", "$6", "$7"]),
        ("| a \\| b |", ["a | b", ""]),
    ],
)
def test_a_row_keeps_all_its_cells(row, cells):
    found = re.findall(r"<td>(.*?)</td>", structure(f"| a | b |\n|---|---|\n{row}"))
    assert [re.sub(r"(<math>).*", r"\1", cell) for cell in found] == cells


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**注意：**请先保存文件。", "<strong>注意：</strong>请先保存文件。"),
        ("これは**「重要」**です", "これは<strong>「重要」</strong>です"),
        ("**주의(필수)**를", "<strong>주의(필수)</strong>를"),
        ("甲 * 乙 * 丙 变量_名_字", "甲 * 乙 * 丙 变量_名_字"),
    ],
)
def test_emphasis_needs_no_spaces_in_scripts_that_have_none(text, expected):
    assert structure(text) == f"<p>{expected}</p>"


@pytest.mark.parametrize("latex", [r"\phantom{x}y", r"\color{1 2}x"])
def test_a_formula_that_would_hide_a_letter_is_shown_as_written(latex):
    assert structure(f"${latex}$") == f"<p><span>${latex}$</span></p>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("17*20 plus 17*3, 2**3**2, (a+b)*(c+d)*e", "17*20 plus 17*3, 2**3**2, (a+b)*(c+d)*e"),
        ("*so 2*3 is 6*, **un**sure", "<em>so 2*3 is 6</em>, <strong>un</strong>sure"),
    ],
)
def test_a_star_that_multiplies_is_shown(text, expected):
    assert structure(text) == f"<p>{expected}</p>"
