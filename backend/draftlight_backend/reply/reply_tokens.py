"""This turns a reply's rounds into the tokens that are shown."""

from typing import NamedTuple

from draftlight_backend.events import Logprob, Token
from draftlight_backend.requests import Request
from draftlight_backend.speculation.outcome import Outcome
from draftlight_models.text.template import ChatTemplate
from draftlight_models.text.tokenizer import TextStream, Tokenizer

from .reasoning import ReasoningSplitter
from .stop_strings import StopStrings
from .tracing import traces

END_OF_REPLY = "(end of reply)"


class Shown(NamedTuple):
    tokens: list[Token]
    rejected: int  # drafts past the end of a reply are nobody's failure


class ReplyTokens:
    """A token passes four stages: text, the end of the turn, reasoning or answer, and the stop strings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        end_tokens: frozenset[int],
        request: Request,
        prompt_tail: str,
    ) -> None:
        """`prompt_tail` is the text just before the reply, and so before any tokens that it continues."""
        self.met_end_token = False
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        is_chat = bool(request.messages)
        self._stream = TextStream(tokenizer, starts_text=is_chat)
        so_far = "".join(map(self._stream.push, request.continues))
        self._turn_end = StopStrings(template.end_texts if is_chat else (), {})
        tags = template.reasoning_tags
        self._splitter = ReasoningSplitter(prompt_tail, tags, so_far) if tags and is_chat else None
        self._stops = StopStrings(request.stop, tokenizer.controls if request.stop else {})

    @property
    def has_ended(self) -> bool:
        return self.met_end_token or self._turn_end.stopped or self._stops.stopped

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def read(self, outcome: Outcome, round_number: int, greedy: bool) -> Shown:
        tokens: list[Token] = []
        spell = self._tokenizer.token_bytes
        rejected = 0
        traced = iter(traces(outcome, round_number, greedy, self._named))
        judgement = outcome.judgement
        for token, origin, top in zip(judgement.committed, outcome.origins, judgement.logprobs, strict=True):
            if origin != "accepted":
                rejected = outcome.num_drafted - outcome.num_accepted
            self.met_end_token = token in self._end_tokens
            if not self.met_end_token:
                logprobs = tuple(Logprob(spell(each), value) for each, value in top)
                made = Token(token, self._stream.push(token), origin, logprobs, next(traced, None))
                tokens += self._before_stop(self._split(self._turn_end.push(made)))
            if self.has_ended:
                break
        return Shown(tokens, rejected)

    def finish(self) -> list[Token]:
        """Gives what was held back. An unfinished character's bytes are dropped."""
        tokens = self._split(self._turn_end.finish()) + (self._splitter.finish() if self._splitter else [])
        return self._before_stop(tokens) + self._stops.finish()

    def _named(self, token: int) -> bytes:
        """A control token has no text, so a trace names it."""
        name = END_OF_REPLY if token in self._end_tokens else None
        return self._tokenizer.token_bytes(token) or (name or self._tokenizer.pieces.get(token, "")).encode()

    def _split(self, tokens: list[Token]) -> list[Token]:
        return self._splitter.push(tokens) if self._splitter else tokens

    def _before_stop(self, tokens: list[Token]) -> list[Token]:
        """Stop strings apply to the answer alone."""
        return [
            each for token in tokens for each in ([token] if token.reasoning else self._stops.push(token))
        ]
