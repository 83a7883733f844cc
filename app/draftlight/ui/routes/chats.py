"""These routes serve a tab's stream, the sidebar, the inspector, and chats going in and out."""

from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Body, Depends, Query, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse

from draftlight.chats.branching import obstacle
from draftlight.chats.conversation import Busy
from draftlight.chats.documents.images import LARGE_SIDE, data_url
from draftlight.chats.exchange.file_names import file_name
from draftlight.chats.exchange.json_file import from_json, to_json
from draftlight.chats.exchange.markdown_export import to_markdown
from draftlight.chats.matching import best_match
from draftlight.lab.draws import Draws
from draftlight_models.errors import DraftlightError

from ..tabs import TURNS_AT_A_TIME, Tab, Tabs
from ..texts import stamps_of, texts_of
from ..views.explanation import in_one_line
from ..views.export_html import to_html
from ..views.inspector import inspect
from .stream import patches

Json = dict[str, Any]
Text = Annotated[str, Body(embed=True)]
EXPORTS = {"md": to_markdown, "json": to_json, "html": to_html}


def chat_routes(tabs: Tabs, edition: str, closing: Callable[[], bool]) -> APIRouter:
    router = APIRouter(prefix="/ui")
    keeper = tabs.keeper

    def asking(tab: str) -> Tab:
        return tabs.of(tab)

    Asking = Annotated[Tab, Depends(asking)]

    @router.get("/events")
    def events(tab: str) -> StreamingResponse:
        """The first patch holds everything, and each later one what has changed."""
        stream = patches(tabs, tab, closing)
        return StreamingResponse(
            stream, media_type="text/event-stream", headers={"Cache-Control": "no-store"}
        )

    @router.get("/chats")
    def listing(limit: Annotated[int, Query(ge=1, le=10**9)], query: str = "") -> Json:
        found = keeper.listing(query, limit + 1)
        return {
            "chats": [each._asdict() for each in found[:limit]],
            "more": len(found) > limit,
            "deleted": [each._asdict() for each in keeper.store.deleted()],
        }

    @router.post("/join")
    def join(tab: Asking, chat: Text, hidden: Annotated[bool, Body()]) -> Json:
        """`chat` is the one that the page had open, which outlives the app."""
        tab.is_hidden = hidden
        note = ""
        if chat and chat != tab.conversation.record.id:
            try:
                tab.show(tabs.open_or_begin(chat))
            except DraftlightError as error:
                note = str(error)
        return _on_show(tab) | {"edition": edition, "note": note}

    @router.post("/leave")
    def leave(tab: Asking) -> None:
        tab.has_left = True

    @router.post("/chats/new")
    def new_chat(tab: Asking) -> Json:
        if tab.conversation.is_started():
            tab.show(tabs.new_chat())
        tabs.preferences.renew(tab.conversation, is_asked_for=True)
        return _on_show(tab)

    @router.post("/chats/open")
    def open_chat(tab: Asking, chat: Text, query: Annotated[str, Body()] = "") -> Json:
        """With a query, the chat opens at the turn that matches it."""
        tab.show(tabs.open(chat))
        if not (found := best_match(tab.conversation.record, query)):
            return _on_show(tab)
        try:
            tab.reveal(found.turn)
        except Busy:
            return _on_show(tab) | {
                "note": "The match is in another version, which must wait for this reply."
            }
        return _on_show(tab) | {"match": {"turn": found.turn.id, "words": found.words}}

    @router.post("/chats/rename")
    def rename(chat: Text, title: Text) -> None:
        tabs.open(chat).rename(title)

    @router.post("/chats/delete")
    def delete(tab: Asking, chat: Text) -> Json:
        tabs.delete(chat)
        return _on_show(tab)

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

    @router.post("/turns/delete")
    def delete_turn(tab: Asking, turn: Text) -> None:
        tab.conversation.delete_turn(tab.conversation.turn(turn))

    @router.get("/text")
    def text(tab: Asking, turn: str) -> Json:
        return {
            "message": tab.conversation.turn(turn).message,
            "answer": tab.conversation.turn(turn).answer(),
        }

    @router.get("/image")
    def image(tab: Asking, turn: str, digest: str) -> Json:
        for file in tab.conversation.turn(turn).attachments:
            if found := next((each for each in file.images if each.digest == digest), None):
                return {"name": file.name, "image": data_url(found, LARGE_SIDE)}
        raise DraftlightError("That message has no such image.")

    @router.get("/token")
    def token(tab: Asking, turn: str, index: int) -> Json:
        found = tab.conversation.turn(turn)
        if not 0 <= index < len(found.tokens):
            raise DraftlightError("The reply has no such token.")
        asked = (found.tokens[index], keeper.trace(found, index))
        return {"line": in_one_line(*asked), "html": inspect(*asked, obstacle(found, tabs.worker.status))}

    @router.get("/round")
    def tokens_of_round(tab: Asking, turn: str, number: int) -> Json:
        found = tab.conversation.turn(turn)
        indices = [index for index, mark in enumerate(keeper.marks(found)) if mark.round == number]
        return {"tokens": [index for index in indices if found.tokens[index].origin != "chosen"]}

    @router.post("/lab/draw")
    def draw(tab: Asking) -> None:
        tab.begin(Draws())

    @router.post("/lab/cancel")
    def cancel(tab: Asking) -> None:
        tab.cancel_experiments()

    @router.post("/files/import")
    async def import_chat(tab: Asking, name: str, http: Request) -> None:
        data = await http.body()
        added = await run_in_threadpool(lambda: keeper.store.add_whole(from_json(data, name)))
        keeper.changes += 1
        tab.show(tabs.open(added.id))

    @router.get("/export")
    def export(chat: str, format: Literal["md", "json", "html"]) -> Response:
        keeper.flush()
        record = tabs.open(chat).record
        record, loss = keeper.with_traces(record) if format == "json" else (record, "")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file_name(record, format))}",
            "Draftlight-Loss": quote(loss),
        }
        return Response(EXPORTS[format](record), media_type="application/octet-stream", headers=headers)

    return router


def _on_show(tab: Tab) -> Json:
    conversation = tab.conversation
    texts = texts_of(conversation)
    return {"chat": conversation.record.id, "texts": texts, "stamps": stamps_of(texts)}
