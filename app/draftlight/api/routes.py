"""Each route checks a call, queues it beside the page's replies, and relays its events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse

from draftlight.settings import ReplySettings
from draftlight_backend import requests
from draftlight_backend.events import EngineInfo
from draftlight_backend.reply.infill import NoInfill
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.serving.worker import NoModel, Worker
from draftlight_backend.structure import BadSchema
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.identity import lasting_name

from .answers import Answer
from .anthropic_answer import MessageAnswer
from .anthropic_body import MessagesBody
from .bodies import Body, Call, parse_call, read_fields
from .errors import ApiError
from .fields import Json
from .inbox import Inbox
from .models import DEFAULT, ModelSwitch
from .openai_answers import ChatCompletion, CompletionAnswer, TextCompletion
from .openai_bodies import ChatBody, TextBody
from .responses_answer import ResponseAnswer
from .responses_body import ResponsesBody
from .traffic import Exchange, Traffic

KEEP_ALIVE_S = 4.0  # clients and proxies give up on a stream that stays silent
KEEP_ALIVE = ": keep-alive\n\n"  # a comment, which readers of server-sent events skip
API_CHAT = "api"  # under which the API's prompts go to disk, if they may

Result = TypeVar("Result")
NewAnswer = Callable[[Call, EngineInfo, int], Answer]


def api_routes(
    worker: Worker,
    flags: ReplySettings,
    speculation: requests.Speculation,
    traffic: Traffic,
    stores_prompts: bool,
) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())
    switch = ModelSwitch(worker.slot)
    if not stores_prompts:
        worker.forget(API_CHAT)

    def described(name: str, short: str) -> Json:
        info = worker.status
        is_in_use = isinstance(info, EngineInfo) and lasting_name(info.model) == name
        context = {"context_length": info.context} if isinstance(info, EngineInfo) and is_in_use else {}
        return {"id": short, "object": "model", "created": started, "owned_by": "draftlight", **context}

    @router.get("/models")
    def models() -> Json:
        return {"object": "list", "data": [described(*names) for names in switch.listing().items()]}

    @router.get("/models/{wanted:path}")
    def model(wanted: str) -> Json:
        name = switch.named(wanted)
        return described(name, switch.listing().get(name, wanted))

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
        exchange = traffic.begin(http.url.path, http.headers.get("user-agent", ""))
        with _watched(traffic, exchange):
            async with read(http, MessagesBody) as (call, _):
                count = await _checked(
                    lambda asked: worker.engine().count_tokens(asked), call.request, call.body
                )
        traffic.end(exchange)
        return {"input_tokens": count}

    @asynccontextmanager
    async def read(http: Request, protocol: type[Body]) -> AsyncIterator[tuple[Call, EngineInfo]]:
        fields = await run_in_threadpool(read_fields, await http.body())
        async with switch.using(fields.get("model", DEFAULT)) as info:
            yield await run_in_threadpool(parse_call, fields, protocol, flags, speculation, info), info

    async def complete(http: Request, protocol: type[Body], new_answer: NewAnswer) -> Response:
        exchange = traffic.begin(http.url.path, http.headers.get("user-agent", ""))
        with _watched(traffic, exchange):
            async with read(http, protocol) as (call, info):
                exchange.asks(call.request, info.model, call.speculation)
                prompts = [await _checked(worker.whole_prompt, each, call.body) for each in call.prompts]
                answer = new_answer(call, info, sum(map(len, prompts)))
                asked = (replace(each, chat_id=API_CHAT * stores_prompts) for each in call.requests(prompts))
                inbox = Inbox(http, worker, info.model, asked, exchange)
            if call.body.stream:
                if worker.slot.attempt or worker.slot.model != info.model:
                    # A switch may come first, and a stream cannot change its status.
                    await inbox.wait_for_start(KEEP_ALIVE_S)
                frames = _kept_alive(_stream(inbox, answer, traffic, exchange))
                # A stream whose client has gone is dropped where it stands.
                ending = BackgroundTask(_end_abandoned, traffic, exchange)
                headers = {"Cache-Control": "no-store"}
                return StreamingResponse(frames, 200, headers, "text/event-stream", ending)
            async for index, event in inbox.events():
                answer.chunks(index, event)
        traffic.end(exchange)
        return JSONResponse(answer.whole())

    return router


@contextmanager
def _watched(traffic: Traffic, exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        exchange.steering.cancelled |= not isinstance(error, Exception)
        traffic.end(exchange, error if isinstance(error, ApiError) else ApiError(500, "The request failed."))
        raise


async def _end_abandoned(traffic: Traffic, exchange: Exchange) -> None:
    exchange.steering.cancelled = True
    traffic.end(exchange, ApiError(400, "The client hung up."))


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


async def _stream(inbox: Inbox, answer: Answer, traffic: Traffic, exchange: Exchange) -> AsyncIterator[str]:
    def frames(chunks: list[Json]) -> str:
        return "".join(map(answer.frame, chunks))

    yield frames(answer.first_chunks())
    try:
        with _watched(traffic, exchange):
            async for index, event in inbox.events():
                if chunks := answer.chunks(index, event):
                    yield frames(chunks)
        traffic.end(exchange)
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
