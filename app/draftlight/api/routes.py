"""Each route checks a call, queues it beside the page's replies, and relays its events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse

from draftlight.settings import ReplySettings
from draftlight_backend import requests
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.reply.infill import NoInfill
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.serving.worker import NoModel, Worker
from draftlight_backend.structure import BadSchema
from draftlight_models.errors import DraftlightError

from .answers import Answer
from .anthropic_answer import MessageAnswer
from .anthropic_body import MessagesBody
from .bodies import Body, Call, check_model, parse_call
from .errors import ApiError
from .fields import Json
from .inbox import Inbox
from .openai_answers import ChatCompletion, CompletionAnswer, TextCompletion
from .openai_bodies import ChatBody, TextBody
from .responses_answer import ResponseAnswer
from .responses_body import ResponsesBody

KEEP_ALIVE_S = 4.0  # clients and proxies give up on a stream that stays silent
KEEP_ALIVE = ": keep-alive\n\n"  # a comment, which readers of server-sent events skip

Result = TypeVar("Result")
NewAnswer = Callable[[Call, EngineInfo, int], Answer]


def api_routes(worker: Worker, flags: ReplySettings, speculation: requests.Speculation) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model("default")]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        info = _ready(worker)
        check_model(name, info)
        return {
            "id": info.model,
            "object": "model",
            "created": started,
            "owned_by": "draftlight",
            "context_length": info.context,
        }

    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await complete(http, ChatBody, partial(CompletionAnswer, ChatCompletion))

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        return await complete(http, TextBody, partial(CompletionAnswer, TextCompletion))

    @router.post("/responses")
    async def responses(http: Request) -> Response:
        return await complete(http, ResponsesBody, ResponseAnswer)

    @router.post("/messages")
    async def messages(http: Request) -> Response:
        return await complete(http, MessagesBody, MessageAnswer)

    @router.post("/messages/count_tokens")
    async def count_tokens(http: Request) -> Json:
        call, _ = await read(http, MessagesBody)
        count = await _checked(lambda request: worker.engine().count_tokens(request), call.request, call.body)
        return {"input_tokens": count}

    async def read(http: Request, protocol: type[Body]) -> tuple[Call, EngineInfo]:
        body = await http.body()
        info = _ready(worker)
        return await run_in_threadpool(parse_call, body, protocol, flags, speculation, info), info

    async def complete(http: Request, protocol: type[Body], new_answer: NewAnswer) -> Response:
        call, info = await read(http, protocol)
        prompts = [await _checked(worker.whole_prompt, each, call.body) for each in call.prompts]
        answer = new_answer(call, info, sum(map(len, prompts)))
        inbox = Inbox(http, worker, info.model, call.requests(prompts), call.speculation)
        if call.body.stream:
            if worker.slot.attempt or worker.slot.model != info.model:
                # A switch may come first, and a stream cannot change its status.
                await inbox.wait_for_start(KEEP_ALIVE_S)
            frames = _kept_alive(_stream(inbox, answer))
            headers = {"Cache-Control": "no-store"}
            return StreamingResponse(frames, media_type="text/event-stream", headers=headers)
        async for index, event in inbox.events():
            answer.chunks(index, event)
        return JSONResponse(answer.whole())

    return router


async def _checked(
    work: Callable[[requests.Request], Result], request: requests.Request, body: Body
) -> Result:
    """Tokenises the prompt and compiles any grammar now, so that a refusal does not wait in the queue."""
    field = body.PROMPT_FIELD
    try:
        return await run_in_threadpool(work, request)
    except NoModel as error:
        raise ApiError(503, "The model is being switched.", code="model_loading") from error
    except NoInfill as error:
        raise ApiError(400, str(error), "suffix", "unsupported_parameter") from error
    except BadSchema as error:
        is_format = request.structure.has_form and not request.structure.must_call
        raise ApiError(400, str(error), body.FORMAT_FIELD if is_format else "tools") from error
    except PromptTooLong as error:
        message = body.OVERFLOW.format(context=error.context, field=field, size=error.size)
        advice = "Send less, or raise --context."
        raise ApiError(400, f"{message} {advice}", field, "context_length_exceeded") from error
    except DraftlightError as error:
        raise ApiError(400, str(error), field) from error


def _ready(worker: Worker) -> EngineInfo:
    status = worker.status
    if isinstance(status, EngineInfo):
        return status
    if isinstance(status, Failed):
        raise ApiError(503, f"The model failed to load: {status.message}", code="model_failed")
    raise ApiError(503, f"The model is still loading ({status.label}).", code="model_loading")


async def _stream(inbox: Inbox, answer: Answer) -> AsyncIterator[str]:
    def frames(chunks: list[Json]) -> str:
        return "".join(map(answer.frame, chunks))

    yield frames(answer.first_chunks())
    try:
        async for index, event in inbox.events():
            if chunks := answer.chunks(index, event):
                yield frames(chunks)
    except ApiError as error:
        yield frames([answer.failure(error)])
    if answer.LAST_FRAME:
        yield answer.LAST_FRAME


async def _kept_alive(frames: AsyncIterator[str]) -> AsyncIterator[str]:
    """A stream is silent in the queue, while a long prompt is read, and while a call is held back."""
    while True:
        coming = asyncio.ensure_future(anext(frames, None))
        try:
            while not (await asyncio.wait([coming], timeout=KEEP_ALIVE_S))[0]:
                yield KEEP_ALIVE
        finally:
            coming.cancel()
        if (frame := coming.result()) is None:
            return
        yield frame
