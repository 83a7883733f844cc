"""This cuts a file into passages, and ranks them by how well they match a question."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from ..matching import search_terms
from .parts import Document, Stretch, merged, without
from .questions import is_about_all, mentions_of, named_ranges, topic_of

BLOCK_LENGTH = 400  # characters; a passage is two blocks, and overlaps its neighbours by one
MOST_PASSAGES = 200
MOST_TERMS = 64
MOST_HEADING_LINES = 6
RARE = 6  # a word that is in no more passages than this stands in about three places
PAGE_LENGTH = 3000  # characters; for "the last page" of a file that has no pages
LEAST_SHARE_OF_BEST = 0.35  # a weaker match takes time to read, and mostly distracts the model
LEAST_SCORE = 0.01  # FTS5 gives next to nothing for a word that half of the passages have
# These words say what is wanted, or name the file, and so say nothing about where to look.
ASKING = re.compile(
    r"a|an|the|of|in|on|at|to|for|by|with|and|or|is|are|was|were|be|do|does|did|it|its|this|that|i|me|my|you|s"
    r"|what|which|who|when|where|why|how|can|please|tell|give|say|says|about|according|explain|summar\w+"
    r"|could|would|should|will|has|have|had|there|they|them|their|these|those|we|us|from|as|if|so|but|also|any"
    r"|much|many|now|then|just|again|more|know|want|need|find|show|make|write|mention\w*|happens?|briefly"
    r"|hi|hello|ok|okay|yes|no|thanks?|attached|document|file|pdf|text"
)
THE_FILE = re.compile(r"\b(?:document|file|pdf|attachment)\b", re.IGNORECASE)
BLOCK_ENDS = [re.compile(each) for each in (r"\f|\n\n|[.!?|]\n", r"[.!?] |[。！？]", r"\n", r"\s")]
TABLE_RULE = "\n| --- |"


class Matches(NamedTuple):
    named: list[Stretch]  # the blocks of the pages or lines that the question names
    rare: list[Stretch]  # the best passage for each of its words that the file seldom has
    best: list[Stretch]  # the passages that match well, best first
    is_narrow: bool  # the question asks for something in particular
    is_about_the_file: bool  # it speaks of the file, and of nothing in it
    problem: str  # why a page that it names cannot be given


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


def search(document: Document, question: str) -> Matches:
    wanted = document.wanted()
    passages = []
    for stretch in wanted:
        cut = list(blocks(document.text, [stretch]))
        passages += [Stretch(first.start, second.end) for first, second in pairwise(cut)] or cut
    named, problem, rest = _named(document, mentions_of(document.file.name).sub("file", question))
    # A word that the named pages have is about them, and would only bring in scraps from elsewhere.
    on_named = {word for start, end in named for word in _words(document.text[start:end])}
    words = [word for word in _words(topic_of(rest)) if not ASKING.fullmatch(word) and word not in on_named]
    if len(words) > MOST_TERMS:  # a long message has its question at one end
        words = words[: MOST_TERMS // 2] + words[-MOST_TERMS // 2 :]
    rare, best = _ranked([document.text[start:end] for start, end in passages], words) if words else ([], [])
    return Matches(
        document.with_text(blocks(document.text, named)),
        [passages[number] for number in rare],
        [passages[number] for number in best],
        is_narrow=bool(words or problem) and not is_about_all(rest),
        is_about_the_file=not words and bool(THE_FILE.search(rest)),
        problem=problem,
    )


def with_headings(document: Document, passages: Sequence[Stretch]) -> list[Stretch]:
    joined = merged(passages)
    return merged([*joined, *(heading for each in joined for heading in _table_heading(document, each))])


def _table_heading(document: Document, passage: Stretch) -> list[Stretch]:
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


def _named(document: Document, question: str) -> tuple[list[Stretch], str, str]:
    """Gives what the question names, why any of that is missing, and the rest of the question."""
    count = len(document.starts)
    ranges, rest = named_ranges(question, document.unit, count)
    named = [document.stretch(max(a, 1), min(b, count)) for a, b in ranges if a <= count and b >= 1]
    problem = f"The file ends at {document.unit} {count:,}." * any(b > count for _, b in ranges)
    if document.unit == "line":
        size = len(document.text)
        num_pages = -(-size // PAGE_LENGTH)
        pages, rest = named_ranges(rest, "page", num_pages)
        named += [Stretch(0, min(b * PAGE_LENGTH, size)) for a, b in pages if a == 1]
        ends = [(b - a + 1) * PAGE_LENGTH for a, b in pages if b == num_pages]
        named += [Stretch(max(size - length, 0), size) for length in ends]
        problem = "The file has no pages, so name its lines." if pages else problem
    if unchosen := document.with_text(without(named, document.wanted())):
        problem = f"What you chose of the file leaves out {document.named(unchosen)}."
    return without(merged(named), unchosen), problem, rest


def _ranked(texts: Sequence[str], words: Sequence[str]) -> tuple[list[int], list[int]]:
    """Gives the numbers of the best text for each rare word, and of the texts that match well."""
    # Any word may match. Pairs of neighbours count too, which is what finds words in Chinese or Japanese.
    pairs = list(map(" ".join, pairwise(words)))
    query = " OR ".join(f'"{phrase}"' for phrase in dict.fromkeys([*words, *pairs]))
    matching = "FROM passages WHERE passages MATCH ?"
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE passages USING fts5 (terms, content='', tokenize='porter ascii')")
        rows = ((number, " ".join(_words(text))) for number, text in enumerate(texts))
        db.executemany("INSERT INTO passages (rowid, terms) VALUES (?, ?)", rows)
        scores = dict(db.execute(f"SELECT rowid, -rank {matching} ORDER BY rank, rowid", (query,)))
        rare = set()
        for word in {*words, *(pair for pair in pairs if len(pair) == 3)}:  # two characters may be one word
            found = [n for (n,) in db.execute(f"SELECT rowid {matching} LIMIT ?", (f'"{word}"', RARE + 1))]
            if 0 < len(found) <= RARE:
                rare.add(max(found, key=scores.__getitem__))
    least = max(LEAST_SCORE, LEAST_SHARE_OF_BEST * max(scores.values(), default=0))
    best = [number for number, score in scores.items() if score >= least]
    return [number for number in scores if number in rare], best[:MOST_PASSAGES]


def _words(text: str) -> list[str]:
    """Joins a word that was hyphenated at the end of a line, as in a PDF."""
    terms = search_terms(re.sub(r"(?<=[a-z])[-\xad]\n(?=[a-z])|\xad", "", text)).split()
    return [term for term in terms if term.isalnum()]
