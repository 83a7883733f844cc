"""These routes serve a tab's stream, the sidebar, the inspector, and files going in and out."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Body, Depends, Query, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from draftlight.chats.attachments import read_attachment
from draftlight.chats.exchange.file_names import file_name
from draftlight.chats.exchange.json_export import to_json
from draftlight.chats.exchange.json_import import from_json
from draftlight.chats.exchange.markdown_export import to_markdown
from draftlight.chats.prompting import check_room
from draftlight.chats.records import Turn
from draftlight.lab.draws import Draws
from draftlight.settings import ReplySettings
from draftlight_models.errors import DraftlightError

from ..tabs import TURNS_AT_A_TIME, Tab, Tabs
from ..views.export_html import to_html
from ..views.inspector import inspect
from .stream import patches

Json = dict[str, Any]
Text = Annotated[str, Body(embed=True)]
EXPORTS = {"md": to_markdown, "json": to_json, "html": to_html}


def chat_routes(tabs: Tabs, closing: Callable[[], bool]) -> APIRouter:
    router = APIRouter(prefix="/ui")
    keeper = tabs.keeper

    def asking(tab: str) -> Tab:
        return tabs.of(tab)

    Asking = Annotated[Tab, Depends(asking)]

    @router.get("/events")
    def events(tab: str, chat: str = "") -> StreamingResponse:
        """`chat` is the one in the page's address, which outlives the app."""
        if chat and chat != tabs.of(tab).conversation.record.id:
            with contextlib.suppress(DraftlightError):  # deleted since
                tabs.of(tab).show(tabs.open(chat))
        stream = patches(tabs, tab, closing)
        return StreamingResponse(
            stream, media_type="text/event-stream", headers={"Cache-Control": "no-store"}
        )

    @router.get("/chats")
    def listing(limit: Annotated[int, Query(ge=1, le=10**9)], query: str = "") -> Json:
        found = keeper.listing(query, limit + 1)
        return {"chats": [each._asdict() for each in found[:limit]], "more": len(found) > limit}

    @router.post("/chats/open")
    def open_chat(tab: Asking, chat: Text) -> None:
        tab.show(tabs.open(chat))

    @router.post("/chats/rename")
    def rename(chat: Text, title: Text) -> None:
        tabs.open(chat).rename(title)

    @router.post("/chats/system")
    def set_system(chat: Text, text: Text) -> None:
        tabs.open(chat).set_system(text)

    @router.post("/chats/delete")
    def delete(chat: Text) -> None:
        tabs.delete(chat)

    @router.post("/chats/undelete")
    def undelete(chat: Text) -> None:
        keeper.store.undelete(chat)
        keeper.changes += 1

    @router.post("/earlier")
    def earlier(tab: Asking) -> None:
        tab.turns_shown += TURNS_AT_A_TIME

    @router.post("/version")
    def version(tab: Asking, turn: Text) -> None:
        tab.conversation.show_version(tab.conversation.turn(turn))

    @router.get("/text")
    def text(tab: Asking, turn: str) -> Json:
        return {
            "message": tab.conversation.turn(turn).message,
            "answer": tab.conversation.turn(turn).answer(),
        }

    @router.get("/token")
    def token(tab: Asking, turn: str, index: int) -> Json:
        found = tab.conversation.turn(turn)
        if not 0 <= index < len(found.tokens):
            raise DraftlightError("The reply has no such token.")
        return {"html": inspect(found.tokens[index], keeper.trace(found, index))}

    @router.get("/round")
    def tokens_of_round(tab: Asking, turn: str, number: int) -> Json:
        marks = keeper.marks(tab.conversation.turn(turn))
        return {"tokens": [index for index, (its_round, _) in enumerate(marks) if its_round == number]}

    @router.post("/lab/draw")
    def draw(tab: Asking) -> None:
        tab.begin(Draws())

    @router.post("/lab/cancel")
    def cancel(tab: Asking) -> None:
        if tab.experiment:
            tab.experiment.cancel()

    @router.post("/files/attach")
    async def attach(tab: Asking, name: str, http: Request) -> None:
        attachment = await run_in_threadpool(read_attachment, name, await http.body())
        alone = Turn("", attachments=(*tab.attachments, attachment))
        await run_in_threadpool(check_room, tabs.worker, alone, ReplySettings())
        tab.attachments.append(attachment)

    @router.post("/detach")
    def detach(tab: Asking, index: Annotated[int, Body(embed=True)]) -> None:
        del tab.attachments[index : index + 1]

    @router.post("/files/import")
    async def import_chat(tab: Asking, name: str, http: Request) -> None:
        data = await http.body()
        added = await run_in_threadpool(lambda: keeper.store.add_whole(from_json(data, name)))
        keeper.changes += 1
        tab.show(tabs.open(added.id))

    @router.get("/export")
    def export(chat: str, format: Literal["md", "json", "html"]) -> Response:
        keeper.flush()
        record = keeper.with_traces(tabs.open(chat).record) if format == "json" else tabs.open(chat).record
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(file_name(record, format))}"}
        return Response(EXPORTS[format](record), media_type="application/octet-stream", headers=headers)

    return router
