"""These routes serve the Models panel. A user's mistake comes back as an answer, under "problem"."""

import json
from collections.abc import Callable

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from draftlight.api.errors import ApiError
from draftlight_backend.serving.slot import Slot
from draftlight_models.errors import DraftlightError, UnsuitableDraft
from draftlight_models.hub import inventory
from draftlight_models.hub.choice import PairChoice
from draftlight_models.progress import Progress, ignore_progress

from ..views import models_panel
from ..views.models_panel import Json

LONGEST_NAME = 4096


def model_routes(slot: Slot) -> APIRouter:
    router = APIRouter(prefix="/ui/models")

    @router.get("")
    async def library() -> Response:
        return await _answer(lambda: models_panel.library(slot))

    @router.get("/activity")
    async def activity() -> Response:
        return await _answer(lambda: models_panel.activity(slot))

    @router.post("/check")
    async def check(http: Request) -> Response:
        body = await _names_in(http)
        return await _answer(lambda: models_panel.verdict(slot.loader.check(_choice(body), ignore_progress)))

    @router.post("/switch")
    async def switch(http: Request) -> Response:
        body = await _names_in(http)
        return await _answer(lambda: slot.switch(_choice(body)))

    @router.post("/cancel")
    async def cancel() -> Response:
        return await _answer(slot.cancel_loading)

    @router.post("/dismiss")
    async def dismiss() -> Response:
        return await _answer(lambda: setattr(slot, "switch_problem", ""))

    @router.post("/remove")
    async def remove(http: Request) -> Response:
        body = await _names_in(http)
        return await _answer(lambda: _remove(slot, _choice(body).model))

    @router.post("/folders")
    async def folders(http: Request) -> Response:
        body = await _names_in(http)
        return await _answer(lambda: models_panel.folder_listing(body.get("path", "")))

    return router


async def _names_in(http: Request) -> dict[str, str]:
    try:
        body = json.loads(await http.body())
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or not all(
        value is None or (isinstance(value, str) and len(value) <= LONGEST_NAME) for value in body.values()
    ):
        raise ApiError(400, f"The body must be a JSON object of texts, up to {LONGEST_NAME} characters each.")
    return {name: value.strip() for name, value in body.items() if value}


def _choice(body: dict[str, str]) -> PairChoice:
    if not body.get("model"):
        raise DraftlightError("Give a hub id such as owner/model, a hub URL or a folder.")
    return PairChoice(body["model"], body.get("draft") or None)


def _remove(slot: Slot, name: str) -> None:
    name = inventory.stored(name).name
    current = models_panel.in_use(slot)
    if slot.attempt or isinstance(slot.status, Progress):
        raise DraftlightError("A model is on its way. Wait for it, or cancel it, before removing one.")
    if current and name in current.names():
        raise DraftlightError(f"{name} is in use. Switch to another model first.")
    inventory.remove(name)


async def _answer(work: Callable[[], Json | None]) -> Response:
    try:
        content = await run_in_threadpool(work) or {}
    except DraftlightError as error:
        content = {"problem": str(error), "offer_lookup": isinstance(error, UnsuitableDraft)}
    # Escaped to ASCII, since a file name need not be valid Unicode.
    return Response(json.dumps(content), media_type="application/json", headers={"Cache-Control": "no-store"})
