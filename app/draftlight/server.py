"""One port for the page, the API and /health."""

import socket

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from draftlight_assets import FOLDER as ASSETS
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.requests import Speculation, check_number
from draftlight_backend.worker import Status, Worker
from draftlight_models.errors import DraftlightError

from .api.errors import ApiError
from .api.routes import api_routes
from .guard import Access, Guard
from .settings import ReplySettings
from .ui.chat import Chats
from .ui.model_routes import model_routes
from .ui.page import Page, appearance
from .ui.stream import patches

USUAL_PORT = 7860


def listen(port: int | None, host: str = Access.host) -> socket.socket:
    """Bound before anything else starts, so that a busy port costs no download and a browser can connect."""
    if port is not None:
        check_number("port", port, 0, 65535, whole=True)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(0, host)
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise DraftlightError(
            f"Cannot listen on port {port} of {host}: {reason}. See --port and --host."
        ) from error


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(
    worker: Worker, flags: ReplySettings, speculation: Speculation, access: Access
) -> uvicorn.Server:
    app = FastAPI(openapi_url=None)
    chats = Chats(worker)
    app.include_router(api_routes(worker, flags, speculation))
    app.include_router(model_routes(worker))

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> JSONResponse:
        return error.response()

    @app.get("/health")
    async def health() -> JSONResponse:
        return _health(worker.status)

    @app.get("/ui/events")
    async def events(tab: str) -> StreamingResponse:
        stream = patches(chats, tab, worker, closing=lambda: server.should_exit)
        return StreamingResponse(
            stream, media_type="text/event-stream", headers={"Cache-Control": "no-store"}
        )

    gr.mount_gradio_app(
        app,
        Page(worker, chats, flags, speculation).blocks,
        "/",
        server_name=access.host,
        favicon_path=str(ASSETS / "icon.svg"),
        footer_links=[],
        run_history=False,  # it would copy messages to the browser's storage
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        **appearance(),
    )
    server = uvicorn.Server(
        uvicorn.Config(Guard(app, access), log_level="warning", ws="none", timeout_graceful_shutdown=2)
    )
    return server


def _health(status: Status) -> JSONResponse:
    if isinstance(status, EngineInfo):
        return JSONResponse({"status": "ready", "model": status.model, "draft_model": status.draft_model})
    if isinstance(status, Failed):
        return JSONResponse({"status": "failed", "detail": status.message}, 503)
    return JSONResponse({"status": "loading", "detail": status.label}, 503)
