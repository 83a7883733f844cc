"""This puts a reply's tokens into OpenAI's shapes, whole or as chunks."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from draftlight.figures import text_of, token_json
from draftlight_backend.events import Finished, Logprob, Token

from .parsing import Call

Json = dict[str, Any]


class Answer:
    """Both kinds of completion share this class. It is given each token once, in order."""

    ID_PREFIX = WHOLE = CHUNK = ""

    def __init__(self, call: Call, model: str, prompt_tokens: int) -> None:
        self.notices: list[str] = []
        self._call = call
        self._prompt_tokens = prompt_tokens
        self._head = {
            "id": self.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._tokens: list[Token] = []
        self._characters = 0

    def whole(self, tokens: Sequence[Token], finished: Finished) -> Json:
        choice = self._choice(tokens, finished, streamed=False)
        usage = self._usage()
        speculation = self._speculation(finished)
        return {
            **self._head,
            "object": self.WHOLE,
            "choices": [choice],
            "usage": usage,
            "speculation": speculation,
        }

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(self, tokens: Sequence[Token]) -> list[Json]:
        return [self._chunk([self._choice(tokens, None, streamed=True)])] if tokens else []

    def last_chunks(self, finished: Finished) -> list[Json]:
        chunks = [*self.chunks(finished.tokens), self._chunk([self._choice((), finished, streamed=True)])]
        if self._call.include_usage:
            chunks.append(self._chunk([]) | {"usage": self._usage()})
        chunks[-1]["speculation"] = self._speculation(finished)
        return chunks

    def _text_fields(self, tokens: Sequence[Token], streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._call.include_usage else {}
        return {**self._head, "object": self.CHUNK, "choices": choices, **usage}

    def _choice(self, tokens: Sequence[Token], finished: Finished | None, streamed: bool) -> Json:
        text = "".join(token.text for token in tokens)
        wants_logprobs = self._call.request.logprobs is not None and (tokens or not streamed)
        logprobs = self._logprobs(tokens) if wants_logprobs else None
        self._tokens += tokens
        self._characters += len(text)
        reason = finished and finished.reason
        return {
            "index": 0,
            **self._text_fields(tokens, streamed),
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    def _usage(self) -> Json:
        prompt = self._prompt_tokens
        completion = len(self._tokens)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _speculation(self, finished: Finished) -> Json:
        figures = asdict(finished.stats) | {"notices": self.notices}
        del figures["tokens"]  # here that name is the trace's; the count is in `usage`
        return figures | ({"tokens": list(map(token_json, self._tokens))} if self._call.token_trace else {})


class ChatAnswer(Answer):
    ID_PREFIX = "chatcmpl-"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        choice = self._choice((), None, streamed=True) | {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([choice])]

    def _text_fields(self, tokens: Sequence[Token], streamed: bool) -> Json:
        parts = {"reasoning_content": text_of(tokens, reasoning=True), "content": text_of(tokens)}
        present = {name: text for name, text in parts.items() if text}
        if streamed:
            return {"delta": present}
        return {"message": {"role": "assistant", "content": "", **present, "refusal": None}}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(logprob: Logprob) -> Json:
            return {"token": _spelling(logprob), "logprob": logprob.value, "bytes": list(logprob.data)}

        content = [entry(t.logprobs[0]) | {"top_logprobs": list(map(entry, t.logprobs[1:]))} for t in tokens]
        return {"content": content, "refusal": None}


class TextAnswer(Answer):
    ID_PREFIX = "cmpl-"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def _text_fields(self, tokens: Sequence[Token], streamed: bool) -> Json:
        return {"text": text_of(tokens)}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        prompt = self._call.request.raw_prompt
        offsets = [self._characters + (len(prompt) if isinstance(prompt, str) else 0)]
        for token in tokens:
            offsets.append(offsets[-1] + len(token.text))
        return {
            "tokens": [_spelling(token.logprobs[0]) for token in tokens],
            "token_logprobs": [token.logprobs[0].value for token in tokens],
            "top_logprobs": [{_spelling(each): each.value for each in token.logprobs} for token in tokens],
            "text_offset": offsets[:-1],
        }


def _spelling(logprob: Logprob) -> str:
    return logprob.data.decode(errors="backslashreplace")
