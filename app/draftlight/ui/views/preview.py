"""This gives the preview of an unsent file: its text, and the choices for one that is too long."""

from typing import Any, NamedTuple

from draftlight.chats.composer import Composer
from draftlight.chats.documents.fitting import as_asked, can_be_cut
from draftlight.chats.documents.parts import Document
from draftlight.inputs import ENCODINGS, encoding_name
from draftlight_backend.serving.slot import Slot
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.choice import RunSettings
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress, size_in_words

from .models.activity import in_use
from .models.fitting import estimate, machine_of

TOO_LONG = (
    "This is too long for the context. As it stands, the model will get the passages that best match your "
    "message. That suits a question about a detail, but not a summary."
)


class LargerContext(NamedTuple):
    words: str
    settings: RunSettings | None = None  # None if it is not to be had


def preview_of(composer: Composer, place: str, file_id: str, slot: Slot) -> dict[str, Any]:
    file = composer.file(place, file_id)
    document = Document(file)
    choices = {name: f"{label} ({script})" for name, (label, script) in ENCODINGS.items()}
    choices.setdefault(file.encoding, encoding_name(file.encoding) or "Choose…")
    is_too_long = file.id in composer.room.too_long(composer.boxes[place].read_files())
    fit = TOO_LONG if is_too_long else "The model will get the text below." * bool(file.span)
    fitting = composer.room.most_that_fits(file) if is_too_long else 0
    larger = larger_context(composer, place, slot) if is_too_long else None
    return {
        "name": file.name,
        "text": as_asked(file).text,
        "encoding": file.encoding,
        "encodings": choices if file.data else {},
        "fit": f"{fit} {document.skipped()}".strip(),
        "unit": document.unit,
        "span": file.span,
        "can_narrow": len(document.starts) > 1 and (can_be_cut(file.text) or document.unit == "page"),
        "first_part": f"1–{fitting}" if 1 < fitting < len(document.starts) else "",
        "larger": larger and {"words": larger.words, "is_possible": bool(larger.settings)},
    }


def larger_context(composer: Composer, place: str, slot: Slot) -> LargerContext:
    """Finds the context that would hold a message's files, if the pair fits with it at the same precision."""
    pair = in_use(slot)
    machine = slot.loader.machine and machine_of(slot)
    if not pair or not machine or place not in composer.boxes or slot.attempt:
        return LargerContext("A larger context can be chosen once the model has loaded.")
    needed = composer.room.context_needed(composer.boxes[place].read_files())
    lead = f"All of it needs a context of {needed:,} tokens"
    try:
        specs = [locate(name, ignore_progress).reader.spec() for name in pair.names()]
    except DraftlightError as error:
        return LargerContext(f"{lead}. {error}")
    if needed > specs[0].max_context:
        return LargerContext(f"{lead}, and this model can have {specs[0].max_context:,} at most.")
    now = slot.loader.settings
    settings = now._replace(context=min(1 << (needed - 1).bit_length(), specs[0].max_context))
    found = estimate(machine, specs, settings)
    if found.problem or found.precision != estimate(machine, specs, now).precision:
        return LargerContext(f"{lead}, for which this machine lacks the memory.")
    words = f"{lead}. With {settings.context:,}, the models take {size_in_words(found.needed)} of memory."
    return LargerContext(words, settings)
