"""Each route checks a call, queues it beside the page's replies, and relays its events."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse

from draftlight.settings import ReplySettings
from draftlight_backend.events import EngineInfo, Event, Failed, Finished, Notice, Round, Token, Unavailable
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.serving.worker import Job, NoModel, QueueFull, Worker
from draftlight_models.errors import DraftlightError

from .answers import Answer, ChatAnswer, Json, TextAnswer
from .errors import ApiError
from .parsing import parse_call


def api_routes(worker: Worker, flags: ReplySettings, speculation: Speculation) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    @router.get("/models")
    async def models() -> Json:
        model = {"id": _ready(worker).model, "object": "model", "created": started, "owned_by": "draftlight"}
        return {"object": "list", "data": [model]}

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await complete(http, is_chat=True)

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        return await complete(http, is_chat=False)

    async def complete(http: Request, is_chat: bool) -> Response:
        body = await http.body()
        info = _ready(worker)
        call = parse_call(body, is_chat, flags, speculation, info)
        try:
            # Tokenised here, so that a refusal does not wait in the queue.
            prompt = await run_in_threadpool(worker.whole_prompt, call.request)
            inbox = Inbox(http, Steering(call.speculation))
            request = replace(call.request, raw_prompt=prompt)
            worker.submit(Job(request, inbox.steering, inbox.deliver, info.model))
        except NoModel as error:
            raise ApiError(503, "The model is being switched.", code="model_loading") from error
        except QueueFull as error:
            raise ApiError(429, str(error), code="queue_full") from error
        except DraftlightError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            raise ApiError(400, str(error), "messages" if is_chat else "prompt", code) from error
        answer = (ChatAnswer if is_chat else TextAnswer)(call, info.model, len(prompt))
        if call.stream:
            if worker.slot.attempt or worker.slot.model != info.model:
                await inbox.wait_for_start()  # a switch may come first, and a stream cannot change its status
            headers = {"Cache-Control": "no-store"}
            return StreamingResponse(_stream(inbox, answer), media_type="text/event-stream", headers=headers)
        tokens: list[Token] = []
        async for event in inbox.replies(answer):
            tokens += event.tokens
        assert isinstance(event, Finished)
        return JSONResponse(answer.whole(tokens, event))

    return router


def _ready(worker: Worker) -> EngineInfo:
    status = worker.status
    if isinstance(status, EngineInfo):
        return status
    if isinstance(status, Failed):
        raise ApiError(503, f"The model failed to load: {status.message}", code="model_failed")
    raise ApiError(503, f"The model is still loading ({status.label}).", code="model_loading")


class Inbox:
    """Carries one reply's events from the engine's thread, and cancels the reply if its client hangs up."""

    def __init__(self, http: Request, steering: Steering) -> None:
        self.steering = steering
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._watcher = self._loop.create_task(self._cancel_on_disconnect(http))

    def deliver(self, event: Event) -> None:
        with contextlib.suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def wait_for_start(self) -> None:
        await self._next_event()

    async def replies(self, answer: Answer) -> AsyncIterator[Round | Finished]:
        while True:
            match event := await self._next_event():
                case Notice(text):
                    answer.notices.append(text)
                case Finished():
                    yield event
                    return
                case Round():
                    yield event

    async def _next_event(self) -> Event:
        """Raises in place of an event that ends the reply badly."""
        event = await self._events.get()
        match event:
            case Unavailable(message):
                raise ApiError(503, message, code="model_loading")
            case Failed(message):
                raise ApiError(500, message)
            case Finished(reason="cancelled"):
                raise ApiError(503, "The reply was cancelled.")
        return event

    async def _cancel_on_disconnect(self, http: Request) -> None:
        # The server also reports a disconnect once the response is complete, which ends this task.
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.steering.cancelled = True


async def _stream(inbox: Inbox, answer: Answer) -> AsyncIterator[str]:
    def frames(chunks: list[Json]) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    yield frames(answer.first_chunks())
    try:
        async for event in inbox.replies(answer):
            yield frames(
                answer.last_chunks(event) if isinstance(event, Finished) else answer.chunks(event.tokens)
            )
    except ApiError as error:
        yield frames([error.body])
    yield "data: [DONE]\n\n"
