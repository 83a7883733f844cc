"""This gives the preview of a file by the message box: its text, and the choices for one that is too long."""

from typing import Any, NamedTuple

from draftlight.chats.composer import Box, Composer
from draftlight.chats.documents.fitting import as_asked, can_be_cut
from draftlight.chats.documents.images import LARGE_SIDE, data_url
from draftlight.chats.documents.parts import Document
from draftlight.chats.records import UnsentFile
from draftlight.inputs import ENCODINGS, encoding_name
from draftlight_backend.serving.slot import Slot
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.choice import RunSettings
from draftlight_models.progress import size_in_words

from .models.activity import in_use
from .models.fitting import estimate, machine_of, settings_in_force, spec_of

ALL = "1-"  # as a span
SEARCHED = "Each message gets the passages that best match it, and the pages or lines that it names."
TOO_LONG = (
    f"This is too long for the context. {SEARCHED} That suits a question about a detail, but not a summary."
)
LONG = f"This is slow to read whole. {SEARCHED} One that asks for a summary or a translation gets all of it."


class LargerContext(NamedTuple):
    words: str
    settings: RunSettings | None = None  # None if it is not to be had


def preview_of(composer: Composer, place: str, file_id: str, slot: Slot) -> dict[str, Any]:
    file = composer.file(place, file_id)
    if file.image:
        return {"name": file.name, "image": data_url(file.image, LARGE_SIDE)}
    document = Document(file)
    choices = {name: f"{label} ({script})" for name, (label, script) in ENCODINGS.items()}
    choices.setdefault(file.encoding, encoding_name(file.encoding) or "Choose…")
    room = composer.room()
    files = _measured_with(composer, place, file)
    is_too_long = bool(room and file.id in room.too_long(files))
    is_long = bool(room and file.id in room.long(files))
    fit = TOO_LONG if is_too_long else LONG if is_long else "The model gets the text below." * bool(file.span)
    fitting = room.most_that_fits(file) if room and is_long else 0
    larger = larger_context(composer, place, file_id, slot) if is_too_long else None
    return {
        "name": file.name,
        "text": as_asked(file).text,
        "encoding": file.encoding,
        "encodings": choices if file.data else {},
        "fit": " ".join([fit, *file.notes]).strip(),
        "unit": document.unit,
        "span": file.span,
        "can_narrow": len(document.starts) > 1 and (can_be_cut(file.text) or document.unit == "page"),
        "first_part": f"1–{fitting}" if 1 < fitting <= len(document.starts) - is_too_long else "",
        "larger": larger and {"words": larger.words, "is_possible": bool(larger.settings)},
    }


def larger_context(composer: Composer, place: str, file_id: str, slot: Slot) -> LargerContext:
    """Finds the context that would hold a message's files, if the pair fits with it at the same precision."""
    pair = in_use(slot)
    machine = slot.loader.machine and machine_of(slot)
    room = composer.room()
    if not pair or not machine or not room or slot.attempt:
        return LargerContext("A larger context can be chosen once the model has loaded.")
    needed = room.context_needed(_measured_with(composer, place, composer.file(place, file_id)))
    lead = f"All of it needs a context of {needed:,} tokens"
    try:
        specs = list(map(spec_of, pair.names()))
    except DraftlightError as error:
        return LargerContext(f"{lead}. {error}")
    if needed > specs[0].max_context:
        return LargerContext(f"{lead}, and this model can have {specs[0].max_context:,} at most.")
    now = settings_in_force(slot)
    settings = now._replace(context=min(1 << (needed - 1).bit_length(), specs[0].max_context))
    found = estimate(machine, specs, settings)
    if found.problem or found.precision != estimate(machine, specs, now).precision:
        return LargerContext(f"{lead}, for which this machine lacks the memory.")
    words = f"{lead}. With {settings.context:,}, the models take {size_in_words(found.needed)} of memory."
    return LargerContext(words, settings)


def _measured_with(composer: Composer, place: str, file: UnsentFile) -> list[UnsentFile]:
    """A message's own files must fit together. One that the chat has kept is measured alone."""
    files = composer.boxes.get(place, Box()).read_files()
    return files if file in files else [file]
