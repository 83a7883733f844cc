"""This cuts a file into passages, and ranks them by how well they match a question."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise

from ..matching import search_terms
from .parts import Document, Stretch

BLOCK_LENGTH = 400  # characters; a passage is two blocks, and overlaps its neighbours by one
MOST_PASSAGES = 200
MOST_TERMS = 64
MOST_HEADING_LINES = 6
LEAST_SHARE_OF_BEST = 0.35  # a weaker match takes time to read, and mostly distracts the model
LEAST_SCORE = 0.01  # FTS5 gives next to nothing for a word that half of the passages have
# These words say what is wanted, or name the file, and so say nothing about where to look.
ASKING = re.compile(
    r"a|an|the|of|in|on|at|to|for|by|with|and|or|is|are|was|were|be|do|does|did|it|its|this|that|i|me|my|you|s"
    r"|what|which|who|when|where|why|how|can|please|tell|give|say|says|about|according|explain|summar\w+"
    r"|attached|document|file|pdf|text"
)
BLOCK_ENDS = [re.compile(each) for each in (r"\f|\n\n|[.!?|]\n", r"[.!?] |[。！？]", r"\n", r"\s")]
PAGE_ASKED = re.compile(r"\b(?:pages?|pp?\.)\s*(\d{1,4})(?:\s*(?:-|–|to)\s*(\d{1,4}))?", re.IGNORECASE)
TABLE_RULE = "\n| --- |"


def blocks(text: str, within: Sequence[Stretch]) -> Iterator[Stretch]:
    """Cuts at the best kind of place that lies in the second half of a block's length."""
    for start, limit in within:
        while start < limit:
            end = min(start + BLOCK_LENGTH, limit)
            if end < limit:
                places = (list(each.finditer(text, start + BLOCK_LENGTH // 2, end)) for each in BLOCK_ENDS)
                end = next((found[-1].end() for found in places if found), end)
            yield Stretch(start, end)
            start = end


def best_passages(document: Document, question: str) -> list[Stretch]:
    """Ranks the passages, best first. A page that the question names comes before them all."""
    wanted = document.wanted()
    passages = []
    for stretch in wanted:
        cut = list(blocks(document.text, [stretch]))
        passages += [Stretch(first.start, second.end) for first, second in pairwise(cut)] or cut
    texts = [document.text[start:end] for start, end in passages]
    named = list(blocks(document.text, _pages_asked(document, question, wanted)))
    if named:
        question = PAGE_ASKED.sub(" ", question)
    return named + [passages[number] for number in _ranked(texts, question)]


def table_heading(document: Document, passage: Stretch) -> list[Stretch]:
    """Finds the row that names the columns, if the passage begins among a table's rows."""
    text = document.text
    if document.file.name.lower().endswith((".csv", ".tsv")):
        # A title may stand above the names, and fills fewer cells than they do.
        lines = text[:BLOCK_LENGTH].split("\n")[:MOST_HEADING_LINES]
        cells = [len(re.findall(r"[^,;\t]+", line)) for line in lines]
        return [document.stretch(1, cells.index(max(cells)) + 1)]
    rule = text.rfind(TABLE_RULE, 0, passage.start)
    if rule < 0 or text.find("\n\n", rule, passage.start) >= 0:
        return []
    return [Stretch(text.rfind("\n", 0, rule) + 1, rule)]


def _pages_asked(document: Document, question: str, wanted: Sequence[Stretch]) -> list[Stretch]:
    count = len(document.starts) if document.unit == "page" else 0
    ranges = [(int(first), int(last or first)) for first, last in PAGE_ASKED.findall(question)[:MOST_TERMS]]
    asked = [document.stretch(first, last) for first, last in ranges if 1 <= first <= last <= count]
    return [each for each in asked if any(start <= each.start and each.end <= end for start, end in wanted)]


def _ranked(texts: Sequence[str], question: str) -> list[int]:
    if not (query := _query(question)):
        return []
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE passages USING fts5 (terms, content='', tokenize='porter ascii')")
        rows = ((number, " ".join(_words(text))) for number, text in enumerate(texts))
        db.executemany("INSERT INTO passages (rowid, terms) VALUES (?, ?)", rows)
        found = db.execute(
            "SELECT rowid, -rank FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?",
            (query, MOST_PASSAGES),
        ).fetchall()
    least = max(LEAST_SCORE, LEAST_SHARE_OF_BEST * found[0][1]) if found else 0
    return [number for number, score in found if score >= least]


def _words(text: str) -> list[str]:
    """Joins a word that was hyphenated at the end of a line, as in a PDF."""
    terms = search_terms(re.sub(r"(?<=[a-z])[-\xad]\n(?=[a-z])|\xad", "", text)).split()
    return [term for term in terms if term.isalnum()]


def _query(question: str) -> str:
    """Any word may match. Pairs of neighbours count too, which is what finds words in Chinese or Japanese."""
    words = [word for word in _words(question) if not ASKING.fullmatch(word)]
    if len(words) > MOST_TERMS:  # a long message has its question at one end
        words = words[: MOST_TERMS // 2] + words[-MOST_TERMS // 2 :]
    phrases = dict.fromkeys([*words, *map(" ".join, pairwise(words))])
    return " OR ".join(f'"{phrase}"' for phrase in phrases)
