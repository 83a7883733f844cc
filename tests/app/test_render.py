import html
import random
import re

import pytest

from draftlight.ui.render import PARSER, RENDERER, ReplyRenderer
from draftlight_backend.events import Token

SPAN = re.compile(r'<span data-origin="(\w+)" data-token="(\d+)">([^<]*)</span>')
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


def tokens_of(pieces):
    origins = ["accepted", "resampled", "bonus", "plain"]
    return [Token(i, piece, origins[i % 4]) for i, piece in enumerate(pieces)]


def render(pieces):
    return "".join(ReplyRenderer().blocks(tokens_of(pieces)))


def marked(pieces):
    return [(int(index), html.unescape(text)) for _, index, text in SPAN.findall(render(pieces))]


@pytest.mark.parametrize("seed", range(150))
def test_on_every_prefix_the_spans_change_nothing_and_streaming_equals_one_pass(seed):
    pieces = random.Random(seed).choices(FRAGMENTS, k=45)
    streaming = ReplyRenderer()
    for end in range(1, len(pieces) + 1):
        shown = "".join(streaming.blocks(tokens_of(pieces[:end])))
        assert shown == render(pieces[:end])
        unmarked = {"mark": lambda node: html.escape(node.content)}
        assert SPAN.sub(r"\3", shown) == RENDERER.render(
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
        "one  \none\\\none ~~one~~ ***one***\n===\n",
    ],
)
def test_every_character_is_marked_with_its_own_token(text):
    spans = marked(list(text))
    assert all(text[index] == shown or text[index : index + 1] == ";" for index, shown in spans)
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
