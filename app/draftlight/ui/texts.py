"""Tabs that show one chat share the texts of its boxes. A tab never writes over text that it has not seen."""

import zlib
from functools import lru_cache

from draftlight.chats.conversation import Conversation
from draftlight.chats.records import MESSAGE_BOX

from .tabs import Tab

SYSTEM_BOX = "system"


def texts_of(conversation: Conversation) -> dict[str, str]:
    """Gives the text of each box by its place. An edit that is on its way has no box just now."""
    boxes = list(conversation.composer.boxes.items())
    texts = {place: box.typed for place, box in boxes if box.typed or not box.held}
    return texts | {SYSTEM_BOX: conversation.record.system or ""}


def stamps_of(texts: dict[str, str]) -> dict[str, int]:
    """A stamp follows from its text alone, so it still holds after a restart."""
    return {place: _stamp(text) for place, text in ({MESSAGE_BOX: ""} | texts).items()}


def write(
    tab: Tab, conversation: Conversation, place: str, text: str, seen: int | None, taken_back: str | None
) -> dict[str, object]:
    """`seen` is the stamp of the text that the page last had from here.

    Text that it has missed stays in front of its own, and the answer gives it as `missed`.
    """
    key = (conversation.record.id, place)
    missed = texts_of(conversation).get(place, "")
    # A page that reloads may not have heard the answer to its own last write.
    if seen is None or _stamp(missed) in (seen, tab.written.get(key)) or text.startswith(missed):
        missed = ""
    text = "\n".join(filter(None, [missed, text]))
    if place == SYSTEM_BOX:
        conversation.set_system(text)
    else:
        conversation.composer.write(place, text, taken_back)
    stamp = _stamp(texts_of(conversation).get(place, ""))
    tab.written = {} if missed else {key: stamp}
    return {"stamp": stamp, "missed": missed}


@lru_cache(maxsize=16)  # the page asks at every frame
def _stamp(text: str) -> int:
    return zlib.crc32(text.encode())
