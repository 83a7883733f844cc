"""This puts a reply into the shapes of Anthropic's Messages API."""

import secrets

from draftlight_backend.events import EngineInfo

from .answers import Block, BlockAnswer
from .bodies import Call
from .errors import ApiError
from .fields import Json, read_arguments

DELTAS = {  # the type of each kind's delta, and the field that holds it
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageAnswer(BlockAnswer):
    def __init__(self, call: Call, info: EngineInfo, prompt_tokens: int) -> None:
        super().__init__(call, info, prompt_tokens)
        self._id = secrets.token_hex(12)
        self._context = info.context

    def first_chunks(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body

    def whole(self) -> Json:
        return self._message() | {"speculation": self._reply.speculation()}

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _grown(self, block: Block, piece: str) -> list[Json]:
        kind, field = DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _last_chunks(self) -> list[Json]:
        ending = {"delta": self._ending(), "usage": self._usage(), "speculation": self._reply.speculation()}
        return [{"type": "message_delta", **ending}, {"type": "message_stop"}]

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._content, self._blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call_id = f"toolu_{self._id}{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": read_arguments(block.text)}

    def _ending(self) -> Json:
        finished = self._reply.finished
        if not finished:
            reason = None
        elif finished.reason == "length":
            limit = self._call.request.max_tokens
            is_full = limit is None or self._prompt_tokens + limit > self._context
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif finished.stop:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self._blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": finished and finished.stop}

    def _usage(self) -> Json:
        """Here the input does not count what was cached."""
        return {
            "input_tokens": self._prompt_tokens - self._reply.cached,
            "cache_read_input_tokens": self._reply.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._reply.tokens),
        }
