"""This builds a tokenizer from a GGUF file's vocabulary. It gives the ids of the model's own."""

import struct
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby

import sentencepiece
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from draftlight_models.config.values import flag
from draftlight_models.text.tokenizer import (
    BYTE_PIECE,
    SPACE_MARK,
    Tokenizer,
    added_bytes,
    byte_level_bytes,
    pattern_for,
)

from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from .vocabulary import PREFIX, TokenKind, Vocabulary, number_for_each, strings


def build_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    if vocabulary.pre_tokenizer:
        return GgufBpeTokenizer(vocabulary, vocabulary.pre_tokenizer)
    return GgufSentencePieceTokenizer(vocabulary)


class GgufTokenizer(Tokenizer):
    """Each stretch of text between control and user-defined tokens is encoded by itself."""

    def __init__(self, vocabulary: Vocabulary, adds_bos: bool) -> None:
        self.pieces = vocabulary.pieces()
        self.controls = vocabulary.of_kind(TokenKind.CONTROL, TokenKind.UNKNOWN)
        bos = vocabulary.special("bos")
        if vocabulary.pre_tokenizer is not PRE_TOKENIZERS["gemma4"]:  # early files wrongly deny it a BOS
            adds_bos = flag(vocabulary.metadata, f"{PREFIX}add_bos_token", adds_bos)
        self.start_ids = [bos] if adds_bos and bos is not None else []
        self.added = vocabulary.of_kind(TokenKind.USER_DEFINED)
        self._added_pattern = pattern_for(self.added)
        # Phi-3's markers take the white space after them along, which its file does not say.
        is_phi = vocabulary.metadata["general.architecture"] == "phi3" and not vocabulary.pre_tokenizer
        markers = self.controls | self.added if is_phi else {}
        self._strips_after = {markers[name] for name in markers.keys() - {"<unk>", "<s>", "<|endoftext|>"}}

    def make_controls(self, names: Iterable[str]) -> None:
        super().make_controls(names)
        self._added_pattern = pattern_for(self.added)

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        ids: list[int] = []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if not is_text:
                ids += map(int, run)
                continue
            for place, text in enumerate(self._added_pattern.split("".join(map(str, run)))):
                if place % 2:
                    ids.append(self.added[text])
                elif text := text.lstrip() if ids and ids[-1] in self._strips_after else text:
                    ids += self._encode_stretch(text)
        return ids

    @abstractmethod
    def _encode_stretch(self, text: str) -> list[int]: ...


class GgufBpeTokenizer(GgufTokenizer):
    strips_leading_space = False

    def __init__(self, vocabulary: Vocabulary, rules: PreTokenizer) -> None:
        super().__init__(vocabulary, rules.adds_bos)
        ordinary = vocabulary.of_kind(TokenKind.NORMAL, TokenKind.BYTE, TokenKind.USER_DEFINED)
        merges = []
        for merge in strings(vocabulary.metadata, "merges").decode():
            left, _, right = merge.partition(" ")
            if left in ordinary and right in ordinary and left + right in ordinary:
                merges.append((left, right))
        self._byte_level = rules.byte_level
        model = tokenizers.models.BPE(
            ordinary, merges, ignore_merges=rules.whole_words, byte_fallback=not rules.byte_level
        )
        self._library = tokenizers.Tokenizer(model)
        if not rules.byte_level:
            self._library.normalizer = normalizers.Replace(" ", SPACE_MARK)
            return
        if flag(vocabulary.metadata, f"{PREFIX}normalizer.nfc", rules.composes):
            self._library.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._library.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])

    def _encode_stretch(self, text: str) -> list[int]:
        ids: list[int] = self._library.encode(text).ids
        return ids

    def _piece_bytes(self, piece: str) -> bytes:
        if not self._byte_level:
            return super()._piece_bytes(piece)
        return added_bytes(piece) if piece in self.added else byte_level_bytes(piece)


class GgufSentencePieceTokenizer(GgufTokenizer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, adds_bos=True)
        self.strips_leading_space = flag(vocabulary.metadata, f"{PREFIX}add_space_prefix", True)
        texts = vocabulary.texts
        scores = number_for_each(vocabulary.metadata, "scores", len(texts))
        ordinary = vocabulary.of_kind(TokenKind.NORMAL, TokenKind.BYTE)
        byte_tokens = {text: token for text, token in ordinary.items() if BYTE_PIECE.fullmatch(text)}
        has_bytes = len(byte_tokens) == 256

        # The library insists on one unknown piece, and numbers the pieces in the order that they are given.
        self._token_of = [vocabulary.special("unknown") or 0]
        entries = [_entry("<unknown piece>", 0, TokenKind.UNKNOWN)]
        for text, token in ordinary.items():
            if "\0" not in text and (has_bytes or text not in byte_tokens):
                kind = TokenKind.BYTE if text in byte_tokens else TokenKind.NORMAL
                entries.append(_entry(text, scores[token], kind))
                self._token_of.append(token)
        model = b"".join(entries) + _settings(has_bytes)
        self._library = sentencepiece.SentencePieceProcessor(model_proto=model)

    def _encode_stretch(self, text: str) -> list[int]:
        prefix = " " if self.strips_leading_space else ""
        return [self._token_of[index] for index in self._library.encode(prefix + text)]


# SentencePiece takes its model only as a protobuf message. The numbers are those of its fields.


def _entry(text: str, score: float, kind: TokenKind) -> bytes:
    float_field = bytes([2 << 3 | 5]) + struct.pack("<f", score)
    return _field(1, _field(1, text.encode()) + float_field + _field(3, kind))


def _settings(has_bytes: bool) -> bytes:
    """Asks for BPE with byte fallback, and for no change to the text but marks in place of its spaces."""
    trainer_spec = _field(3, 2) + _field(35, has_bytes)
    normalizer_spec = _field(3, False) + _field(4, False)
    return _field(2, trainer_spec) + _field(3, normalizer_spec)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
