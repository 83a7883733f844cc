"""These routes serve the API view. Its lines go down the tab's stream while it is open."""

from typing import Annotated

from fastapi import APIRouter, Body

from ..tabs import Tabs

Number = Annotated[int, Body(embed=True)]


def traffic_routes(tabs: Tabs, needs_key: bool) -> APIRouter:
    router = APIRouter(prefix="/ui/api")

    @router.post("/show")
    def show(tab: str, number: Number) -> dict[str, bool]:
        """Opens the view, with the reply of this number if there is one."""
        tabs.of(tab).shown_exchange = number
        return {"needs_key": needs_key}

    @router.post("/hide")
    def hide(tab: str) -> None:
        tabs.of(tab).shown_exchange = None

    # These two run on the server's loop, where the traffic is written.

    @router.post("/stop")
    async def stop(number: Number) -> None:
        if (exchange := tabs.traffic.find(number)) and not exchange.status:
            exchange.stop()

    @router.post("/clear")
    async def clear() -> None:
        tabs.traffic.clear()

    return router
