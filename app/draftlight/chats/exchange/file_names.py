"""This names an exported chat's file, in a way that is safe on every system."""

import re
import unicodedata

from ..records import ChatRecord

MAX_STEM_BYTES = 120
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def file_name(chat: ChatRecord, extension: str) -> str:
    title = unicodedata.normalize("NFC", chat.title)
    words = "".join(char if char.isprintable() and char not in '<>:"/\\|?*' else " " for char in title)
    stem = " ".join(words.split()).encode()[:MAX_STEM_BYTES].decode(errors="ignore").strip(" .-~") or "chat"
    if _WINDOWS_DEVICE.match(stem):
        stem = f"chat {stem}"
    return f"{stem}.{extension.lstrip('.')}"
