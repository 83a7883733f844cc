"""This reads and checks the tokens that a GGUF header lists."""

from dataclasses import dataclass
from enum import IntEnum

from draftlight_models.config.values import Config, wrong_value
from draftlight_models.errors import DraftlightError
from draftlight_models.text.markers import GEMMA_CALL_TAGS, GEMMA_QUOTE, HARMONY, THOUGHT_CHANNEL
from draftlight_models.text.tokenizer import SPACE_MARK

from .header import Strings
from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

PREFIX = "tokenizer.ggml."
# The name of each token in a template, and in the file.
NAMED_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # so the format spells it
    "mask_token": "mask",
}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file gives none
# A file lists one end token where config.json may have had several, so these count by their text.
END_MARKERS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<|return|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
)
# Gemma 4's own tokenizer has these as control tokens. The converter marks them so that llama.cpp prints them.
GEMMA4_CONTROLS = (*THOUGHT_CHANNEL[:2], *GEMMA_CALL_TAGS, GEMMA_QUOTE, "<tool_response|>")


class TokenKind(IntEnum):
    """GGUF has these numbers from SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5  # padding, up to the embedding's number of rows
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    metadata: Config
    texts: list[str]
    kinds: list[int]
    pre_tokenizer: PreTokenizer | None  # None for SentencePiece

    def pieces(self) -> dict[int, str]:
        """Names the tokens as the model's own tokenizer does, so that the two can be compared."""
        tokens = enumerate(zip(self.texts, self.kinds, strict=True))
        pieces = {token: text for token, (text, kind) in tokens if kind != TokenKind.UNUSED}
        if not self.pre_tokenizer:
            for text, token in self.of_kind(TokenKind.USER_DEFINED).items():
                pieces[token] = text.replace(" ", SPACE_MARK)
        return pieces

    def of_kind(self, *kinds: TokenKind) -> dict[str, int]:
        tokens = [token for token, kind in enumerate(self.kinds) if kind in kinds]
        return {self.texts[token]: token for token in tokens if self.texts[token]}

    def special(self, name: str) -> int | None:
        default = None if self.pre_tokenizer else SENTENCEPIECE_IDS.get(name)
        token = self.metadata.get(f"{PREFIX}{name}_token_id", default)
        return token if self._is_token(token) else None

    def named_tokens(self) -> dict[str, str]:
        tokens = {name: self.special(in_file) for name, in_file in NAMED_TOKENS.items()}
        return {name: self.texts[token] for name, token in tokens.items() if token is not None}

    def end_tokens(self) -> frozenset[int]:
        added = self.of_kind(TokenKind.CONTROL, TokenKind.USER_DEFINED)
        tokens = [*map(self.special, ("eos", "eot", "eom")), *map(added.get, END_MARKERS)]
        tokens.append(added.get("<eos>", added.get("</s>")))  # to Gemma, the second is a tag of HTML
        if isinstance(listed := self.metadata.get(f"{PREFIX}eos_token_ids"), tuple):  # Ollama writes this
            tokens += filter(self._is_token, listed)
        # gpt-oss goes on after the token with which Phi ends its turn.
        inner = added.get("<|end|>") if added.keys() >= {*HARMONY.tokens, "<|return|>"} else None
        return frozenset(token for token in tokens if token is not None and token != inner)

    def _is_token(self, token: object) -> bool:
        return isinstance(token, int) and 0 <= token < len(self.texts)


def read_vocabulary(metadata: Config, most_tokens: int | None = None) -> Vocabulary:
    pre_tokenizer = _pre_tokenizer(metadata)
    texts = strings(metadata, "tokens").decode()[:most_tokens]
    kinds: list[int] = [TokenKind.NORMAL] * len(texts)
    if f"{PREFIX}token_type" in metadata:
        kinds = list(number_for_each(metadata, "token_type", len(texts)))
    if pre_tokenizer:
        strings(metadata, "merges")
    vocabulary = Vocabulary(metadata, texts, list(kinds), pre_tokenizer)
    for row, text in enumerate(texts):
        if text.startswith("[PAD") and text == f"[PAD{row}]":  # older converters give these another kind
            vocabulary.kinds[row] = TokenKind.UNUSED
    # Some converters leave these as ordinary tokens. llama.cpp mends that too.
    for token in (vocabulary.special("bos"), *vocabulary.end_tokens()):
        if token is not None and kinds[token] != TokenKind.CONTROL and texts[token].startswith(("<", "[")):
            vocabulary.kinds[token] = TokenKind.CONTROL
    if pre_tokenizer is PRE_TOKENIZERS["gemma4"]:
        for text, token in vocabulary.of_kind(TokenKind.USER_DEFINED).items():
            if text in GEMMA4_CONTROLS:
                vocabulary.kinds[token] = TokenKind.CONTROL
    return vocabulary


def strings(metadata: Config, name: str) -> Strings:
    value = metadata.get(PREFIX + name)
    if not isinstance(value, Strings) or not value.count:
        raise wrong_value(PREFIX + name, "a list of strings", value)
    return value


def number_for_each(metadata: Config, name: str, tokens: int) -> tuple[int, ...]:
    value = metadata.get(PREFIX + name)
    if not isinstance(value, tuple) or len(value) < tokens:
        raise wrong_value(PREFIX + name, f"a list of {tokens} numbers", value)
    return value[:tokens]


def _pre_tokenizer(metadata: Config) -> PreTokenizer | None:
    model = metadata.get(f"{PREFIX}model")
    if model == "llama":
        return None
    if model == "gemma4":
        return PRE_TOKENIZERS[model]
    if model != "gpt2":
        raise wrong_value(f"{PREFIX}model", "gpt2 or gemma4 (BPE), or llama (SentencePiece)", model)
    name = metadata[f"{PREFIX}pre"]
    if name not in PRE_TOKENIZERS:
        raise DraftlightError(f"The pre-tokenizer {name!r:.80} is not supported.")
    return PRE_TOKENIZERS[name]
