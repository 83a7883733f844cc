"""This reads the images in a request's messages. They come in the request itself, and are never fetched."""

import base64
import re
from dataclasses import dataclass, field

from draftlight.chats.documents.images import is_image
from draftlight_models.errors import DraftlightError
from draftlight_models.images import KNOWN_KINDS, Image, check_header, digest_of, mark_of, read_image

IMAGE_PARTS = ("image_url", "input_image", "image")
MAX_IMAGES = 100
MAX_TOTAL_PIXELS = 1_000_000_000
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
NOT_FETCHED = "has an image that is not given in base64, as a data: URL. Draftlight fetches no address"


@dataclass
class RequestImages:
    """It is the context of a body's validation. Nothing is decoded until all limits have been checked."""

    _files: dict[str, bytes] = field(default_factory=dict)
    _count: int = 0
    _pixels: int = 0

    def __len__(self) -> int:
        return self._count

    def mark(self, part: object) -> str:
        """Takes an image part of any protocol, and gives what stands for it in the message's text."""
        self._count += 1
        if self._count > MAX_IMAGES:
            raise ValueError(f"passes the limit of {MAX_IMAGES} images in a request")
        data = _bytes_of(part)
        try:
            if not (data and is_image("it", data)):
                raise ValueError(f"has an image that is no {KNOWN_KINDS} file")
            self._pixels += check_header(data, "it")[0]
        except DraftlightError as error:
            raise ValueError(f"has an image that cannot be used: {error}".removesuffix(".")) from error
        if self._pixels > MAX_TOTAL_PIXELS:
            raise ValueError(f"passes the limit of {MAX_TOTAL_PIXELS // 10**6:,} megapixels in a request")
        digest = digest_of(data)
        self._files[digest] = data
        return mark_of(digest)

    def decoded(self) -> tuple[Image, ...]:
        return tuple(read_image(data, "An image") for data in self._files.values())


def _bytes_of(part: object) -> bytes:
    match part:
        case {"image_url": {"url": str(url)} | str(url)} if head := DATA_URL.match(url):
            text = url[head.end() :]
        case {"source": {"type": "base64", "data": str(text)}}:
            pass
        case _:
            raise ValueError(NOT_FETCHED)
    try:
        return base64.b64decode(text + "==")  # it skips line breaks; some clients leave out the padding
    except ValueError:
        raise ValueError("has an image that is not valid base64") from None
