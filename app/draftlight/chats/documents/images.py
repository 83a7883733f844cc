"""This reads an attached image, and makes the small copies that pages and exports show."""

import base64
import io
import re
from pathlib import PurePath
from weakref import WeakKeyDictionary

from draftlight.inputs import media_type
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.identity import short_title
from draftlight_models.hub.library import local_models
from draftlight_models.images import FORMATS, KNOWN_KINDS, Image

SMALLEST_SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
THUMBNAIL_SIDE = 480
LARGE_SIDE = 1280
HEAD_BYTES = 8192  # enough to tell a file's kind
OTHER_SUFFIXES = ("heic", "heif", "avif", "jxl", "psd", "dng", "cr2", "cr3", "nef", "arw")
RAW_SUFFIXES = OTHER_SUFFIXES[5:]  # these are TIFF files, of which only a small preview could be read

_copies: WeakKeyDictionary[Image, dict[int, str]] = WeakKeyDictionary()  # the page asks at every frame


def is_image(name: str, data: bytes) -> bool:
    """Goes by the contents before the name, and refuses an image of another kind."""
    media, suffix = media_type(data[:HEAD_BYTES], name), PurePath(name).suffix[1:].lower()
    if media.startswith("image/") and suffix not in RAW_SUFFIXES:
        kind = re.sub(r"^image/(x-|vnd\.)?|\+xml$", "", media).upper()
    elif suffix in OTHER_SUFFIXES and not media.startswith("text/"):
        kind = suffix.upper()
    else:
        return False
    if kind not in FORMATS:
        raise DraftlightError(f"{name} is an image in {kind} format. Save it as {KNOWN_KINDS}.")
    return True


def cannot_see(model: str) -> str:
    seers = (each for each in local_models() if each.can_chat and each.spec and each.spec.vision)
    other = next(
        (short_title(each.name) for each in seers if short_title(each.name) != short_title(model)), None
    )
    advice = f"{other} can, and is on this machine." if other else f"{SMALLEST_SEER} is a small one that can."
    return f"{short_title(model)} cannot see images. {advice}"


def data_url(image: Image, side: int = THUMBNAIL_SIDE) -> str:
    """A browser gets our own JPEG, and never the user's bytes. A stored image that is damaged gives none."""
    copies = _copies.setdefault(image, {})
    if side not in copies:
        try:
            image.pixels(side).save(copy := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        except DraftlightError:
            return ""
        copies[side] = f"data:image/jpeg;base64,{base64.b64encode(copy.getvalue()).decode()}"
    return copies[side]
