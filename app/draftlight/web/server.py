"""One port serves the page, the API and /health."""

import mimetypes
from collections.abc import Callable, Mapping
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from draftlight.api.errors import ApiError
from draftlight.api.routes import api_routes
from draftlight.chats.conversation import Busy
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.page import appearance, edition, frame, scripts_route
from draftlight.ui.preferences import BadSetting, Preferences
from draftlight.ui.routes import links
from draftlight.ui.routes.chats import chat_routes
from draftlight.ui.routes.models import model_routes
from draftlight.ui.routes.settings import setting_routes
from draftlight.ui.routes.traffic import traffic_routes
from draftlight.ui.routes.unsent import unsent_routes
from draftlight.ui.tabs import Tabs
from draftlight_assets import FOLDER as ASSETS
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.requests import Speculation
from draftlight_backend.serving.slot import Status
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError

from .access import Access
from .guard import Guard

# The page clears such a refusal once its cause has gone (scripts/problems.js).
CAUSES = {Busy: "busy", BadSetting: "setting"}


def create_server(
    worker: Worker,
    flags: ReplySettings,
    speculation: Mapping[str, Any],
    access: Access,
    keeper: Keeper,
    log: Callable[[str], None] = lambda line: None,
    stores_api_prompts: bool = False,
) -> uvicorn.Server:
    """`speculation` holds those fields of a Speculation that flags have set."""
    app = FastAPI(openapi_url=None)
    preferences = Preferences(keeper, flags, speculation)
    tabs = Tabs(worker, keeper, preferences)
    tabs.traffic.log = log
    app.include_router(
        api_routes(worker, flags, Speculation(**speculation), tabs.traffic, stores_api_prompts)
    )
    app.include_router(model_routes(worker))
    app.include_router(traffic_routes(tabs, needs_key=access.api_key is not None))
    app.include_router(links.router)
    app.include_router(setting_routes(tabs))
    app.include_router(unsent_routes(tabs))
    app.include_router(chat_routes(tabs, edition(), closing=lambda: server.should_exit))
    mimetypes.add_type("text/javascript", ".js")  # Windows may say otherwise, and no module would then run
    app.mount(scripts_route(), StaticFiles(directory=ASSETS / "scripts"))

    @app.exception_handler(DraftlightError)
    async def tell_the_page(request: Request, error: DraftlightError) -> JSONResponse:
        """With an error status, a browser would log it as a fault."""
        return JSONResponse({"problem": str(error), "cause": CAUSES.get(type(error))})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> JSONResponse:
        return error.response(request.url.path)

    @app.get("/health")
    async def health() -> JSONResponse:
        return _health(worker.status)

    gr.mount_gradio_app(
        app,
        frame(),
        "/",
        server_name=access.host,
        favicon_path=str(ASSETS / "html/icon.svg"),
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
        pair = {"model": status.model, "draft_model": status.draft_model}
        return JSONResponse({"status": "unloaded" if status.is_unloaded else "ready", **pair})
    if isinstance(status, Failed):
        return JSONResponse({"status": "failed", "detail": status.message}, 503)
    return JSONResponse({"status": "loading", "detail": status.label}, 503)
