"""This puts a reply into the shapes of OpenAI's Responses API."""

import secrets
import time
from itertools import count

from draftlight_backend.events import EngineInfo

from .answers import Block, BlockAnswer
from .bodies import Call
from .errors import ApiError
from .fields import Json, read_arguments
from .responses_body import CUSTOM_ARGUMENT, ResponsesBody

# For each type of item: the start of its id, the name of its events, and the field that they end with.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseAnswer(BlockAnswer):
    def __init__(self, call: Call, info: EngineInfo, prompt_tokens: int) -> None:
        super().__init__(call, info, prompt_tokens)
        assert isinstance(call.body, ResponsesBody)
        self._body = call.body
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._numbers = count()
        self._num_sent = 0  # characters of a custom tool's input

    def first_chunks(self) -> list[Json]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response() | {"status": "failed", "error": cause})

    def whole(self) -> Json:
        return self._response() | {"speculation": self._reply.speculation()}

    def _opened(self, block: Block) -> list[Json]:
        self._num_sent = 0
        item: Json = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        added = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return [added]
        return [added, self._about(block, "content_part.added", part=self._part(block))]

    def _grown(self, block: Block, piece: str) -> list[Json]:
        if self._type(block) == "custom_tool_call":
            piece = self._text(block)[self._num_sent :]
            self._num_sent += len(piece)
        return [self._about(block, f"{ITEMS[self._type(block)][1]}.delta", delta=piece)] if piece else []

    def _closed(self, block: Block) -> list[Json]:
        _, name, field = ITEMS[self._type(block)]
        chunks = [self._about(block, f"{name}.done", **{field: self._text(block)})]
        if block.kind != "call":
            chunks.append(self._about(block, "content_part.done", part=self._part(block)))
        item = self._item(block, self._status_of(block))
        return [*chunks, self._event("output_item.done", output_index=block.index, item=item)]

    def _last_chunks(self) -> list[Json]:
        return [self._event(self._status(), response=self.whole())]

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, name: str, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=self._id_of(block), output_index=block.index, **fields)

    def _status(self) -> str:
        finished = self._reply.finished
        return "in_progress" if not finished else "completed" if finished.reason == "stop" else "incomplete"

    def _status_of(self, block: Block) -> str:
        return self._status() if block is self._blocks[-1] else "completed"

    def _response(self) -> Json:
        request = self._call.request
        status = self._status()
        echoed = self._body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, self._status_of(block)) for block in self._blocks],
            "usage": self._usage() if self._reply.finished else None,
            "instructions": self._body.instructions,
            "max_output_tokens": request.max_tokens,
            "metadata": self._body.metadata,
            "parallel_tool_calls": request.structure.parallel_calls is not False,
            "store": False,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "tool_choice": echoed.get("tool_choice", "auto"),
            "tools": [tool for tool in echoed.get("tools", ()) if "name" in tool],
        }

    def _usage(self) -> Json:
        reply = self._reply
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": reply.num_reasoning},
            "total_tokens": self._prompt_tokens + len(reply.tokens),
        }

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return (
            "function_call" if self._body.callable[block.name][1].type == "function" else "custom_tool_call"
        )

    def _id_of(self, block: Block) -> str:
        return f"{ITEMS[self._type(block)][0]}_{self._id}{block.index}"

    def _text(self, block: Block) -> str:
        is_custom = self._type(block) == "custom_tool_call"
        return str(read_arguments(block.text).get(CUSTOM_ARGUMENT, "")) if is_custom else block.text

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type(block)
        item: Json = {"id": self._id_of(block), "type": kind, "status": status}
        if block.kind != "call":
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            return item | own | {"content": [self._part(block)]}
        namespace, tool = self._body.callable[block.name]
        item |= {
            "call_id": f"call_{self._id}{block.index}",
            "name": tool.name,
            ITEMS[kind][2]: self._text(block),
        }
        return item | ({"namespace": namespace} if namespace else {})
