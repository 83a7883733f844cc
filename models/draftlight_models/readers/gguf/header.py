"""This parses a GGUF file's header, checking each count and size against the file's length before using it.

The layouts of the types come from the `gguf` package. Its own reader trusts the counts, needs the whole file
on disk, and takes many seconds over a large vocabulary.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from draftlight_models.config.values import Config
from draftlight_models.errors import DamagedFile, DraftlightError

from .parts import Part, cut_short

VERSIONS = (2, 3)  # these two have the same layout
STRING = 8
ARRAY = 9
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")
DEFAULT_ALIGNMENT = 32
MOST_DIMENSIONS = 4

# Each is far above any real model's, and keeps a damaged count in a large file from taking minutes.
LONGEST_HEADER = 128 << 20
MOST_ENTRIES = 1 << 16  # of keys, or of tensors
MOST_ITEMS = 1 << 22  # in all arrays together

OTHER_FILES = {  # by their first bytes
    (b"version https://git-lfs",): "only a Git LFS pointer. Run `git lfs pull` in its folder",
    (b"lmgg", b"fmgg", b"tjgg"): "in GGML, the format before GGUF. Download a GGUF version of the model",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page. Download the file itself, and not the page about it",
}
WITHDRAWN_TYPES = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}


@dataclass(frozen=True)
class Strings:
    """An array of strings stays as it was stored, since listing a model needs few of its strings."""

    data: bytes = field(repr=False)
    count: int

    def __contains__(self, text: str) -> bool:
        return LENGTH.pack(len(text.encode())) + text.encode() in self.data

    def decode(self) -> list[str]:
        strings = []
        data = self.data
        end = 0
        for _ in range(self.count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class TensorInfo:
    part: Part
    type: str  # ggml's name for it, such as "Q4_K" or "F32"
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    offset: int  # from the start of the part
    size: int  # in bytes
    starts: Sequence[int] = ()  # if each of its experts lies apart from the next, the offset of each
    lacks_one: bool = False  # a norm's gain that was left as Qwen's checkpoints store it


@dataclass(frozen=True)
class Header:
    metadata: Config
    tensors: dict[str, TensorInfo]


def read_header(part: Part) -> Header:
    with closing(part.chunks_from(0)) as chunks:
        cursor = _Cursor(part, chunks)
        _check_format(cursor)
        tensor_count = cursor.count(least_bytes_each=32, most=MOST_ENTRIES)
        key_count = cursor.count(least_bytes_each=13, most=MOST_ENTRIES)
        metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(key_count)}
        entries = [_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise cut_short(part.label)
    start = cursor.position + -cursor.position % alignment
    tensors = {
        name: _tensor_info(part, name, kind, shape, start + offset) for name, shape, kind, offset in entries
    }
    if len(metadata) < key_count or len(tensors) < tensor_count:  # a name occurs twice
        raise cut_short(part.label)
    _check_extents(part, list(tensors.values()))
    return Header(metadata, tensors)


def _check_format(cursor: "_Cursor") -> None:
    label = cursor.part.label
    first_bytes = cursor.peek(32)
    if not first_bytes:
        raise DamagedFile(f"{label} is empty. Download it again.")
    if not any(first_bytes):  # a download that has made room for the file, and written none of it
        raise cut_short(label)
    if not b"GGUF".startswith(first_bytes[:4]):
        other = next((kind for starts, kind in OTHER_FILES.items() if first_bytes.startswith(starts)), None)
        raise DraftlightError(f"{label} is {other or 'not a GGUF file'}.")
    cursor.take(4)
    version = cursor.number("I")
    if version and not version & 0xFFFF:
        raise DraftlightError(f"{label} is a big-endian GGUF file. Download the usual, little-endian one.")
    if version not in VERSIONS:
        raise DraftlightError(f"{label} is GGUF version {version}, and Draftlight reads versions 2 and 3.")


def _tensor_entry(cursor: "_Cursor") -> tuple[str, tuple[int, ...], int, int]:
    name = cursor.string()
    dimensions = cursor.number("I")
    if not 1 <= dimensions <= MOST_DIMENSIONS:
        raise cut_short(cursor.part.label)
    shape = tuple(reversed(cursor.numbers("Q", dimensions)))
    return name, shape, cursor.number("I"), cursor.number("Q")


def _tensor_info(part: Part, name: str, number: int, shape: tuple[int, ...], offset: int) -> TensorInfo:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        raise unsupported_type(part, name, WITHDRAWN_TYPES.get(number, f"number {number}")) from None
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if shape[-1] % block_weights:
        raise cut_short(part.label)
    return TensorInfo(part, kind.name, shape, offset, math.prod(shape) // block_weights * block_bytes)


def unsupported_type(part: Part, name: str, kind: str) -> DraftlightError:
    return DraftlightError(
        f"{part.label} stores {name!r:.80} in the type {kind}, which is not supported. "
        "Choose another file of this model, such as Q4_K_M or Q8_0."
    )


def _check_extents(part: Part, tensors: list[TensorInfo]) -> None:
    """Tensors that lie within the file and do not overlap cannot need more memory than its length."""
    end = 0
    for tensor in sorted(tensors, key=lambda each: each.offset):
        if tensor.offset < end:
            raise cut_short(part.label)
        end = tensor.offset + tensor.size
    if end > part.size:
        raise DamagedFile(
            f"{part.label} is cut short: it has {part.size:,} of its {end:,} bytes. Download it again."
        )


class _Cursor:
    """The cursor fetches the header a chunk at a time, since nothing in the file says how long it is."""

    def __init__(self, part: Part, chunks: Iterator[bytes]) -> None:
        self.part = part
        self.position = 0
        self._chunks = chunks
        self._data = bytearray()
        self._limit = min(part.size, LONGEST_HEADER)
        self._items_left = MOST_ITEMS

    def peek(self, size: int) -> bytes:
        end = min(self.position + size, self._limit)
        self._fetch_to(end)
        return bytes(self._data[self.position : end])

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        self._fetch_to(self.position)
        return bytes(self._data[start : self.position])

    def number(self, form: str) -> Any:
        return self.numbers(form, 1)[0]

    def numbers(self, form: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{form}", self.take(count * struct.calcsize(form)))

    def count(self, least_bytes_each: int, most: int) -> int:
        count: int = self.number("Q")
        if count > most or self.position + count * least_bytes_each > self._limit:
            raise cut_short(self.part.label)
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.number(self._format_of(kind))
        kind = self.number("I")
        item_bytes = LENGTH.size if kind == STRING else struct.calcsize(self._format_of(kind))
        count = self.count(item_bytes, self._items_left)
        self._items_left -= count
        return self._strings(count) if kind == STRING else self.numbers(NUMBER_FORMATS[kind], count)

    def _strings(self, count: int) -> Strings:
        data = self._data
        end = self.position
        for _ in range(count):
            if end + LENGTH.size > len(data):
                self._fetch_to(end + LENGTH.size)
            end += LENGTH.size + LENGTH.unpack_from(data, end)[0]
        return Strings(self.take(end - self.position), count)

    def _format_of(self, kind: int) -> str:
        if kind not in NUMBER_FORMATS:
            raise cut_short(self.part.label)
        return NUMBER_FORMATS[kind]

    def _fetch_to(self, end: int) -> None:
        while end <= self._limit and len(self._data) < end:
            if (chunk := next(self._chunks, None)) is None:
                break
            self._data += chunk
        if end > min(self._limit, len(self._data)):
            raise cut_short(self.part.label)
