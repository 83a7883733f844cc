"""This reads images as people have them, and marks their places in a message's text.

Pillow is imported only for an image, so that a chat without one needs neither it nor its memory.
"""

import contextlib
import hashlib
import io
import math
import re
import secrets
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .errors import DraftlightError

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
KNOWN_KINDS = "PNG, JPEG, WebP, GIF, BMP or TIFF"
MAX_IMAGE_BYTES = 40 << 20
MAX_PIXELS = 110_000_000  # a phone's 108 megapixels
MOST_KEPT_PIXELS = 32_000_000  # no model looks closer
REMEMBERED_SIZES = 1024

# No text can spell a mark, since the secret never leaves this process.
_SECRET = secrets.token_hex(16)
IMAGE_MARK = re.compile(rf"\ufffc{_SECRET}([0-9a-f]{{64}})")

_decoding = threading.Lock()  # one image at a time bounds the memory
_sizes: dict[str, tuple[int, int]] = {}  # by digest, since a client sends its images with every request


@dataclass(frozen=True)
class Image:
    digest: str
    width: int  # as it is shown, after any turn that its EXIF asks for
    height: int
    data: bytes = field(compare=False, repr=False)  # the file as it came

    def pixels(self, longest_side: int | None = None) -> "Pixels":
        """Gives it in RGB, and no larger than the side if there is one."""
        return _decoded(self.data, "The image", longest_side)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def mark_of(digest: str) -> str:
    return f"\ufffc{_SECRET}{digest}"


def check_header(data: bytes, name: str) -> tuple[int, bool]:
    """Applies the limits without decoding. Gives the pixels' number, and whether there are further frames."""
    with _opened(data, name) as file:
        has_frames = file.format != "MPO" and getattr(file, "is_animated", False)  # a phone's HDR is an MPO
        return file.width * file.height, has_frames


def read_image(data: bytes, name: str) -> Image:
    """Decodes it once, so that a damaged file is refused here and not in the middle of a reply."""
    digest = digest_of(data)
    if not (size := _sizes.get(digest)):
        size = _decoded(data, name).size
        if len(_sizes) >= REMEMBERED_SIZES:
            _sizes.clear()
        _sizes[digest] = size
    return Image(digest, *size, data)


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator["Pixels"]:
    from PIL import Image as pillow

    if len(data) > MAX_IMAGE_BYTES:
        raise DraftlightError(f"{name} is too large: the limit for an image is {MAX_IMAGE_BYTES >> 20} MiB.")
    too_many = DraftlightError(f"{name} is too large: the limit is {MAX_PIXELS // 10**6} megapixels.")
    try:
        with _decoding, warnings.catch_warnings(action="ignore"):
            file = pillow.open(io.BytesIO(data), formats=FORMATS)
            if file.width * file.height > MAX_PIXELS:
                raise too_many
            yield file
    except pillow.DecompressionBombError:
        raise too_many from None
    except DraftlightError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything in a decoder
        raise DraftlightError(f"{name} is damaged, or is no {KNOWN_KINDS} image.") from error


def _decoded(data: bytes, name: str, longest_side: int | None = None) -> "Pixels":
    from PIL import ImageOps

    with _opened(data, name) as file:
        shrink = math.ceil(math.sqrt(file.width * file.height / MOST_KEPT_PIXELS))
        if longest_side:
            shrink = max(shrink, max(file.size) // (2 * longest_side))
        longest = max(file.size) // shrink
        file.draft(None, (max(file.width // shrink, 1), max(file.height // shrink, 1)))  # JPEG decodes less
        ImageOps.exif_transpose(file, in_place=True)
        pixels = _in_rgb(file)
        side = min(longest, longest_side or longest)
        pixels.thumbnail((side, side))
        pixels.info.clear()  # or a copy would carry the photo's place and time
        return pixels


def _in_rgb(file: "Pixels") -> "Pixels":
    """Pillow's own conversion clips wide numbers, and shows whatever colour lies under transparency."""
    from PIL import Image as pillow

    if file.mode.startswith("I") or file.mode == "F":
        numbers = file if file.mode == "F" else file.convert("I")
        highest = numbers.getextrema()[1]
        assert isinstance(highest, int | float)
        white = max(highest, 1 if file.mode == "F" else 65535)
        return numbers.point(lambda value: value * (255 / white) + 0.5).convert("L").convert("RGB")
    if not file.has_transparency_data:
        return file if file.mode == "RGB" else file.convert("RGB")
    layer = file if file.mode == "RGBA" else file.convert("RGBA")
    page = pillow.new("RGB", file.size, "white")
    page.paste(layer, mask=layer)
    return page
