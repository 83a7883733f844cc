"""This streams token ids as text. It gives only whole characters."""

import codecs

from draftlight_models.text.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool = True) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._space_to_strip = starts_text and tokenizer.strips_leading_space

    def push(self, token: int) -> str:
        """Gives the characters that this token completes."""
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        if text and self._space_to_strip:
            text = text.removeprefix(" ")
            self._space_to_strip = False
        return text
