"""This says what a search matches: how text splits into terms, and where in a chat a query is found."""

import re
import string
import unicodedata
from bisect import bisect_left
from typing import NamedTuple

from .records import ChatRecord, Turn

MAX_QUERY_PARTS = 32

# Scripts written without spaces (Thai to Khmer, Hangul, kana, Han) have a term for each character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff"
_LETTER = rf"[^\W_{_UNSPACED}]"
_TERM = re.compile(rf"{_LETTER}+|[^\s\x00-\x1f\x7f]")
# SQLite drops ASCII punctuation, or reads it as syntax. Its full-width twins are letters to it.
_WIDENED = {ord(mark): ord(mark) + 0xFEE0 for mark in string.punctuation}
# Unicode does not take a stroke for an accent, but someone without the key for it does.
_UNACCENTED = str.maketrans("łøđħı’", "lodhi'", "".join(map(chr, range(0x300, 0x370))))
_QUERY_PART = re.compile(r'["“„]([^"“”]+)(?:(["“”])(?!\S)|$)|\S+')


class QueryPart(NamedTuple):
    """This is a word of a query, or a phrase in quotes."""

    text: str
    is_whole: bool  # otherwise its last word may go on

    def span_in(self, text: str) -> tuple[int, int] | None:
        """Gives the start and the end of its first match."""
        terms = _TERM.findall(_fold(self.text))
        pattern = r"\s*".join(map(re.escape, terms))
        if re.match(_LETTER, terms[0]):
            pattern = f"(?<!{_LETTER}){pattern}"
        if self.is_whole and re.match(_LETTER, terms[-1]):
            pattern += f"(?!{_LETTER})"
        if not (match := re.search(pattern, _fold(text))):
            return None

        def unfolded(at: int) -> int:
            """Folding drops some characters and spells others out, as ß with ss."""
            return bisect_left(range(len(text)), at, key=lambda length: len(_fold(text[:length])))

        return unfolded(match.start()), unfolded(match.end())


class Found(NamedTuple):
    turn: Turn
    words: list[str]  # as the turn spells them


def search_terms(text: str) -> str:
    return " ".join(_TERM.findall(_fold(text))).translate(_WIDENED)


def query_parts(query: str) -> list[QueryPart]:
    parts = [QueryPart(each[1] or each[0], bool(each[2])) for each in _QUERY_PART.finditer(query)]
    return [part for part in dict.fromkeys(parts) if search_terms(part.text)][:MAX_QUERY_PARTS]


def searched_text(turn: Turn) -> str:
    """Gives what is searched of a turn, apart from its answer."""
    return "\n".join([turn.message, *(file.name for file in turn.brought())])


def best_match(chat: ChatRecord, query: str) -> Found | None:
    """Finds the turn that holds most of the query. The branch on show wins a tie, and then the newest."""
    parts = query_parts(query)
    shown = set(chat.branch(chat.leaf))
    best = None
    for turn in sorted(chat.turns.values(), key=lambda turn: (turn not in shown, -turn.created)):
        text = f"{searched_text(turn)}\n{turn.answer()}"
        words = [text[slice(*span)] for part in parts if (span := part.span_in(text))]
        if len(words) > (len(best.words) if best else 0):
            best = Found(turn, words)
        if len(words) == len(parts):
            break
    return best


def _fold(text: str) -> str:
    apart = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", apart.translate(_UNACCENTED))
