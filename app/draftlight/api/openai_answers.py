"""This puts a call's replies into the shapes of OpenAI's chat and text completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from draftlight.figures import text_of
from draftlight_backend.events import Echo, EngineInfo, Event, Finished, Round, Token
from draftlight_backend.traces import spelling

from .answers import Answer, ReplySoFar
from .bodies import Call
from .call_reader import CallPiece
from .errors import ApiError
from .fields import Json
from .traces import logprob_json


class Completion(ReplySoFar, ABC):
    """A completion is one of an answer's choices."""

    ID_PREFIX = WHOLE = CHUNK = ""

    def __init__(self, call: Call, info: EngineInfo, index: int) -> None:
        super().__init__(call, info)
        self._call = call
        self._index = index

    def first_deltas(self) -> list[Json]:
        return []

    def deltas(self, event: Event) -> list[Json]:
        """Takes note of the event, and gives the choices of the chunks that tell of it."""
        tokens = self.note(event)
        deltas = self._deltas_of(tokens) if isinstance(event, Round | Finished) else []
        return deltas + ([self._choice(self._no_delta(), None, is_last=True)] if self.finished else [])

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _deltas_of(self, tokens: Sequence[Token]) -> list[Json]: ...

    @abstractmethod
    def _no_delta(self) -> Json: ...

    def _reason(self) -> str:
        assert self.finished
        return self.finished.reason

    def _choice(self, fields: Json, logprobs: Json | None, is_last: bool = False) -> Json:
        reason = self._reason() if is_last else None
        own_figures = {"speculation": self.speculation()} if is_last and self._call.num_choices > 1 else {}
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason, **own_figures}


class ChatCompletion(Completion):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, call: Call, info: EngineInfo, index: int) -> None:
        super().__init__(call, info, index)
        self._content: list[str] = []
        self._calls: list[Json] = []

    def first_deltas(self) -> list[Json]:
        return [self._choice({"delta": {"role": "assistant", "content": ""}}, None)]

    def whole(self) -> Json:
        content = "".join(self._content) or (None if self._calls else "")
        more = {"reasoning_content": text_of(self.tokens, reasoning=True), "tool_calls": self._calls}
        message = {"role": "assistant", "content": content, **_present(more), "refusal": None}
        return self._choice({"message": message}, self._logprobs(self.tokens), is_last=True)

    def _deltas_of(self, tokens: Sequence[Token]) -> list[Json]:
        parts = self.parts(tokens)
        self._content.append("".join(part for part in parts if isinstance(part, str)))
        texts = _present({"reasoning_content": text_of(tokens, reasoning=True), "content": self._content[-1]})
        deltas = [self._choice({"delta": texts}, self._logprobs(tokens))] if tokens or texts else []
        pieces = [self._call_delta(part) for part in parts if isinstance(part, CallPiece)]
        return deltas + [self._choice({"delta": {"tool_calls": [piece]}}, None) for piece in pieces]

    def _call_delta(self, piece: CallPiece) -> Json:
        if piece.name is None:
            self._calls[-1]["function"]["arguments"] += piece.arguments
            return {"index": piece.number, "function": {"arguments": piece.arguments}}
        head = {"id": "call_" + secrets.token_hex(12), "type": "function"}
        function = {"name": piece.name, "arguments": piece.arguments}
        self._calls.append({**head, "function": dict(function)})
        return {"index": piece.number, **head, "function": function}

    def _no_delta(self) -> Json:
        return {"delta": {}}

    def _reason(self) -> str:
        return "tool_calls" if self._calls and super()._reason() == "stop" else super()._reason()

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if self._call.request.logprobs is None:
            return None
        return {"content": list(map(logprob_json, tokens)), "refusal": None}


class TextCompletion(Completion):
    ID_PREFIX = "cmpl-"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, call: Call, info: EngineInfo, index: int) -> None:
        super().__init__(call, info, index)
        self._echoed: Sequence[Token] = ()
        prompt = call.prompts[index // call.body.n].raw_prompt
        self._start = len(prompt) if isinstance(prompt, str) and not call.request.echo else 0
        self._streamed = 0  # characters

    def deltas(self, event: Event) -> list[Json]:
        if isinstance(event, Echo):
            self._echoed = event.tokens
            return self._deltas_of(event.tokens)
        return super().deltas(event)

    def whole(self) -> Json:
        tokens = [*self._echoed, *self.tokens]
        return self._choice({"text": text_of(tokens)}, self._logprobs(tokens, self._start), is_last=True)

    def _deltas_of(self, tokens: Sequence[Token]) -> list[Json]:
        text = text_of(tokens)
        logprobs = self._logprobs(tokens, self._start + self._streamed)
        self._streamed += len(text)
        return [self._choice({"text": text}, logprobs)] if tokens else []

    def _no_delta(self) -> Json:
        return {"text": ""}

    def _logprobs(self, tokens: Sequence[Token], start: int) -> Json | None:
        """The first token of an echoed prompt has none."""
        if self._call.request.logprobs is None:
            return None
        offsets = [start]
        for token in tokens:
            offsets.append(offsets[-1] + len(token.text))
        return {
            "tokens": [(t.logprobs and spelling(t.logprobs[0].data)) or t.text for t in tokens],
            "token_logprobs": [token.logprobs[0].value if token.logprobs else None for token in tokens],
            "top_logprobs": [{spelling(p.data): p.value for p in t.logprobs} or None for t in tokens],
            "text_offset": offsets[:-1],
        }


class CompletionAnswer(Answer):
    LAST_FRAME = "data: [DONE]\n\n"

    def __init__(self, kind: type[Completion], call: Call, info: EngineInfo, prompt_tokens: int) -> None:
        super().__init__(call, info, prompt_tokens)
        self.completions = [kind(call, info, index) for index in range(call.num_choices)]
        self._kind = kind
        self._head = {
            "id": kind.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": info.model,
        }

    def whole(self) -> Json:
        return {
            **self._head,
            "object": self._kind.WHOLE,
            "choices": [completion.whole() for completion in self.completions],
            "usage": self._usage(),
            "speculation": self.completions[0].speculation(),
        }

    def first_chunks(self) -> list[Json]:
        return [self._chunk([delta]) for each in self.completions for delta in each.first_deltas()]

    def chunks(self, index: int, event: Event) -> list[Json]:
        chunks = [self._chunk([delta]) for delta in self.completions[index].deltas(event)]
        if isinstance(event, Finished) and index == self._call.num_choices - 1:
            if self._call.body.stream_options.include_usage:
                chunks.append(self._chunk([]) | {"usage": self._usage()})
            chunks[-1]["speculation"] = self.completions[0].speculation()
        return chunks

    def failure(self, error: ApiError) -> Json:
        return error.body

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._call.body.stream_options.include_usage else {}
        return {**self._head, "object": self._kind.CHUNK, "choices": choices, **usage}

    def _usage(self) -> Json:
        tokens = [token for completion in self.completions for token in completion.tokens]
        cached = sum(first.cached for first in self.completions[:: self._call.body.n])  # a prompt counts once
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": len(tokens),
            "total_tokens": self._prompt_tokens + len(tokens),
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(token.reasoning for token in tokens)},
        }


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
