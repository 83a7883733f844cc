"""These limits hold for every file. Past one, the file is refused before the slow work begins."""

MAX_TEXT_BYTES = 3 << 20
MAX_DOCUMENT_BYTES = 20 << 20  # a PDF or a Word file
MAX_UNPACKED_BYTES = 64 << 20  # what the parts that hold its text may expand to
MAX_PAGES = 1000

TOO_MUCH_TEXT = f"is too large: the limit for text is {MAX_TEXT_BYTES >> 20} MiB. Attach a part of it."
UNPACKS_TOO_FAR = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB. Attach a part of it."


class Unreadable(Exception):
    """The message continues a sentence that starts with the file's name."""


def check_pages(count: int) -> None:
    if count > MAX_PAGES:
        raise Unreadable(f"has {count:,} pages, and the limit is {MAX_PAGES:,}. Attach a part of it.")
