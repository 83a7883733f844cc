"""This turns text into ids and ids into bytes, for tokenizer.json and SentencePiece models."""

import codecs
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers

from draftlight_models.config.values import Config
from draftlight_models.errors import DraftlightError

from .markers import WITHIN_REPLIES
from .tokenizer_config import added_tokens, read_tokenizer_config, special_tokens

SPACE_MARK = "▁"
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer(ABC):
    pieces: dict[int, str]  # every token's name
    controls: dict[str, int]  # the tokens that only a template may produce
    added: dict[str, int]  # ordinary tokens that are found whole in a text, before it is split
    start_ids: list[int]  # what the tokenizer puts before a raw text: a BOS token, or nothing
    strips_leading_space: bool  # whether a text's first space is the tokenizer's own
    shown = WITHIN_REPLIES  # the control tokens that have text

    @property
    def size(self) -> int:
        return max(self.pieces) + 1

    @abstractmethod
    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """Numbers are control tokens. Strings are text, whatever they spell. Nothing is added."""

    def make_controls(self, names: Iterable[str]) -> None:
        """Turns those of the names that are ordinary added tokens into control tokens."""
        for name in self.added.keys() & set(names):
            self.controls[name] = self.added.pop(name)

    def token_bytes(self, token: int) -> bytes:
        """Gives the token's bytes, which may be part of a character. Most control tokens have none."""
        piece = self.pieces.get(token, "")
        is_silent = self.controls.get(piece) == token and piece not in self.shown
        return b"" if is_silent else self._piece_bytes(piece)

    def _piece_bytes(self, piece: str) -> bytes:
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE_MARK, " ").encode()


def load_tokenizer(folder: Path) -> Tokenizer:
    for name, reader in (("tokenizer.json", JsonTokenizer), ("tokenizer.model", SentencePieceTokenizer)):
        if (folder / name).exists():
            try:
                return reader(folder / name)
            except DraftlightError:
                raise
            except Exception as error:  # the tokenizers package raises plain Exception
                raise DraftlightError(f"Cannot read {folder / name}: {error}") from error
    raise DraftlightError(f"{folder} has neither tokenizer.json nor tokenizer.model.")


def pattern_for(names: Iterable[str]) -> re.Pattern[str]:
    """Splitting by it leaves the names at the odd places. The longest name wins."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)") + ")")


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others for the code points from 256 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_OF = _byte_level_alphabet()


def byte_level_bytes(piece: str) -> bytes:
    return bytes(BYTE_OF[c] for c in piece) if all(c in BYTE_OF for c in piece) else piece.encode()


def added_bytes(piece: str) -> bytes:
    """An added token is stored as plain text. But a single letter, such as é, shares its id with a byte."""
    return piece.encode() if piece[1:] else byte_level_bytes(piece)


def can_mark(piece: str) -> bool:
    """Some configs name "!" or a word as their padding. That must stay text, in prompts and in replies."""
    return len(piece.strip()) > 1 and not piece.isalnum()


class JsonTokenizer(Tokenizer):
    """Follows the file, also where transformers 5 puts its own prefix-space rule in place of a Llama's."""

    def __init__(self, path: Path) -> None:
        self._library = tokenizers.Tokenizer.from_file(str(path))
        self._library.no_truncation()
        self._library.no_padding()
        config = read_tokenizer_config(path.parent)
        self._add_tokens_of(config)
        self.pieces = {token: piece for piece, token in self._library.get_vocab().items()}
        self._entries = self._library.get_added_tokens_decoder()
        self.added = {entry.content: token for token, entry in self._entries.items()}
        self.controls = {}

        sample = self._library.encode("a")
        self.start_ids = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]

        decoder = json.loads(self._library.decoder.__getstate__()) if self._library.decoder else {}
        stages: dict[str, Any] = {stage.get("type"): stage for stage in decoder.get("decoders", [decoder])}
        if not stages.keys() & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise DraftlightError(f"The decoder {decoder.get('type')!r} in {path} is not supported.")
        self._byte_level = "ByteLevel" in stages
        metaspace_prefix = stages.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        self.strips_leading_space = "Strip" in stages or metaspace_prefix

        # The library now reads control tokens as text, and each gets an unguessable alias instead. Encoding
        # the pieces between them separately would change the ids where a prefix space is added only once.
        self._library.encode_special_tokens = True
        self._aliases: dict[int, str] = {}
        self._unaliased: dict[int, int] = {}
        flagged = {entry.content for entry in self._entries.values() if entry.special}
        self.make_controls(flagged | set(filter(can_mark, special_tokens(config))))

    def make_controls(self, names: Iterable[str]) -> None:
        super().make_controls(names)
        secret = secrets.token_hex(12)
        new = {token: f"<{secret}:{token}>" for token in self.controls.values() if token not in self._aliases}
        if not new:
            return
        self._library.add_special_tokens([self._entries[token] for token in new])
        self._library.add_tokens([_alias_of(self._entries[token], alias) for token, alias in new.items()])
        self._aliases |= new
        added = {each.content: number for number, each in self._library.get_added_tokens_decoder().items()}
        self._unaliased |= {added[alias]: token for token, alias in new.items()}

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        text = "".join(part if isinstance(part, str) else self._aliases[part] for part in parts)
        return [self._unaliased.get(t, t) for t in self._library.encode(text, add_special_tokens=False).ids]

    def _piece_bytes(self, piece: str) -> bytes:
        if not self._byte_level:
            return super()._piece_bytes(piece)
        return added_bytes(piece) if piece in self.added else byte_level_bytes(piece)

    def _add_tokens_of(self, config: Config) -> None:
        """A fine-tune may list its tokens in the config alone. Each is added only under its own id."""
        library = self._library
        present = {entry.content for entry in library.get_added_tokens_decoder().values()}
        for token, entry in added_tokens(config).items():
            if (text := entry["content"]) not in present:
                known = library.token_to_id(text)
                if token == (library.get_vocab_size() if known is None else known):
                    options = {name: bool(entry.get(name)) for name in ("lstrip", "rstrip", "normalized")}
                    library.add_tokens([tokenizers.AddedToken(text, **options)])
                    present.add(text)
        ordinary = [
            name for name in special_tokens(config) - present if library.token_to_id(name) is not None
        ]
        library.add_tokens(
            [tokenizers.AddedToken(name, normalized=False) for name in filter(can_mark, ordinary)]
        )


