import html
import random
import re

import pytest

from draftlight.ui.markup import colours
from draftlight.ui.markup.render import PARSER, RENDERER, ReplyRenderer
from draftlight_backend.events import Token

SPAN = re.compile(r'<span data-origin="(\w+)" data-token="(\d+)">([^<]*)</span>')
COLOUR = re.compile(r'<span class="dl-syntax-(\w+)">([^<]*)</span>')
FRAGMENTS = [
    *["\n", "\n", "\n\n", "\n\n", " ", "  ", "    ", "\t", "a", "b c", "1", "2", "é😀", "\r\n", "\0"],
    *[
        "# ",
        "- ",
        "1. ",
        "> ",
        "---",
        "==",
        "**",
        "*",
        "_",
        "~~",
        "`",
        "```",
        "```py\n",
        "\\",
        "\\*",
        "&amp;",
        "&#x41;",
    ],
    *[
        "|",
        "| a | 1 |\n|---|:-:|\n",
        "| b \\| c | 2 |\n",
        "[",
        "]",
        "](http://a.b)",
        "![a](b)",
        "<http://a.b/%41>",
        "<b>",
    ],
]
MATHS_AND_CODE = [
    *["$", "$$", "\n$$\n", "\n$$\n", "\\(", "\\)", "\n\\[\n", "\\]", "$x^2$", "\\frac{a}{b}", "^", "{", "}"],
    *["\n```python\n", "\n```js\n", "\n```\n", "def f", "return ", '"', "/*", "*/", "\n- b", "\n=\n"],
]


def tokens_of(pieces):
    origins = ["accepted", "resampled", "bonus", "plain"]
    return [Token(i, piece, origins[i % 4]) for i, piece in enumerate(pieces)]


def render(pieces):
    return "".join(ReplyRenderer().blocks(tokens_of(pieces)))


def marked(pieces):
    return [
        (int(index), html.unescape(text))
        for _, index, text in SPAN.findall(COLOUR.sub(r"\2", render(pieces)))
    ]


@pytest.mark.parametrize("seed", range(200))
def test_on_every_prefix_the_spans_change_nothing_and_streaming_equals_one_pass(seed):
    pieces = random.Random(seed).choices(FRAGMENTS + MATHS_AND_CODE * (seed % 3), k=45)
    streaming = ReplyRenderer()
    for end in range(1, len(pieces) + 1):
        shown = "".join(streaming.blocks(tokens_of(pieces[:end])))
        assert shown == render(pieces[:end])
        unmarked = {"mark": lambda node: html.escape(node.content), "strip": lambda node: ""}
        assert SPAN.sub(r"\3", COLOUR.sub(r"\2", shown)) == RENDERER.render(
            PARSER.parse("".join(pieces[:end])), PARSER.options, unmarked
        )


@pytest.mark.parametrize(
    "text",
    [
        "1. 1 apple\n2. 2 **pears** and *1* `1`\n   - - 1\n",
        "# # one #\n\n> one\n> > one `` ` `` one\n",
        "[http](http://http.example 'http') http \\* &amp; amp",
        "```python\npython = 1\n\n\tprint(python)\n```\n\n    code\n    more\n",
        "- item\n\n  ```\n  a\n    a\n  ```\n",
        "| a | a |\n|---|---|\n| 1 | 1 \\| 1 |\n| | a |\n",
        "a $a$ a \\(a\\) a $\\a$ a\n> $$\n> a\n> - a\n> $$ a\n",
        "one  \none\\\none ~~one~~ ***one***\n===\n",
    ],
)
def test_every_character_is_marked_with_its_own_token(text):
    spans = marked(list(text))
    assert all(shown in (text[index], "") or text[index] == ";" for index, shown in spans)
    assert [index for index, _ in spans] == sorted({index for index, _ in spans})


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["1", ". ", "1", "st"], [(2, "1"), (3, "st")]),
        (["[a]", "(http://a.b)", "a"], [(0, "a"), (2, "a")]),
        (["```", "py", "\n", "py", "\n", "```"], [(3, "py"), (4, "\n")]),
        (["", "", "😀", " **b", "old**"], [(2, "😀"), (3, " "), (3, "b"), (4, "old")]),
    ],
)
def test_markup_that_looks_like_the_text_takes_no_mark(pieces, expected):
    assert marked(pieces) == expected


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "<img src=x onerror=alert(1)>",
        "List<Item> ${6*7} {{x}}",
        "![alt](http://localhost/picture.png)",
        "[click](javascript:alert(1))",
        "<javascript:alert(1)>",
        "[file](/gradio_api/file=x)",
        "[1]: http://localhost/source",
    ],
)
def test_dangerous_text_is_shown_as_written(text):
    assert SPAN.sub(r"\3", render([text])) == f"<p>{html.escape(text)}</p>\n"


