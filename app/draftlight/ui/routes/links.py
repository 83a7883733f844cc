"""This opens a reply's link in the user's own browser, since the app's window reaches only the app."""

import webbrowser
from typing import Annotated

from fastapi import APIRouter, Body, Request

from draftlight.addresses import is_loopback
from draftlight_models.errors import DraftlightError

from ..markup.markdown import SAFE_LINK

router = APIRouter(prefix="/ui")


@router.post("/open-link")
def open_link(url: Annotated[str, Body(embed=True)], http: Request) -> None:
    caller = http.client.host if http.client else ""
    own = http.scope["server"][0]
    if not (is_loopback(caller) or caller == own):
        raise DraftlightError("Only a window on the machine that runs Draftlight can open links there.")
    if not SAFE_LINK.match(url) or not url.isprintable() or any(mark in url for mark in ' "'):
        raise DraftlightError("Only http, https and mailto links can be opened.")
    if not webbrowser.open(url):
        raise DraftlightError(f"No browser was found to open {url}")
