import html
import random
import re

import pytest
from markdown_it import MarkdownIt

from draftlight.ui.markup import colours
from draftlight.ui.markup.render import ReplyRenderer
from tests.support.markup import generated, growing, pieces_of, tokens_of

SPAN = re.compile(r'<span data-origin="(\w+)" data-token="(\d+)">([^<]*)</span>')
COLOUR = re.compile(r'<span class="dl-syntax-(\w+)">([^<]*)</span>')


def render(pieces):
    return "".join(ReplyRenderer().extend(tokens_of(pieces)).pieces)


def marked(pieces):
    return [
        (int(index), html.unescape(text))
        for _, index, text in SPAN.findall(COLOUR.sub(r"\2", render(pieces)))
    ]


def streamed(pieces, step=1):
    """Yields how many tokens have come, and the HTML that the changes have built."""
    renderer, tokens, shown = ReplyRenderer(), tokens_of(pieces), []
    for start in range(0, len(tokens), step):
        kept, new = renderer.extend(tokens[start : start + step])
        shown[kept:] = new
        yield start + step, "".join(shown)


@pytest.mark.parametrize("seed", range(60))
def test_on_every_prefix_streaming_equals_one_pass(seed):
    pieces = generated(seed)
    for end, shown in streamed(pieces):
        assert shown == render(pieces[:end])


@pytest.mark.parametrize("kind", ["code", "paragraph"])
def test_a_block_longer_than_a_window_streams_as_it_renders(kind):
    pieces = growing(kind, 3000)
    *_, (_, shown) = streamed(pieces, step=37)
    assert shown == render(pieces)


def test_markup_is_never_cut_by_a_window():
    shown = render(pieces_of("some **bold words**, `co de` and $x + y$ " * 300))
    assert [shown.count(tag) for tag in ("<strong>", "<code>", "<math ")] == [300] * 3
    assert render(pieces_of(("plain " * 50 + "**" + "bold " * 300 + "end** ") * 5)).count("<strong>") == 5


def outline(markup):
    """Keeps the blocks and the words. Tight lists have no paragraphs in CommonMark, so those do not count."""
    markup = re.sub(r'<span class="dl-(number|language)">[^<]*</span>', "", markup)
    markup = re.sub(r"</?(span|div|button|p|br)\b[^>]*>", " ", markup)
    return re.sub(r"<(\w+)[^>]*>", r"<\1>", markup).replace("<", " <").replace(">", "> ").split()


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_blocks_nest_as_in_commonmark(first_seed):
    # markdown-it departs from CommonMark where a deeply indented line follows a block that does not hold it.
    indents = ["", "", "", " ", "  ", "   ", "\n    ", "\n\t", "\n      "]
    prefixes = ["", "", "", "> ", ">", "- ", "-\t", "* ", "1) ", "> - "]
    texts = ["h\n", "a", "a *b*", "- c", "- 1. d", "* 3. e", "# f #", "```", "~~~py", "***", "===", "g\n---"]
    reference = MarkdownIt("commonmark")
    for seed in range(first_seed, first_seed + 250):
        rng = random.Random(seed)
        text = "".join(
            "\n" + "".join(rng.choice(each) for each in (indents, prefixes, texts)) for _ in range(6)
        )
        assert outline(SPAN.sub(r"\3", COLOUR.sub(r"\2", render([text])))) == outline(
            reference.render(text)
        ), text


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
    assert all(shown in (text[index], "") for index, shown in spans)
    assert [index for index, _ in spans] == sorted({index for index, _ in spans})


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["1", ". ", "1", "st"], [(0, "1"), (1, ". "), (2, "1"), (3, "st")]),
        (["[a]", "(http://a.b)", "a"], [(0, "a"), (1, "(http://a.b)"), (2, "a")]),
        (["```", "py", "\n", "py", "\n", "```"], [(1, "py"), (3, "py"), (4, "\n")]),
        (["", "", "😀", " **b", "old**"], [(2, "😀"), (3, " "), (3, "b"), (4, "old")]),
    ],
)
def test_text_that_repeats_keeps_its_own_tokens(pieces, expected):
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
    assert SPAN.sub(r"\3", render([text])) == f"<p>{html.escape(text)}</p>"


def test_a_fences_language_stays_text():
    assert "&quot;&gt;&lt;img&gt;</span>" in render(['```"><img>\nx\n```'])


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
        (r'\color{" ="} y', "<mstyle><mi>y</mi></mstyle>"),
        (r"\mathbb{R} \to \mathbf{v}_1 \hspace{1em} \sin x", "<mi>x</mi>"),
        (r"\begin{array}{c|c}1&2\\[2pt]3&4\end{array}", "<mn>4</mn>"),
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
        r"$\text{&#x3C;b&#x3E;}$",
        pytest.param("$$" + "{" * 900 + "x" + "}" * 900 + "$$", id="deep"),
        pytest.param("$$" + "x+" * 1001 + "x$$", id="long"),
    ],
)
def test_what_is_not_a_whole_harmless_formula_is_shown_as_written(text):
    shown = render([text])
    assert "<math" not in shown
    assert "".join(part for _, part in marked([text])) == text


def test_each_token_of_a_formula_has_a_span_in_its_strip():
    shown = "".join(ReplyRenderer(10).extend(tokens_of(["so", " $", "x", "^2", "$."])).pieces)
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
    assert marked(pieces) == [(0, "Python title"), (1, "ret"), (2, "urn '<"), (3, "b>'\n")]
    assert not COLOUR.search(render(["```unheard-of\nreturn 1\n```"]))


@pytest.mark.parametrize(
    ("language", "unit"),
    [
        ("python", 'def f():\n    """\n' + "if not in a string\n" * 90 + '"""\n    return 1\n'),
        ("js", "/*\n" + "if not in a comment\n" * 90 + "*/\nlet a = 1;\n"),
        ("css", "a {\n" + "  color: red;\n" * 20 + "}\n"),
    ],
    ids=["string", "comment", "rule"],
)
def test_long_code_is_lexed_in_windows_that_change_no_colour(monkeypatch, language, unit):
    expected = COLOUR.findall(colours.coloured_html(unit, colours.colours_of(unit, language)))
    lexer, sizes = colours._lexer(language), []
    lex = lexer.get_tokens_unprocessed
    monkeypatch.setattr(lexer, "get_tokens_unprocessed", lambda code: sizes.append(len(code)) or lex(code))
    repeats = 30_000 // len(unit)
    found = COLOUR.findall(render([f"```{language}\n" + unit * repeats]))
    assert [(kind, letter) for kind, text in found for letter in text] == [
        (kind, letter) for kind, text in expected * repeats for letter in text
    ]
    assert max(sizes) < 5000


@pytest.mark.parametrize(
    "text",
    [
        "def __init__(self):\n    if self.x:\n\t\treturn 1\n\n    return 2",
        r"Open C:\temp\*.txt, \\server\share\_old or match \d+\.\d+",
        "It is in C:\\temp\\\nor elsewhere",
    ],
)
def test_code_with_no_fence_and_paths_keep_every_character(text):
    shown = html.unescape(re.sub("<[^>]*>", "", re.sub("<br/>|</p>", "\n", render(pieces_of(text)))))
    assert shown.strip() == text.replace("\n\n", "\n")


def test_a_backslash_still_escapes_markup_in_prose():
    assert "".join(text for _, text in marked(pieces_of(r"5 \* 3 and a\_b"))) == "5 * 3 and a_b"
