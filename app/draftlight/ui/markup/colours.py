"""This colours the syntax of code that may still be growing."""

from functools import cache, lru_cache
from html import escape
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Literal, Name, Operator, String, _TokenType

WINDOW = 6000  # the most characters that are lexed at once, and so again for each new line
PLAIN = " "
# A colour is one letter, so that those of a text are a string as long. The nearest ancestor of a type counts.
COLOURS = {
    "k": ("keyword", (Keyword, Operator.Word, Name.Tag, Comment.Preproc, Generic.Heading)),
    "s": ("string", (String, Comment.PreprocFile, Generic.Inserted)),
    "v": ("value", (Literal, Keyword.Constant, Name.Constant, Name.Attribute, Name.Variable)),
    "n": ("name", (Name.Function, Name.Class, Name.Builtin, Name.Decorator, Keyword.Type)),
    "c": ("comment", (Comment, Generic.Prompt, Generic.Subheading)),
    "r": ("removed", (Generic.Deleted,)),
}
LETTERS = {kind: letter for letter, (_, kinds) in COLOURS.items() for kind in kinds}
LANGUAGES = frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)


def colours_of(code: str, language: str) -> str:
    """Gives a letter for each character. A line gets its colours when it ends, so most calls lex nothing."""
    colours = ""
    if (language := language.lower()) in LANGUAGES:
        lines = code[: code.rfind("\n") + 1]
        while len(lines) - len(colours) > WINDOW:
            colours += _up_to_a_fresh_start(lines[len(colours) : len(colours) + WINDOW], language)
        colours += _lexed(lines[len(colours) :], language)
    return colours.ljust(len(code), PLAIN)


@lru_cache(maxsize=4096)
def coloured_html(text: str, colours: str) -> str:
    html = ""
    start = 0
    for letter, run in groupby(colours):
        end = start + len(list(run))
        part = escape(text[start:end])
        html += part if letter == PLAIN else f'<span class="dl-syntax-{COLOURS[letter][0]}">{part}</span>'
        start = end
    return html


@lru_cache(maxsize=64)
def _up_to_a_fresh_start(window: str, language: str) -> str:
    """Keeps the colours up to a late line where the lexer can start anew.

    That is outside strings, and at best unindented.
    """
    colours = _lexed(window, language)
    starts = [i + 1 for i in range(WINDOW // 2, WINDOW - 1) if window[i] == "\n" and colours[i] == PLAIN]
    unindented = [start for start in starts if window[start].isalpha()]
    return colours[: max(unindented or starts, default=WINDOW)]


@lru_cache(maxsize=16)
def _lexed(code: str, language: str) -> str:
    pieces = [(kind, text) for _, kind, text in _lexer(language).get_tokens_unprocessed(code)]
    if "".join(text for _, text in pieces) != code:  # a few lexers drop or rewrite text
        return PLAIN * len(code)
    return "".join(_letter(kind) * len(text) for kind, text in pieces)


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, startinline=True)  # PHP without its opening tag


@cache
def _letter(kind: _TokenType) -> str:
    return LETTERS.get(kind) or (PLAIN if kind.parent is None else _letter(kind.parent))
