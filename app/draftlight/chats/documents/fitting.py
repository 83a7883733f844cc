"""This decides what the model is given of a message's files: each one whole if it fits, or else passages."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice, zip_longest

from ..records import Attachment, UnsentFile
from .parts import Document, Stretch, merged
from .passages import BLOCK_LENGTH, MOST_PASSAGES, best_passages, blocks, table_heading

# This says what share of the room for a prompt the message takes with these attachments.
Measure = Callable[[Sequence[Attachment]], float]

# Passages leave the rest to the chat so far, and to the questions that follow.
SHARE_FOR_PASSAGES = 0.6
LEAST_SHARE_FOR_PASSAGES = 0.25


def as_asked(file: UnsentFile) -> Attachment:
    """Gives the whole file, or the pages or lines that the user asked for."""
    document = Document(file)
    wanted = document.wanted()
    given = f"The model was given {document.named(wanted)} of {len(document.starts):,}." if file.span else ""
    return _attachment(document, wanted, given)


def can_be_cut(text: str) -> bool:
    return len(text) > 2 * BLOCK_LENGTH  # or it is one passage already


def too_long(files: Sequence[UnsentFile], measure: Measure) -> set[str]:
    """Gives the ids of the files that must go as passages, which are the longest."""
    kept = sorted(((as_asked(file), file.id) for file in files), key=lambda each: len(each[0].text))
    limit = 1.0
    while kept and can_be_cut(kept[-1][0].text) and measure([attachment for attachment, _ in kept]) > limit:
        kept.pop()
        limit = 1 - LEAST_SHARE_FOR_PASSAGES
    return {file.id for file in files} - {file_id for _, file_id in kept}


def fitted(
    files: Sequence[UnsentFile], long_ids: set[str], question: str, measure: Measure
) -> list[Attachment]:
    """If not even a passage of each long file fits, the files come as they were asked for."""
    whole = {file.id: as_asked(file) for file in files if file.id not in long_ids}
    if not long_ids:
        return list(whole.values())
    excerpts = {file.id: Excerpts(file, question) for file in files if file.id in long_ids}
    # The files take turns, so that each has its best passage in before any has its second.
    turns = zip_longest(*([file_id] * len(each.ranked) for file_id, each in excerpts.items()))
    order = [file_id for turn in turns for file_id in turn if file_id]

    def first(count: int) -> list[Attachment]:
        taken = order[:count]
        return [whole.get(file.id) or excerpts[file.id].best(taken.count(file.id)) for file in files]

    if measure(first(len(excerpts))) > 1:
        return list(map(as_asked, files))
    taken_by_the_rest = measure(list(whole.values()))
    limit = taken_by_the_rest + (1 - taken_by_the_rest) * SHARE_FOR_PASSAGES
    counts = range(len(excerpts) + 1, len(order) + 1)
    return first(len(excerpts) + bisect_left(counts, True, key=lambda count: measure(first(count)) > limit))


def most_that_fits(file: UnsentFile, measure: Measure) -> int:
    """Counts how many of the file's first pages or lines would fit."""
    document = Document(file)

    def is_too_long(last: int) -> bool:
        return measure([_attachment(document, [document.stretch(1, last)], "")]) > 1

    return bisect_left(range(1, len(document.starts) + 1), True, key=is_too_long)


class Excerpts:
    def __init__(self, file: UnsentFile, question: str) -> None:
        self._document = document = Document(file)
        matches = best_passages(document, question)
        start = (each for each in blocks(file.text, document.wanted()) if file.text[slice(*each)].strip())
        self.ranked = matches[:MOST_PASSAGES] or list(islice(start, MOST_PASSAGES))
        self._has_matches = bool(matches)

    def best(self, count: int) -> Attachment:
        document = self._document
        passages = merged(self.ranked[:count])
        headings = [heading for each in passages for heading in table_heading(document, each)]
        stretches = merged([*passages, *headings])
        place = f"{document.named(stretches)} of {len(document.starts):,}"
        if self._has_matches:
            given = f"The model was given only the passages that best match the message, from {place}."
        else:
            given = f"No passage matches the message, so the model was given only the start, from {place}."
        return _attachment(document, stretches, given)


def _attachment(document: Document, stretches: Sequence[Stretch], given: str) -> Attachment:
    file = document.file
    text = document.written(stretches)
    source = "" if text == file.text else file.text
    return Attachment(
        file.name, text, file.encoding, source, file.span, f"{given} {document.skipped()}".strip()
    )
