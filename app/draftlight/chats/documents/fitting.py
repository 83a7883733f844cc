"""This decides what the model is given of a message's files: each one whole, or else passages."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from itertools import islice, zip_longest

from ..records import Attachment, UnsentFile
from .parts import Document, Stretch, without
from .passages import BLOCK_LENGTH, blocks, search, with_headings
from .questions import is_about_all, mentions_of

# This says what share of the room for a prompt the message takes with these attachments.
Measure = Callable[[Sequence[Attachment]], float]

# Passages that the message could do without leave the rest to the chat so far, and to later questions.
SHARE_FOR_PASSAGES = 0.6
SHARE_BESIDE_PASSAGES = 0.75  # the most that whole files take while others need room
FEW_PASSAGES = 5  # for a narrow question, however large the context: a CPU reads each for two seconds


def as_asked(file: UnsentFile) -> Attachment:
    """Gives the whole file, or the pages or lines that the user asked for."""
    document = Document(file)
    wanted = document.wanted()
    return _attachment(document, wanted, f"You chose {document.placed(wanted)}." if file.span else "")


def can_be_cut(text: str) -> bool:
    return len(text) > 2 * BLOCK_LENGTH  # or it is one passage already


def too_long(files: Sequence[UnsentFile], measure: Measure, may_leave_out: bool = False) -> set[str]:
    """Gives the ids of the files that must go as passages, which are the longest."""
    whole = sorted(((as_asked(file), file.id) for file in files), key=lambda each: len(each[0].text))
    limit = 1.0
    while whole and (may_leave_out or can_be_cut(whole[-1][0].text)):
        if measure([attachment for attachment, _ in whole]) <= limit:
            break
        whole.pop()
        limit = SHARE_BESIDE_PASSAGES
    return {file.id for file in files} - {file_id for _, file_id in whole}


def fitted(
    files: Sequence[UnsentFile],
    long_ids: set[str],
    question: str,
    measure: Measure,
    kept_ids: Collection[str] = (),
) -> list[Attachment]:
    """The kept files, which earlier messages brought, come last and may be given nothing.

    If not even a passage of each new file fits, the files come as they were asked for.
    """
    whole = {file.id: as_asked(file) for file in files if file.id not in long_ids}
    excerpts = {file.id: Excerpts(file, question) for file in files if file.id in long_ids}
    for file in sorted(_wanted_whole(files, excerpts, question, kept_ids), key=lambda file: len(file.text)):
        others = any(each.ranked for file_id, each in excerpts.items() if file_id != file.id)
        if measure([*whole.values(), as_asked(file)]) <= (SHARE_BESIDE_PASSAGES if others else 1):
            whole[file.id] = as_asked(file)
            del excerpts[file.id]
        else:
            excerpts[file.id].widen()
    new_ids = excerpts.keys() - kept_ids
    for file_id in new_ids:
        excerpts[file_id].fall_back(2)
    if not excerpts:
        return [whole[file.id] for file in files]

    needed = _in_turn({file_id: each.num_needed for file_id, each in excerpts.items()})
    order = needed + _in_turn({key: len(each.ranked) - each.num_needed for key, each in excerpts.items()})

    def first(count: int) -> list[Attachment]:
        taken = order[:count]
        return [whole.get(file.id) or excerpts[file.id].best(taken.count(file.id)) for file in files]

    def most_within(limit: float, least: int, most: int) -> int:
        counts = range(least + 1, most + 1)
        return least + bisect_left(counts, True, key=lambda count: measure(first(count)) > limit)

    count = most_within(1, 0, len(needed))
    if count < len(new_ids):
        return [as_asked(file) for file in files if file.id not in kept_ids]
    taken_by_the_rest = measure(list(whole.values()))
    limit = taken_by_the_rest + (1 - taken_by_the_rest) * SHARE_FOR_PASSAGES
    return first(most_within(limit, count, len(order)))


def unrepeated(file: UnsentFile, attachment: Attachment, held: Sequence[Stretch]) -> Attachment:
    """Takes out what the context holds already. A whole page or file is never left with holes."""
    document = Document(file)
    picked = list(map(Stretch._make, attachment.stretches))
    new = document.with_text(without(picked, held))
    if picked and not new:
        parts = attachment.parts and f"{attachment.parts} An earlier message has that text."
        return attachment._replace(text="", source=file.text, parts=parts, stretches=())
    if picked == document.wanted():
        return attachment
    pages = [page for page in document.pages_of(new) if not document.with_text(without([page], picked))]
    new = with_headings(document, [*new, *pages])
    if not (old := document.with_text(without(picked, new))):
        return attachment
    note = f"An earlier message has some of that, from {document.named(old)}."
    return _attachment(document, new, f"{attachment.parts} {note}")


def most_that_fits(file: UnsentFile, measure: Measure) -> int:
    """Counts how many of the file's first pages or lines would fit."""
    document = Document(file)

    def is_too_long(last: int) -> bool:
        return measure([_attachment(document, [document.stretch(1, last)], "")]) > 1

    return bisect_left(range(1, len(document.starts) + 1), True, key=is_too_long)


