"""Keeps other web pages out of the app, and closes the Gradio routes that the page does not use."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
OPEN_ROUTES = re.compile(
    r"/|/health|/ui/events|/config|/theme\.css|/favicon\.ico|/manifest\.json|/(assets|static)/.+"
    r"|/gradio_api/run/predict"
)
RESPONSE_HEADERS = {
    # Gradio needs inline scripts and eval. What this policy stops is any request to another origin.
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-inline' 'unsafe-eval'; "
        "style-src 'self' 'unsafe-inline'; img-src 'self' data:; font-src 'self' data:; "
        "object-src 'none'; frame-ancestors 'none'; form-action 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else _refusal(scope)
        await (refusal or self._app)(scope, receive, send_with_headers)


def _refusal(scope: Scope) -> PlainTextResponse | None:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    if not LOOPBACK_HOST.fullmatch(host):  # another name that resolves here is DNS rebinding
        return PlainTextResponse("Open Draftlight at 127.0.0.1 or localhost.", 403)
    foreign_origin = headers.get("origin", f"http://{host}") != f"http://{host}"
    # A plain GET carries no Origin. Following a link to the page itself is fine.
    foreign_fetch = headers.get("sec-fetch-site") in ("cross-site", "same-site") and scope["path"] != "/"
    if foreign_origin or foreign_fetch:
        return PlainTextResponse("Other sites may not use Draftlight.", 403)
    if not OPEN_ROUTES.fullmatch(scope["path"]):
        return PlainTextResponse("Not found.", 404)
    return None
