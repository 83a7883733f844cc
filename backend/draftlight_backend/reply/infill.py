"""This writes the prompt with which a code model fills in the middle, between a prefix and a suffix."""

from draftlight_models.errors import DraftlightError
from draftlight_models.text.tokenizer import Tokenizer

PREFIX, SUFFIX = range(2)
# Each family's tokens, with the two texts in their places.
LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),  # Qwen, Granite 4
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),  # Granite 3
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),  # Codestral
)
# A chat model's end tokens need not include those that end a file.
ENDINGS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<|file_sep|>", "<fim_pad>")


class NoInfill(DraftlightError):
    pass


def _whole_names(tokenizer: Tokenizer) -> set[str]:
    return tokenizer.added.keys() | tokenizer.controls.keys()


def infill_endings(tokenizer: Tokenizer) -> tuple[str, ...]:
    names = _whole_names(tokenizer)
    return tuple(name for name in ENDINGS if name in names)


def infill_ids(tokenizer: Tokenizer, prefix: str, suffix: str) -> list[int]:
    """The name of a control token stays text in both."""
    names = _whole_names(tokenizer)

    def filled(part: str | int) -> str | int:
        return tokenizer.controls.get(part, part) if isinstance(part, str) else (prefix, suffix)[part]

    for layout in LAYOUTS:
        if names.issuperset(part for part in layout if isinstance(part, str)):
            return tokenizer.start_ids + tokenizer.encode(list(map(filled, layout)))
    raise NoInfill("This model has no tokens for filling in the middle, so it cannot take a 'suffix'.")
