"""These routes serve unsent messages. Each request names its chat, which the tab may have left by then."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Request
from starlette.concurrency import run_in_threadpool

from draftlight.chats.composer import Composer
from draftlight_models.errors import DraftlightError

from ..actions import act
from ..tabs import Tabs
from ..texts import stamps_of, texts_of, write
from ..views.preview import ALL, larger_context, preview_of

Text = Annotated[str, Body(embed=True)]
Optional = Annotated[str | None, Body()]


def unsent_routes(tabs: Tabs) -> APIRouter:
    router = APIRouter(prefix="/ui")

    def composer(chat: str) -> Composer:
        return tabs.open_or_begin(chat).composer

    @router.post("/act")
    def start(tab: str, chat: Text, action: Annotated[dict[str, str | int | list[str]], Body()]) -> None:
        act(tabs, tabs.of(tab), tabs.open_or_begin(chat), action)

    @router.post("/stop")
    def stop(chat: Text) -> None:
        tabs.open_or_begin(chat).stop()

    @router.post("/unsent/write")
    def write_text(
        tab: str,
        chat: Text,
        place: Text,
        text: Text,
        seen: Annotated[int | None, Body()] = None,
        taken_back: Optional = None,
    ) -> dict[str, object]:
        return write(tabs.of(tab), tabs.open_or_begin(chat), place, text, seen, taken_back)

    @router.post("/unsent/texts")
    def read_texts(chat: Text) -> dict[str, object]:
        texts = texts_of(tabs.open_or_begin(chat))
        return {"texts": texts, "stamps": stamps_of(texts)}

    @router.post("/unsent/discard")
    def discard(chat: Text, place: Text) -> None:
        composer(chat).discard(place)

    @router.post("/unsent/call-off")
    def call_off(chat: Text) -> None:
        composer(chat).call_off()

    @router.post("/files/attach")
    async def attach(chat: str, place: str, name: str, http: Request) -> None:
        data = await http.body()
        await run_in_threadpool(lambda: composer(chat).attach(place, name, data))

    @router.post("/unsent/detach")
    def detach(chat: Text, place: Text, file: Text) -> None:
        composer(chat).detach(place, file)

    @router.post("/unsent/preview")
    def preview(
        chat: Text, place: Text, file: Text, encoding: Optional = None, span: Optional = None
    ) -> dict[str, Any]:
        """With an encoding or a span, the file first takes that."""
        if encoding:
            composer(chat).read_as(place, file, encoding)
        if span is not None:
            composer(chat).narrow(place, file, span)
        return preview_of(composer(chat), place, file, tabs.worker.slot)

    @router.post("/unsent/enlarge")
    def enlarge(chat: Text, place: Text, file: Text) -> None:
        """Loads the pair again, with a context that holds all of the message's files."""
        offer = larger_context(composer(chat), place, file, tabs.worker.slot)
        if not offer.settings:
            raise DraftlightError(offer.words)
        composer(chat).narrow(place, file, composer(chat).file(place, file).span or ALL)
        tabs.worker.slot.reload(offer.settings)

    return router
