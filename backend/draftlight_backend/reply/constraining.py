"""This compiles a grammar for one tokenizer. It imports llguidance only when a reply first needs it."""

import random
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from draftlight_backend.sampling.constraint import Constraint, GrammarFailed
from draftlight_backend.structure import BadSchema
from draftlight_models.errors import DraftlightError
from draftlight_models.text.lark import NO_FORCING, NoGrammar
from draftlight_models.text.tokenizer import Tokenizer, pattern_for

from .trial import STACK_BYTES, TOO_COMPLEX, is_within_limits, new_matcher

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

SPECIAL = b"\xff"  # llguidance's mark for a token that no text can hold
SENTINEL = "\x02"
PROBED_TOKENS = 8
_stack_size_lock = threading.Lock()


class Constrainer:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = frozenset(token for token in end_tokens if token < vocabulary)
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()
        self.can_follow = lru_cache(maxsize=1024)(self._can_follow)

    def constraint(self, grammar: str, written: Sequence[int]) -> Constraint:
        """`written` is the start of the reply, if it is being continued."""
        if not is_within_limits(grammar):
            raise NoGrammar(TOO_COMPLEX)
        matcher = _on_deep_stack(partial(new_matcher, self._index(), grammar))
        if matcher.is_error():
            raise NoGrammar(_cause(matcher.get_error()))
        if not matcher.consume_tokens(list(written)):
            raise BadSchema("The reply that is to be continued does not follow the schema.")
        constraint = Constraint(matcher, self._end_tokens)
        try:
            constraint.allowed(())  # some faults show only now
        except GrammarFailed as error:
            raise NoGrammar(error.cause) from error
        return constraint

    def _can_follow(self, grammar: str) -> bool:
        """Some patterns compile, but are too much for the lexer after a few words. So this writes a few."""
        matcher = _llguidance().LLMatcher(self._index(), NO_FORCING + grammar, log_level=0)
        chance = random.Random(0)
        for _ in range(PROBED_TOKENS):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0]
            if matcher.is_stopped():
                break
            matcher.consume_token(int(allowed[chance.randrange(len(allowed))]))
        return not matcher.is_error()

    def _index(self) -> "LLTokenizer":
        llguidance = _llguidance()
        if not self._end_tokens:
            raise BadSchema("This model has no end token, so it cannot be held to a schema.")
        with self._lock:
            if not self._indexed:
                wrapped = llguidance.TokenizerWrapper(
                    _Vocabulary(self._tokenizer, self._vocabulary, self._end_tokens)
                )
                self._indexed = llguidance.LLTokenizer(wrapped, eos_token=sorted(self._end_tokens))
            return self._indexed


def lark_pattern(pattern: str) -> str:
    return f"/{_llguidance().regex_to_lark(pattern, 'dw')}/"


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise DraftlightError("Schemas and required tool calls need the package llguidance.") from error
    return llguidance


class _Vocabulary:
    """This shows a tokenizer to llguidance, which asks it to encode the text that a grammar forces."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        spelt = [b"" if token in end_tokens else tokenizer.token_bytes(token) for token in range(size)]
        self.eos_token_id = min(end_tokens)
        self.tokens = [data or SPECIAL + b"<[%d]>" % token for token, data in enumerate(spelt)]
        self._by_byte = {data[0]: token for token, data in enumerate(spelt) if len(data) == 1}
        self._shown = {
            name: token for name, token in tokenizer.controls.items() if tokenizer.token_bytes(token)
        }
        self._shown_pattern = pattern_for(self._shown)

    def __call__(self, data: bytes) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(self._shown_pattern.split(data.decode())):
            ids += [self._shown[part]] if place % 2 else self._encode(part)
        return ids

    def _encode(self, text: str) -> list[int]:
        """The ids must spell just this text, though a tokenizer may put a space before it or normalise it."""
        ids = self._tokenizer.encode([SENTINEL + text])
        wanted = text.encode()
        for start in range(min(len(ids), 3) + 1):
            if b"".join(map(self._tokenizer.token_bytes, ids[start:])) == wanted:
                return ids[start:]
        return [self._by_byte[byte] for byte in wanted if byte in self._by_byte]


def _on_deep_stack(compile_grammar: Callable[[], "LLMatcher"]) -> "LLMatcher":
    """The library recurses for each property and reference. On a usual stack, 5,000 would end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                compiled = thread.submit(compile_grammar)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _cause(error: str) -> str:
    """Leaves out the excerpt of the grammar, which the user never wrote."""
    text = re.split(r"\n +\d+ \| |<backtrace>", error)[0].rpartition("failed to compile JSON schema: ")[2]
    text = re.sub(r"^at \d+\(\d+\): ", "", text)
    text = " ".join(text.replace("^", "").partition(" Enable '")[0].split())[:300].removesuffix(".")
    return text + "."
