"""This is the Python interface."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Literal, Self

from draftlight_backend.events import Finished, Notice, Round
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import (
    AUTO,
    DEFAULT_THRESHOLD,
    LoadOptions,
    Speculation,
    Steering,
    check_choice,
)
from draftlight_backend.serving.worker import Worker
from draftlight_backend.structure import Structure
from draftlight_models.errors import DraftlightError
from draftlight_models.text.message import Message

from .settings import ReplySettings

CLOSE_WAIT_S = 30


class Engine:
    """This loads a pair of models. The arguments are the command line's flags. Any thread may use it."""

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        draft_model: str | PathLike[str] | None = None,
        *,
        device: str = "auto",
        quant: str = "auto",
        dtype: str = "auto",
        compile: bool | None = None,
        context: int | None = None,
        threads: int | None = None,
        gpu_memory: float | None = None,
        cache_quant: str = "auto",
    ) -> None:
        target, draft = (None if name is None else fspath(name) for name in (model, draft_model))
        options = LoadOptions(
            target, draft, True, device, quant, dtype, compile, context, threads, gpu_memory, cache_quant
        )
        self._worker = Worker(Loader(options), lambda status: None)
        self._close = weakref.finalize(self, self._worker.close, CLOSE_WAIT_S)
        self._worker.start()
        self._worker.wait_until_loaded()

    @property
    def notices(self) -> tuple[str, ...]:
        """These say why anything runs otherwise than was asked."""
        return self._worker.wait_until_loaded().notices

    def reply(
        self,
        messages: str | Sequence[Mapping[str, str]],
        *,
        k: int | Literal["auto"] = AUTO,
        drafter: str = "auto",
        rule: str | None = None,
        threshold: float = DEFAULT_THRESHOLD,
        tree: bool = True,
        history: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        seed: int | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        schema: dict[str, Any] | None = None,
        logprobs: int | None = None,
        trace: bool = False,
    ) -> Iterator[Round | Notice | Finished]:
        """Yields the events of the reply to one message, or to a chat.

        Closing the iterator stops the reply.
        """
        sampling = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "seed": seed,
        }
        given = {name: value for name, value in sampling.items() if value is not None}
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        settings = ReplySettings(given, None, max_tokens, stops, thinking, reasoning_effort)
        chat = [Message("user", messages)] if isinstance(messages, str) else list(map(_message, messages))
        if not chat:
            raise DraftlightError("There is no message to reply to.")
        request = replace(
            settings.request(chat),
            structure=Structure(schema),
            logprobs=logprobs,
            trace=trace,
            template_arguments=dict(chat_template_kwargs or {}),
        )
        steering = Steering(Speculation(k, drafter, rule, threshold, tree, history))
        for event in self._worker.events(request, steering):
            if isinstance(event, Round | Notice | Finished):
                yield event

    def close(self) -> None:
        """Stops any replies and frees the models."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _message(given: Mapping[str, str]) -> Message:
    match given:
        case {"role": role, "content": str(content)}:
            check_choice("role", role, ("system", "user", "assistant"))
            if given.get("tool_calls"):
                raise DraftlightError("'tool_calls' in a message is not supported here. The API takes it.")
            reasoning = given.get("reasoning_content") or given.get("reasoning") or ""
            return Message(role, content, reasoning=str(reasoning), name=str(given.get("name") or ""))
    raise DraftlightError(f"A message must be a dict with a 'role' and a text as 'content', not {given!r}.")