def _alias_of(original: tokenizers.AddedToken, alias: str) -> tokenizers.AddedToken:
    # Never normalised: Llama 2's normaliser puts a space before it, so it would match only after a space.
    return tokenizers.AddedToken(
        alias, lstrip=original.lstrip, rstrip=original.rstrip, normalized=False, special=False
    )


class SentencePieceTokenizer(Tokenizer):
    # Appended protobuf fields override earlier ones. This is normalizer_spec with add_dummy_prefix and
    # remove_extra_whitespaces off: `encode` adds the prefix itself, because it depends on the place.
    KEEP_SPACES_AS_GIVEN = b"\x1a\x04\x18\x00\x20\x00"

    def __init__(self, path: Path) -> None:
        model = path.read_bytes() + self.KEEP_SPACES_AS_GIVEN
        self._library = library = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces = {token: library.id_to_piece(token) for token in range(library.get_piece_size())}
        silent = {token for token in self.pieces if library.is_control(token) or library.is_unknown(token)}
        config = read_tokenizer_config(path.parent)
        listed = {token: entry["content"] for token, entry in added_tokens(config).items()}
        self.pieces |= listed
        special = set(filter(can_mark, special_tokens(config)))
        silent |= {token for token, piece in self.pieces.items() if piece in special}
        self.controls = {self.pieces[token]: token for token in silent}
        self.added = {text: token for token, text in listed.items() if token not in silent}
        self.strips_leading_space = config.get("add_prefix_space") is not False
        self.start_ids = (
            [library.bos_id()] if config.get("add_bos_token", True) and library.bos_id() >= 0 else []
        )
        self._prefix_after_controls = bool(config.get("legacy"))

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        ids: list[int] = []
        for part in self._with_added_tokens(parts):
            if isinstance(part, int):
                ids.append(part)
            elif part:
                prefixed = self.strips_leading_space and (not ids or self._prefix_after_controls)
                ids += self._as_text(self._library.encode(" " + part.removeprefix(" ") if prefixed else part))
        return ids

    def _as_text(self, ids: list[int]) -> Iterator[int]:
        """SentencePiece finds its user-defined pieces in any text, so a control token among them is spelt."""
        for token in ids:
            piece = self.pieces[token]
            if piece in self.controls and not self._library.is_unknown(token):
                yield from (each for letter in piece for each in self._library.encode(letter))
            else:
                yield token

    def _with_added_tokens(self, parts: Sequence[str | int]) -> Iterator[str | int]:
        added = pattern_for(self.added)
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            for place, text in enumerate(added.split(part)):
                yield self.added[text] if place % 2 else text


class TextStream:
    """Streams token ids as text, in whole characters."""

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