def test_a_fences_language_cannot_leave_its_attribute():
    assert 'data-language="&quot;&gt;&lt;img&gt;"' in render(['```"><img>\nx\n```'])


@pytest.mark.parametrize(
    ("text", "display"),
    [
        ("so $x^2$.", "inline"),
        ("the $x^2$th", "inline"),
        ("$5 buys $ x^2 $ of it", "inline"),
        ("so \\( x^2 \\)", "inline"),
        ("so $$x^2$$ it is", "block"),
        ("so:\n\\[\nx^2\n- y\n=\nz\n\\]\nit is", "block"),
        ("1. so:\n   $$\n   x^2\n   + y\n   $$", "block"),
        ("so $$x^2\n$$\nit is", "block"),
    ],
)
def test_a_formula_is_drawn(text, display):
    shown = render([text])
    assert re.findall(r'<math display="(\w+)"', shown) == [display]
    assert "<msup><mi>x</mi><mn>2</mn></msup>" in shown


@pytest.mark.parametrize(
    ("latex", "expected"),
    [
        (r"\text{<script>&lt;}", "<mtext>&lt;script&gt;&amp;lt;</mtext>"),
        (r"\text{&#x3C;b&#x3E;}", "<mtext>&lt;b&gt;</mtext>"),
        (r'\color{" onclick="x} y', "<mstyle><mi>y</mi></mstyle>"),
        (r"a\hspace{-900em}", "<mspace></mspace>"),
        ("50% + y", "<mi>y</mi>"),
        (r"\begin{aligned}a&=1\\b&=2\end{aligned}", "<mn>1</mn></mtd></mtr><mtr>"),
        (r"\begin{bmatrix}a\end{bmatrix}^T", "<mo>]</mo></mrow><mi>T</mi></msup>"),
        (r"a=1\\b=2", "<mn>1</mn></mtd></mtr><mtr>"),
    ],
)
def test_a_formula_keeps_its_text_and_rows_and_nothing_else(latex, expected):
    assert expected in render([f"$${latex}$$"])


@pytest.mark.parametrize(
    "text",
    [
        *["$5 and $10", "$5-$10", "5$ or 10$", "$ 5 or $ 10", "$HOME/$USER", "${6*7} ${x}$", "$$ or $$$ up"],
        *[r"\(a*b*c \, d", "$$\na\n- b \\\\", r"\[ x", r"$\frac{a}$", r"$x^{2$", r"$\nonsense{x}$", "$x^$"],
        *[r"$\href{javascript:x}{y}$", r"$\style{top:0}{y}$", r"$\def\a{\a\a}\a$", r"$x^\binom{n}{k}$"],
        pytest.param("$$" + "{" * 900 + "x" + "}" * 900 + "$$", id="deep"),
        pytest.param("$$" + "x+" * 1001 + "x$$", id="long"),
    ],
)
def test_what_is_not_a_whole_harmless_formula_is_shown_as_written(text):
    shown = render([text])
    assert "<math" not in shown
    assert "".join(part for _, part in marked([text])) == text


def test_each_token_of_a_formula_has_a_span_in_its_strip():
    (shown,) = ReplyRenderer(10).blocks(tokens_of(["so", " $", "x", "^2", "$."]))
    strip = re.search(r'</math><span class="dl-strip">((?:<span [^>]+></span>)*)</span>', shown)[1]
    assert SPAN.findall(strip) == [
        ("resampled", "11", ""),
        ("bonus", "12", ""),
        ("plain", "13", ""),
        ("accepted", "14", ""),
    ]


def test_colours_go_inside_the_tokens_spans():
    pieces = ["```Python title\n", "ret", "urn '<", "b>'\n", "```"]
    assert COLOUR.findall(render(pieces)) == [
        ("keyword", "ret"),
        ("keyword", "urn"),
        ("string", "&#x27;&lt;"),
        ("string", "b&gt;&#x27;"),
    ]
    assert marked(pieces) == [(1, "ret"), (2, "urn '<"), (3, "b>'\n")]
    assert not COLOUR.search(render(["```unheard-of\nreturn 1\n```"]))


def test_long_code_is_lexed_in_windows_that_cut_no_string(monkeypatch):
    lexer, sizes = colours._lexer("python"), []
    lex = lexer.get_tokens_unprocessed
    monkeypatch.setattr(lexer, "get_tokens_unprocessed", lambda code: sizes.append(len(code)) or lex(code))
    function = 'def f():\n    """\nif not\nin a string\n"""\n    return 1\n'
    code = function * 400
    assert colours.colours_of(code, "python") == colours.colours_of(function, "python") * 400
    assert max(sizes) <= colours.WINDOW < len(code) / 3
    sizes.clear()
    colours.colours_of(code + "the line goes on", "python")
    assert sizes == []
