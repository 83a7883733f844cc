"""The engine tells every front end the same events. They are frozen, and hold no tensors.

A reply is Started, then any mix of Prefill, Echo, Notice and Round, then Finished.
"""

from dataclasses import dataclass
from typing import Literal

from draftlight_models.text.calls.interface import CallFormat

from .requests import Sampling
from .traces import Trace

# The engine never emits "chosen". It marks a token that the user picked.
Origin = Literal["accepted", "resampled", "bonus", "plain", "chosen"]
FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Check:
    """This is what the self-check found for one fast path."""

    path: str
    result: Literal["passed", "failed", "off"]
    detail: str


@dataclass(frozen=True)
class EngineInfo:
    model: str
    draft_model: str | None
    path: str  # the device, precision and kernels, in words
    compiled: bool
    context: int
    sampling: Sampling  # the model's own defaults
    notices: tuple[str, ...]  # why anything runs otherwise than was asked
    checks: tuple[Check, ...] = ()
    can_switch_thinking: bool = False
    on_cpu: bool = False
    reason: str = ""  # why it is this device with these kernels
    drafters: tuple[str, ...] = ()
    reasons: bool = False  # whether the model has a way to mark reasoning
    call_format: CallFormat | None = None  # how it writes tool calls
    efforts: tuple[str, ...] = ()  # the levels of reasoning that its template knows, lowest first
    can_see: bool = False
    is_unloaded: bool = False  # the models have been freed, and the next request loads them again


@dataclass(frozen=True)
class Logprob:
    """This is the target's own log-probability of a token, before temperature, penalties and truncation."""

    data: bytes
    value: float


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # a character that spans tokens belongs to the one that completes it
    origin: Origin
    logprobs: tuple[Logprob, ...] = ()  # if asked for: this token's, then the likeliest tokens'
    trace: Trace | None = None
    reasoning: bool = False


@dataclass(frozen=True)
class Stats:
    """These are a reply's figures so far. None stands for what cannot be measured yet."""

    tokens: int = 0
    decode_tok_s: float | None = None  # tokens after the first, with the end token, over the time after it
    first_token_s: float | None = None
    rounds: int = 0  # target passes after the one that gave the first token
    drafted: int = 0
    accepted: int = 0
    tokens_per_pass: float | None = None
    plain_tok_s: float | None = None  # plain decoding, as timed on this machine
    speedup: float | None = None  # None too for a reply that drafted nothing
    compiled: bool = False
    lossy_rule: str | None = None  # set once a rule that is not exact has judged a draft
    plain_is_rough: bool = False  # plain decoding was timed while the machine's speed varied

    @property
    def from_draft(self) -> int:
        """Counts the reply's tokens that came from a draft."""
        return self.accepted

    @property
    def decoded(self) -> int:
        """Counts the tokens that `decode_tok_s` and `tokens_per_pass` both divide."""
        return round((self.tokens_per_pass or 0) * self.rounds)

    @property
    def decode_s(self) -> float:
        return self.decoded / self.decode_tok_s if self.decode_tok_s else 0.0


@dataclass(frozen=True)
class Started:
    prompt_token_ids: tuple[int, ...]
    left_out: int = 0  # how many of the oldest messages, the system prompt apart
    sampling: Sampling | None = None  # with the model's defaults filled in
    cached: int = 0  # how many of the prompt's tokens the target need not read again


@dataclass(frozen=True)
class Prefill:
    done: int
    total: int
    image_share: float | None = None  # how much of an image has been encoded, while that is what takes time


@dataclass(frozen=True)
class Echo:
    tokens: tuple[Token, ...]  # the prompt's, if the request asked for them


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Paused:
    """Other replies have the models until Resumed. The worker keeps both to itself."""


@dataclass(frozen=True)
class Resumed:
    """The reply has its caches back."""


@dataclass(frozen=True)
class Round:
    """A round is one target pass. Tokens that may be part of a character or a stop string come later."""

    tokens: tuple[Token, ...]
    drafted: int  # how many tokens ahead it guessed
    stats: Stats
    accepted: int = 0  # unlike the count in `stats`, with any that lie past the end of the reply
    drafter: str | None = None
    draft_s: float = 0.0
    verify_s: float = 0.0
    auto: bool = False  # whether `auto` chose how much to draft
    alternatives: int = 0  # the guesses of a tree that the pass scored besides the chain
    alternatives_won: int = 0  # how many of the accepted tokens came from them
    k: int | None = None  # the fixed length that was asked for; 0 with speculation off
    last_origin: Origin | None = None  # of the token that ends the round
    host_s: float = 0.0  # the CPU's share of `verify_s`, in a model that is split with a card


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    tokens: tuple[Token, ...]  # those that were still held back
    stats: Stats
    stop: str | None = None  # the stop string that ended it


@dataclass(frozen=True)
class Failed:
    """This ends a queued reply in place of Finished."""

    message: str


@dataclass(frozen=True)
class Unavailable(Failed):
    """The model that the request was prepared for has gone. The request may succeed if it is sent again."""


@dataclass(frozen=True)
class Closed(Unavailable):
    """The app quit while the request still waited for a model."""


Event = Started | Prefill | Echo | Notice | Paused | Resumed | Round | Finished | Failed
