"""One loopback port for the page and /health."""

import os
import socket

import gradio as gr
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse

from draftlight_assets import FOLDER as ASSETS
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.requests import Speculation, check_number
from draftlight_backend.worker import Status, Worker
from draftlight_models.errors import DraftlightError

from .guard import Guard
from .settings import ReplySettings
from .ui.chat import Chats
from .ui.page import Page, appearance
from .ui.stream import patches

HOST = "127.0.0.1"
USUAL_PORT = 7860


def listen(port: int | None) -> socket.socket:
    """Bound before anything else starts, so that a busy port costs no download and a browser can connect."""
    if port is not None:
        check_number("port", port, 0, 65535, whole=True)
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        reason = os.strerror(error.errno or 0)
        raise DraftlightError(
            f"Cannot listen on port {port}: {reason}. Choose another with --port."
        ) from error


def create_server(worker: Worker, flags: ReplySettings, speculation: Speculation) -> uvicorn.Server:
    app = FastAPI(openapi_url=None)
    chats = Chats(worker)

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
        server_name=HOST,
        favicon_path=str(ASSETS / "icon.svg"),
        footer_links=[],
        run_history=False,  # it would copy messages to the browser's storage
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        **appearance(),
    )
    server = uvicorn.Server(
        uvicorn.Config(Guard(app), log_level="warning", ws="none", timeout_graceful_shutdown=2)
    )
    return server


def _health(status: Status) -> JSONResponse:
    if isinstance(status, EngineInfo):
        return JSONResponse({"status": "ready", "model": status.model, "draft_model": status.draft_model})
    if isinstance(status, Failed):
        return JSONResponse({"status": "failed", "detail": status.message}, 503)
    return JSONResponse({"status": "loading", "detail": status.label}, 503)
