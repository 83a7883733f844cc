"""These routes serve the Models panel. A user's mistake comes back as an answer, under "problem"."""

import contextlib
import json
from collections.abc import Callable

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from draftlight.api.errors import ApiError
from draftlight_backend.loading.remembered import forget, refuse_missing
from draftlight_backend.requests import LoadOptions
from draftlight_backend.serving.slot import Slot
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError, UnsuitableDraft
from draftlight_models.hub import inventory
from draftlight_models.hub.choice import PairChoice, RunSettings
from draftlight_models.hub.identity import as_meant, cached_as
from draftlight_models.progress import Progress

from ..views.models.activity import in_use
from ..views.models.fitting import Json
from ..views.models.lists import catalogue, on_disk
from ..views.models.other import folder_listing, verdict
from ..views.models.run_settings import run_settings

LONGEST_NAME = 4096
LONGEST_NUMBER = 9  # digits

Body = dict[str, str]


def model_routes(worker: Worker) -> APIRouter:
    slot = worker.slot
    router = APIRouter(prefix="/ui/models")

    def get(path: str, view: Callable[[Slot], Json]) -> None:
        @router.get(path)
        async def answer() -> Response:
            return await _answer(lambda: view(slot))

    def post(path: str, work: Callable[[Body], Json | None]) -> None:
        @router.post(path)
        async def answer(http: Request) -> Response:
            body = await _texts_in(http)
            return await _answer(lambda: work(body))

    get("", catalogue)
    get("/on-disk", on_disk)
    post("/settings", lambda body: run_settings(slot, _settings(body)))
    post("/check", lambda body: verdict(slot, _choice(body)))
    post("/folders", lambda body: folder_listing(as_meant(body.get("path", ""))))
    post("/switch", lambda body: _switch(slot, body))
    post("/reload", lambda body: slot.reload(_settings(body)))
    post("/unload", lambda body: worker.unload())
    post("/load", lambda body: slot.wake())
    post("/cancel", lambda body: slot.cancel_loading())
    post("/dismiss", lambda body: slot.dismiss_error())
    post("/remove", lambda body: _remove(slot, _choice(body).model))
    return router


async def _texts_in(http: Request) -> Body:
    try:
        body = json.loads(await http.body() or "{}")
    except (ValueError, RecursionError):
        body = None
    if isinstance(body, dict) and type(body.get("context")) is int:
        body["context"] = str(body["context"])
    if not isinstance(body, dict) or not all(
        value is None or (isinstance(value, str) and len(value) <= LONGEST_NAME) for value in body.values()
    ):
        raise ApiError(400, f"The body must be a JSON object of texts, up to {LONGEST_NAME} characters each.")
    return {name: value.strip() for name, value in body.items() if value}


def _choice(body: Body) -> PairChoice:
    model = as_meant(body.get("model", ""))
    if not model:
        raise DraftlightError("Give a hub id such as owner/model, a hub URL, a folder or a GGUF file.")
    return PairChoice(model, as_meant(body.get("draft", "")) or None)


def _settings(body: Body) -> RunSettings | None:
    """A body without a device leaves the settings as they are. One without a context makes that automatic."""
    if "device" not in body:
        return None
    context = body.get("context")
    if context and not (context.isdecimal() and len(context) <= LONGEST_NUMBER):
        raise DraftlightError(f"The context must be a whole number of tokens, not {context[:40]!r}.")
    settings = RunSettings(body["device"], body.get("quant", "auto"), int(context) if context else None)
    LoadOptions(**settings._asdict())  # which checks them
    return settings


def _switch(slot: Slot, body: Body) -> None:
    """`on_disk` says which of the two the page showed as being here. Another tab may have removed them."""
    choice = _choice(body)
    refuse_missing(
        name for role, name in choice._asdict().items() if name and role in body.get("on_disk", "")
    )
    slot.switch(choice, _settings(body), repair="mend" in body)


def _remove(slot: Slot, name: str) -> None:
    name = inventory.stored(name).name
    is_listed = any(model.name == name for model in inventory.stored_models())
    current = in_use(slot)
    if slot.attempt or isinstance(slot.status, Progress):
        raise DraftlightError("A model is on its way. Wait for it, or cancel it, before removing one.")
    needed = {each for used in (current.names() if current else []) for each in cached_as(used)}
    # A name that has no row would take the whole repository, with its GGUF files.
    if name in needed or (not is_listed and name in {each.partition(":")[0] for each in needed}):
        raise DraftlightError(f"{name} is in use. Switch to another model first.")
    if not is_listed:
        raise DraftlightError(f"{name} has been removed already.")
    inventory.remove(name)
    with contextlib.suppress(DraftlightError):  # the next start then says that the model has gone
        forget(name)


async def _answer(work: Callable[[], Json | None]) -> Response:
    try:
        content = await run_in_threadpool(work) or {}
    except DraftlightError as error:
        content = {"problem": str(error), "offer_lookup": isinstance(error, UnsuitableDraft)}
    # Escaped to ASCII, since a file name need not be valid Unicode.
    return Response(json.dumps(content), media_type="application/json", headers={"Cache-Control": "no-store"})
