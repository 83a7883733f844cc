"""This reads what the flags ask for, and checks it before any model loads."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftlight_backend.requests import LoadOptions, Request, Sampling, Speculation
from draftlight_models.config.spec import MODEL_DEFAULT_FIELDS, SAMPLING_FIELDS
from draftlight_models.text.message import Message

# These limit the stop strings that the page and the API take.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000


@dataclass(frozen=True)
class ReplySettings:
    sampling: dict[str, Any] = field(default_factory=dict)  # only what the user set; the model has the rest
    system: str | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    thinking: bool | None = None
    effort: str | None = None

    def __post_init__(self) -> None:
        self.request(())  # which checks every field

    def request(self, messages: Sequence[Message]) -> Request:
        system = [] if self.system is None else [Message("system", self.system)]
        return Request(
            (*system, *messages),
            Sampling(**self.sampling),
            self.max_tokens,
            self.stop,
            thinking=self.thinking,
            effort=self.effort,
            left_to_model=tuple(name for name in MODEL_DEFAULT_FIELDS if name not in self.sampling),
        )


def reply_settings(flags: argparse.Namespace) -> ReplySettings:
    given = {
        name: value for name in (*SAMPLING_FIELDS, "seed") if (value := getattr(flags, name)) is not None
    }
    return ReplySettings(
        given, flags.system, flags.max_tokens, tuple(flags.stop), flags.thinking, flags.reasoning_effort
    )


def read_k(text: str) -> Any:
    """Speculation checks the result, and names what is wrong with it."""
    try:
        return int(text)
    except ValueError:
        return text


def named_speculation(flags: argparse.Namespace) -> dict[str, Any]:
    given = {
        "k": flags.speculate_k,
        "drafter": flags.drafter,
        "rule": flags.rule,
        "threshold": flags.threshold,
        "tree": flags.tree,
        "history": flags.history,
    }
    return {name: value for name, value in given.items() if value is not None}


def speculation(flags: argparse.Namespace) -> Speculation:
    return Speculation(**named_speculation(flags))


def load_options(flags: argparse.Namespace, *, k_can_change: bool = False) -> LoadOptions:
    return LoadOptions(
        model=flags.model,
        draft_model=flags.draft_model,
        load_draft=flags.drafter not in ("lookup", "mtp") and (k_can_change or flags.speculate_k != 0),
        device=flags.device,
        quant=flags.quant,
        dtype=flags.dtype,
        compile=flags.compile,
        context=flags.context,
        threads=flags.threads,
        gpu_memory=flags.gpu_memory,
        cache_quant=flags.cache_quant,
    )
