"""A GGUF file only names the rules that split text into words before BPE. These are the rules, by name."""

from dataclasses import dataclass

from draftlight_models.config.values import Config

from .header import Strings


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each in turn splits the words that the one before has left
    whole_words: bool = False  # a word that is in the vocabulary is taken as it is, without any merge
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # the text is put into NFC first, unless the file says otherwise
    byte_level: bool = True  # or else pieces are text with marks for spaces, as in SentencePiece


CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # the one space or sign that a word may start with
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


def _uncased_words(digits: str, line_ends: str = r"[\r\n]*") -> str:
    return _any_of(CONTRACTIONS, LEAD + r"\p{L}+", digits, SIGNS + line_ends, SPACES)


def _cased_words(digits: str, ending: str = "") -> str:
    words = (f"{LEAD}{UPPER}*{LOWER}+{ending}", f"{LEAD}{UPPER}+{LOWER}*{ending}")
    return _any_of(*words, digits, SIGNS + r"[\r\n/]*", SPACES)


GPT2 = _any_of("'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", SIGNS, r"\s+(?!\S)", r"\s+")
# An accent or a vowel sign stays with its word.
QWEN35 = _any_of(CONTRACTIONS, LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES)
FINNISH = r" ?[^(\s|.,!?…。，、।۔،)]+"

_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0": PreTokenizer(
        (_uncased_words(THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    # This is Llama 3's vocabulary with no BOS, as in SmolLM3. Merges cannot reach all of its words.
    "smaug-bpe": PreTokenizer((_uncased_words(THREE_DIGITS),), whole_words=True),
    "dbrx": PreTokenizer((_uncased_words(THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_uncased_words(DIGIT),), composes=True),
    "qwen35": PreTokenizer((QWEN35,), composes=True),
    "gemma4": PreTokenizer((), adds_bos=True, byte_level=False),
    "kormo megrez stablelm2": PreTokenizer((_uncased_words(DIGIT),)),
    "seed-coder": PreTokenizer((_uncased_words(DIGIT, line_ends=""),)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2)),
    "gpt-2 phi-2 mpt olmo trillion mellum a.x-4.0": PreTokenizer((GPT2,)),
    "tekken pixtral": PreTokenizer((_cased_words(DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(THREE_DIGITS, CONTRACTIONS + "?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT)),
    "poro-chat": PreTokenizer((FINNISH,)),
    "viking": PreTokenizer((FINNISH, DIGIT)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}

# Old converters name no rules, and Ollama's says "default" for any that it does not know.
_BY_ARCHITECTURE = {
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("granite", "granitemoe"), "refact"),
    "smollm3": "smaug-bpe",
    "gpt-oss": "gpt-4o",
}
_BY_TOKEN = {  # that tells a vocabulary from the others of the llama architecture
    "<|begin_of_text|>": "llama-bpe",
    "<|eot_id|>": "llama-bpe",
    "[TOOL_CALLS]": "tekken",
    "<jupyter_start>": "smollm",
}


def lacks_pre_tokenizer(metadata: Config) -> bool:
    is_named = (metadata.get("tokenizer.ggml.pre") or "default") != "default"
    return metadata.get("tokenizer.ggml.model") == "gpt2" and not is_named


def pre_tokenizer_for(metadata: Config) -> str:
    """Tells the rules from the model's family."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    known = (name for token, name in _BY_TOKEN.items() if isinstance(tokens, Strings) and token in tokens)
    return _BY_ARCHITECTURE.get(metadata["general.architecture"]) or next(known, "default")
