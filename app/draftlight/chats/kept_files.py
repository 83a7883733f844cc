"""A file stays with its chat. The turn that brought it holds all of it, and later ones name its digest."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from draftlight_models.errors import DraftlightError

from .documents.fitting import as_asked
from .documents.parts import Document, Stretch
from .records import Attachment, Turn, UnsentFile

_brought: WeakKeyDictionary[Turn, dict[str, UnsentFile]] = WeakKeyDictionary()  # the page asks at every frame


def brought_by(turn: Turn) -> dict[str, UnsentFile]:
    """Gives the files that were attached to this turn's message, by digest."""
    if turn not in _brought:
        files = [_file(each) for each in turn.brought() if (each.source or each.text).strip() or each.images]
        _brought[turn] = {file.digest: replace(file, id=file.digest) for file in files}
    return _brought[turn]


def kept_files(
    branch: Sequence[Turn], removed: Collection[str], new: Sequence[UnsentFile] = ()
) -> list[UnsentFile]:
    """Lists the files that a message after this branch searches, besides its own `new` ones."""
    files: dict[str, UnsentFile] = {}
    for turn in branch:
        if turn.attachments:
            files |= brought_by(turn)
    replaced = {file.digest for file in new}
    documents = {key: file for key, file in files.items() if not file.image}  # an image stays in its turn
    return [file for digest, file in documents.items() if digest not in removed and digest not in replaced]


def held_by(turns: Sequence[Turn], file: UnsentFile) -> Iterator[Stretch]:
    """Gives the stretches of a file that these turns show to the model."""
    for turn in turns:
        for each in turn.attachments:
            is_its_source = (each.name, each.source or each.text) == (file.name, file.text)
            if each.file == file.digest or is_its_source:
                yield from map(Stretch._make, each.stretches)
            # Chats from before version 4 of the database have no stretches.
            if is_its_source and not each.stretches and each.text == (whole := as_asked(file)).text:
                yield from map(Stretch._make, whole.stretches)


def pages_held_by(turns: Sequence[Turn], file: UnsentFile) -> Iterator[int]:
    """Gives the numbers of a PDF's pages that these turns show as images."""
    for each in (each for turn in turns for each in turn.attachments):
        if each.file == file.digest or each.pdf == file.pdf:
            yield from each.pages


def _file(attachment: Attachment) -> UnsentFile:
    """A sent file's bytes are not kept, but its text and encoding give them again."""
    text = attachment.source or attachment.text
    if attachment.images and not text.strip():
        return UnsentFile("", attachment.name, notes=attachment.notes, image=attachment.images[0])
    try:
        data = text.encode(attachment.encoding)
    except (LookupError, ValueError):  # a PDF has no encoding, and an imported chat may name any
        data = b""
    file = UnsentFile(
        "",
        attachment.name,
        data,
        text,
        attachment.encoding,
        "",
        attachment.span,
        attachment.notes,
        pdf=attachment.pdf,
    )
    try:
        Document(file).wanted()
    except DraftlightError:  # an imported chat may name any span, too
        return replace(file, span="")
    return file
