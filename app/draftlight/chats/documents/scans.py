"""This picks the scanned pages of a PDF that go with a message as images, for a model that can see."""

from collections.abc import Callable, Collection

from ..records import Attachment, UnsentFile
from .files import draw_pages
from .marks import is_readable, is_scanned
from .parts import PAGE_BREAK, Document, Stretch, in_words
from .questions import named_ranges

MOST_SCANS = 4  # of one file with one message, since a CPU takes many seconds over each
ONLY_SCANS = "{} is scanned or holds only pictures. {} Or run the file through text recognition (OCR)."


def has_only_scans(file: UnsentFile) -> bool:
    return bool(file.pdf) and not any(map(is_readable, file.text.split(PAGE_BREAK)))


def with_scans(
    given: Attachment,
    file: UnsentFile,
    question: str,
    held: Collection[int],
    fits: Callable[[Attachment], bool],
) -> Attachment:
    """`held` are the numbers of the pages that earlier messages still show."""
    wanted = [number for number in _wanted(given, file, question, bool(held)) if number not in held]
    if has_only_scans(file):  # beside the page itself, a mark that says it was not read would mislead
        given = given._replace(text="", source="" if given.file else file.text, parts="", stretches=())
    if not wanted:
        return given
    for number, image in zip(wanted, draw_pages(file, wanted[:MOST_SCANS]), strict=False):
        more = given._replace(images=(*given.images, image), pages=(*given.pages, number))
        if not fits(more):
            break
        given = more
    sentences = [given.parts]
    if given.pages:
        sentences.append(f"Given as images: {in_words(sorted(given.pages), 'page')}.")
    if rest := wanted[len(given.pages) :]:
        advice = (
            "Name a page to ask about it." if len(given.pages) == MOST_SCANS else "The context has no room."
        )
        sentences.append(f"Not given: {in_words(sorted(rest), 'page')}. {advice}")
    return given._replace(parts=" ".join(filter(None, sentences)))


def _wanted(given: Attachment, file: UnsentFile, question: str, is_on_show: bool) -> list[int]:
    """A file that has text and goes whole keeps its pictures to itself, unless their pages are named."""
    document = Document(file)
    pages = file.text.split(PAGE_BREAK)
    ranges, _ = named_ranges(question, "page", len(pages))
    numbers = [
        number for first, last in ranges for number in range(first, min(last, len(pages)) + 1) if number
    ]
    stretches = list(map(Stretch._make, given.stretches))
    if not numbers and (file.span or has_only_scans(file)):
        numbers = document.numbers(document.wanted()) if document.unit == "page" else [1]
        numbers = [] if given.file and is_on_show else numbers  # or each message would bring more
    elif not numbers and document.unit == "page" and stretches != document.wanted():
        numbers = document.numbers(stretches)
    return [number for number in dict.fromkeys(numbers) if is_scanned(pages[number - 1])]
