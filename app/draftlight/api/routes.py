"""Each route checks a call, queues it beside the page's replies, and relays its events."""

import json
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse

from draftlight.settings import ReplySettings
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.reply.prompt import PromptTooLong
from draftlight_backend.requests import Speculation
from draftlight_backend.serving.worker import NoModel, Worker
from draftlight_backend.structure import BadSchema
from draftlight_models.errors import DraftlightError

from .answers import Answer, ChatCompletion, TextCompletion
from .errors import ApiError
from .fields import Json
from .inbox import Inbox
from .parsing import Call, check_model, parse_call


def api_routes(worker: Worker, flags: ReplySettings, speculation: Speculation) -> APIRouter:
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
        return await complete(http, is_chat=True)

    @router.post("/completions")
    async def completions(http: Request) -> Response:
        return await complete(http, is_chat=False)

    async def complete(http: Request, is_chat: bool) -> Response:
        body = await http.body()
        info = _ready(worker)
        call = await run_in_threadpool(parse_call, body, is_chat, flags, speculation, info)
        prompt = await run_in_threadpool(_checked_prompt, worker, call)
        answer = Answer(ChatCompletion if is_chat else TextCompletion, call, info, len(prompt))
        inbox = Inbox(http, worker, info.model, call.requests(prompt), call.speculation)
        if call.stream:
            if worker.slot.attempt or worker.slot.model != info.model:
                await inbox.wait_for_start()  # a switch may come first, and a stream cannot change its status
            headers = {"Cache-Control": "no-store"}
            return StreamingResponse(_stream(inbox, answer), media_type="text/event-stream", headers=headers)
        async for index, event in inbox.events():
            answer.completions[index].deltas(event)
        return JSONResponse(answer.whole())

    return router


def _checked_prompt(worker: Worker, call: Call) -> tuple[int, ...]:
    """Tokenises the prompt and compiles any grammar now, so that a refusal does not wait in the queue."""
    request = call.request
    try:
        return worker.whole_prompt(request)
    except NoModel as error:
        raise ApiError(503, "The model is being switched.", code="model_loading") from error
    except BadSchema as error:
        is_format = request.structure.schema is not None and not request.structure.must_call
        raise ApiError(400, str(error), "response_format" if is_format else "tools") from error
    except DraftlightError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), "messages" if request.messages else "prompt", code) from error


def _ready(worker: Worker) -> EngineInfo:
    status = worker.status
    if isinstance(status, EngineInfo):
        return status
    if isinstance(status, Failed):
        raise ApiError(503, f"The model failed to load: {status.message}", code="model_failed")
    raise ApiError(503, f"The model is still loading ({status.label}).", code="model_loading")


async def _stream(inbox: Inbox, answer: Answer) -> AsyncIterator[str]:
    def frames(chunks: list[Json]) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    yield frames(answer.first_chunks())
    try:
        async for index, event in inbox.events():
            if chunks := answer.chunks(index, event):
                yield frames(chunks)
    except ApiError as error:
        yield frames([error.body])
    yield "data: [DONE]\n\n"
