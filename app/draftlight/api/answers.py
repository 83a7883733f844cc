"""Every protocol answers through an `Answer`, which is given each event of its replies once, in order."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from draftlight.figures import stats_json, text_of
from draftlight_backend.events import EngineInfo, Event, Finished, Notice, Round, Started, Token

from .bodies import Call
from .call_reader import CallPiece, CallReader, Part
from .errors import ApiError
from .fields import Json
from .traces import traced_json

BlockKind = Literal["reasoning", "text", "call"]


class ReplySoFar:
    """What is known so far of one reply."""

    def __init__(self, call: Call, info: EngineInfo) -> None:
        self.tokens: list[Token] = []
        self.cached = 0
        self.finished: Finished | None = None
        self._is_traced = call.body.token_trace
        self._notices = list(call.notices)
        structure = call.request.structure
        calls = info.call_format
        self._reader = (
            CallReader(calls, structure, call.body.stream) if calls and structure.callable else None
        )

    def note(self, event: Event) -> Sequence[Token]:
        """Gives the event's tokens."""
        match event:
            case Started():
                self.cached = event.cached
            case Notice(text):
                self._notices.append(text)
            case Round() | Finished():
                self.tokens += event.tokens
                self.finished = event if isinstance(event, Finished) else None
                return event.tokens
        return ()

    def parts(self, tokens: Sequence[Token]) -> list[Part]:
        """Divides the answer in the latest tokens into text and calls."""
        if not self._reader:
            return [text_of(tokens)]
        return self._reader.push(text_of(tokens)) + (self._reader.finish() if self.finished else [])

    @property
    def num_reasoning(self) -> int:
        return sum(token.reasoning for token in self.tokens)

    def speculation(self) -> Json:
        assert self.finished
        figures = stats_json(self.finished.stats) | {"notices": self._notices}
        del figures["tokens"]  # here that name is the trace's; the count is in `usage`
        return figures | ({"tokens": list(map(traced_json, self.tokens))} if self._is_traced else {})


class Answer(ABC):
    LAST_FRAME = ""

    def __init__(self, call: Call, info: EngineInfo, prompt_tokens: int) -> None:
        self._call = call
        self._model = info.model
        self._prompt_tokens = prompt_tokens

    @abstractmethod
    def first_chunks(self) -> list[Json]: ...

    @abstractmethod
    def chunks(self, index: int, event: Event) -> list[Json]:
        """Takes note of an event of the reply with this index, and gives what a stream tells of it."""

    @abstractmethod
    def failure(self, error: ApiError) -> Json:
        """Gives the chunk that ends a stream badly."""

    @abstractmethod
    def whole(self) -> Json: ...

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"


@dataclass
class Block:
    """A block is a stretch of reasoning, of text, or of one call's arguments."""

    index: int
    kind: BlockKind
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """The base of the protocols that tell one reply as blocks, each of which opens, grows and closes."""

    def __init__(self, call: Call, info: EngineInfo, prompt_tokens: int) -> None:
        super().__init__(call, info, prompt_tokens)
        self._reply = ReplySoFar(call, info)
        self._blocks: list[Block] = []

    def chunks(self, index: int, event: Event) -> list[Json]:
        tokens = self._reply.note(event)
        chunks = self._add("reasoning", text_of(tokens, reasoning=True))
        for part in self._reply.parts(tokens):
            if isinstance(part, CallPiece):
                chunks += self._begin("call", part.name) if part.name else []
                chunks += self._add("call", part.arguments)
            else:
                chunks += self._add("text", part)
        if self._reply.finished:
            chunks += self._close_last() + self._last_chunks()
        return chunks

    def frame(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{super().frame(chunk)}"

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, piece: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _last_chunks(self) -> list[Json]: ...

    def _add(self, kind: BlockKind, piece: str) -> list[Json]:
        if not piece:
            return []
        chunks = [] if self._blocks and self._blocks[-1].kind == kind else self._begin(kind)
        self._blocks[-1].pieces.append(piece)
        return chunks + self._grown(self._blocks[-1], piece)

    def _begin(self, kind: BlockKind, name: str = "") -> list[Json]:
        block = Block(len(self._blocks), kind, name)
        self._blocks.append(block)
        return (self._closed(self._blocks[-2]) if block.index else []) + self._opened(block)

    def _close_last(self) -> list[Json]:
        return self._closed(self._blocks[-1]) if self._blocks else []