class Excerpts:
    """These are the pieces of a long file that a message could be given, the most wanted first."""

    def __init__(self, file: UnsentFile, question: str) -> None:
        self._document = Document(file)
        self.matches = found = search(self._document, question)
        needed = list(dict.fromkeys([*found.named, *(found.rare or found.best[:1])]))
        self.num_needed = len(needed)
        self.ranked = list(dict.fromkeys([*needed, *found.best[:FEW_PASSAGES]]))
        self._lead = "Passages that match the message"
        if found.named:
            self._lead = "Named in the message" + ", or matching it" * bool(found.best)

    def widen(self) -> None:
        """A question about all of the file gets every match, or else as much of the start as fits."""
        self.ranked = list(dict.fromkeys([*self.ranked, *self.matches.best]))
        self.fall_back(2 * FEW_PASSAGES if self.matches.is_narrow else None)

    def fall_back(self, count: int | None) -> None:
        """With no match, takes that many blocks from the start."""
        if not self.ranked:
            document = self._document
            self.ranked = list(islice(document.with_text(blocks(document.text, document.wanted())), count))
            self.num_needed = min(len(self.ranked), 1)
            self._lead = "No passage matches the message. Only the start"

    def best(self, count: int) -> Attachment:
        document = self._document
        stretches = with_headings(document, self.ranked[:count])
        sentences = [
            f"{self._lead}: {document.placed(stretches)}." if stretches else "",
            "No passage matches the message." * (not self.ranked),
            "The context has no room for more." * (count < self.num_needed),
            self.matches.problem,
        ]
        return _attachment(document, stretches, " ".join(filter(None, sentences)))


def _wanted_whole(
    files: Sequence[UnsentFile], excerpts: dict[str, Excerpts], question: str, kept_ids: Collection[str]
) -> list[UnsentFile]:
    """Finds the long files that passages would not serve: for a summary, or where a new one has no match."""
    named = [file for file in files if mentions_of(file.name).search(question)]
    subjects = named or [file for file in files if file.id not in kept_ids] or files
    has_no_match = not any(each.ranked for each in excerpts.values())
    is_broad = is_about_all(question)

    def is_wanted(file: UnsentFile) -> bool:
        found = excerpts[file.id].matches
        if found.named or (found.problem and file.id in kept_ids):
            return False
        return is_broad or (has_no_match and (found.is_about_the_file or file.id not in kept_ids))

    return [file for file in subjects if file.id in excerpts and is_wanted(file)]


def _in_turn(counts: dict[str, int]) -> list[str]:
    """The files take turns, so that each has its best passage in before any has its second."""
    turns = zip_longest(*([file_id] * count for file_id, count in counts.items()))
    return [file_id for turn in turns for file_id in turn if file_id]


def _attachment(document: Document, stretches: Sequence[Stretch], parts: str) -> Attachment:
    file = document.file
    text = document.written(stretches)
    source = "" if text == file.text else file.text
    return Attachment(file.name, text, file.encoding, source, file.span, parts, file.notes, tuple(stretches))
