"""This spells bytes in a model's tokens. They continue a text, and may begin or end inside a character."""

import codecs
import re

from draftlight_models.text.tokenizer import Tokenizer

LOOK_BACK = 24  # bytes of the earlier text that are tokenised along with the new
# After one of these a token nearly always begins, and no tokenizer adds a space as it may at a text's start.
ANCHORS = (b"\n", b"0")
INVALID_BYTES = re.compile("([\udc80-\udcff]+)")  # as "surrogateescape" decodes them
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Speller:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """`size` is the number of ids that the network has, which may be fewer than the tokenizer's."""
        self._tokenizer = tokenizer
        self.bytes_of = [tokenizer.token_bytes(token) for token in range(size)]
        self._fragments = {
            data: token for token, data in enumerate(self.bytes_of) if len(data) == 1 or not _is_text(data)
        }
        self._longest_fragment = max(map(len, self._fragments), default=0)
        # The tags around reasoning are text to the reader, but may be control tokens to the model.
        shown = [token for token in tokenizer.controls.values() if token < size and self.bytes_of[token]]
        self._tags = {self.bytes_of[token].decode(): token for token in shown}
        self._tag = re.compile("(" + ("|".join(map(re.escape, self._tags)) or "(?!)") + ")")

    def text(self, tokens: list[int]) -> bytes:
        return b"".join([self.bytes_of[token] for token in tokens])

    def tokens(self, before: bytes, data: bytes) -> list[int]:
        """Spells `data` as the tokenizer would, given that a token ends with `before`."""
        if not data:
            return []
        for start in (before[-LOOK_BACK:].lstrip(CONTINUATION_BYTES), *ANCHORS):
            if tokens := self._ending_that_spells(self._encode(start + data), data):
                return tokens
        return self._in_fragments(data)  # the tokenizer normalises this text, or has no token for it

    def _encode(self, data: bytes) -> list[int]:
        tokens: list[int] = []
        for place, text in enumerate(INVALID_BYTES.split(data.decode(errors="surrogateescape"))):
            if place % 2:
                tokens += self._in_fragments(text.encode(errors="surrogateescape"))
            elif text:
                parts = self._tag.split(text)
                tokens += self._tokenizer.encode([self._tags.get(part, part) for part in parts])
        return tokens

    def _ending_that_spells(self, tokens: list[int], data: bytes) -> list[int]:
        first = len(tokens)
        length = 0
        while first and length < len(data) and tokens[first - 1] < len(self.bytes_of):
            first -= 1
            length += len(self.bytes_of[tokens[first]])
        return tokens[first:] if self.text(tokens[first:]) == data else []

    def _in_fragments(self, data: bytes) -> list[int]:
        """Takes the longest match each time. A byte that has no token is left out."""
        tokens = []
        at = 0
        while at < len(data):
            pieces = (data[at : at + length] for length in range(self._longest_fragment, 0, -1))
            piece = next(filter(self._fragments.__contains__, pieces), b"")
            tokens += [self._fragments[piece]] if piece else []
            at += len(piece) or 1
        return tokens


def whole_characters(before: bytes, data: bytes) -> bytes:
    """Cuts off the end of `data` if that is the beginning of a character."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(before[-3:] + data)
    return data[: max(len(data) - len(decoder.getstate()[0]), 0)]


def _is_text(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
