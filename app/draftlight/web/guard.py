"""The guard checks each request's Host, Origin, key, size and text, and admits only the routes in use."""

import contextlib
import json
import re
from urllib.parse import urlencode

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftlight.api.errors import ApiError

from .access import ORIGIN, Access, name_in

MAX_BODY_BYTES = 4 << 20
MAX_WITH_IMAGES = 64 << 20  # of which all but the images must keep to the limit above
IMAGE_ROUTES = re.compile("/v1/(chat/|responses|messages).*")
# Some clients escape base64's signs. Only whole escapes match, so that what is left is still JSON.
IMAGE_DATA = re.compile(rb'(;base64,|"data"\s*+:\s*+")(?:[\w+/=]++|\\[/nr]|\\u00)++')
MOST_CUTS = 10_000  # so that a body of millions of such heads is refused quickly
MAX_FILE_BYTES = 256 << 20  # a long chat with its traces
API_ROUTES = {
    "/v1/chat/completions": "POST",
    "/v1/completions": "POST",
    "/v1/responses": "POST",
    "/v1/messages": "POST",
    "/v1/messages/count_tokens": "POST",
    "/v1/models": "GET",
    "/health": "GET",
}
PAGE_ROUTES = re.compile(r"/|/ui/.+|/config|/theme\.css|/(assets|static)/.+")
SURROGATE = re.compile("[\ud800-\udfff]")
# Browsers ask for these without cookies. They hold only the app's name and icon.
PUBLIC_ROUTES = ("/manifest.json", "/favicon.ico")
HOW_TO_GET_IN = (
    "To get in, start Draftlight again, or open the address with ?key= that it printed in the terminal."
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
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        path = scope["path"]
        headers = request.headers
        origin = headers.get("origin", "")
        is_guest = path.startswith("/v1/") and self._access.allows(origin)

        added_headers = RESPONSE_HEADERS | (_cors(headers) if is_guest else {})

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(added_headers)
            await send(message)

        app = self._app
        try:
            self._check_source(path, headers, is_guest)
            if is_guest and request.method == "OPTIONS":  # a browser asks this first, and without the key
                app = Response(status_code=204)
            elif path == "/":
                if self._is_owner(request) or self._brings_key(request):
                    added_headers["Set-Cookie"] = self._access.page_key.cookie_header()
                    app = _without_key(request) or app
                else:
                    app = PlainTextResponse(HOW_TO_GET_IN, 401, {"WWW-Authenticate": "Bearer"})
            elif PAGE_ROUTES.fullmatch(path):
                if not self._is_owner(request):
                    raise _unauthorised(HOW_TO_GET_IN, "invalid_page_key")
            elif path not in PUBLIC_ROUTES:
                self._check_api(path, request)
            if path.startswith("/ui/files/"):
                body = await _read_body(request, MAX_FILE_BYTES)
            else:
                takes_images = IMAGE_ROUTES.fullmatch(path)
                body = await _read_body(request, MAX_WITH_IMAGES if takes_images else MAX_BODY_BYTES)
                _check_text(IMAGE_DATA.sub(rb"\1", body, MOST_CUTS) if len(body) > MAX_BODY_BYTES else body)
            receive = _replaying(body, receive)
        except ApiError as error:
            app = error.response(path)
        await app(scope, receive, send_with_headers)

    def _check_source(self, path: str, headers: Headers, is_guest: bool) -> None:
        host = headers.get("host", "")
        if not self._access.knows(host):
            flag = f"--allow-host {name_in(host) or 'NAME'}"
            message = (
                f"Draftlight does not answer to this host name. Use its address, or start it with {flag}."
            )
            raise ApiError(403, message)
        origin = headers.get("origin")
        foreign_origin = origin not in (None, f"http://{host}", f"https://{host}")
        # A plain GET carries no Origin. Following a link to the page itself is fine.
        foreign_fetch = headers.get("sec-fetch-site") in ("cross-site", "same-site") and path != "/"
        if (foreign_origin or foreign_fetch) and not is_guest:
            flag = f"--allow-origin {origin if origin and ORIGIN.fullmatch(origin) else 'ORIGIN'}"
            raise ApiError(
                403, f"Other sites may not use Draftlight. To let one use /v1, start it with {flag}."
            )

    def _is_owner(self, request: Request) -> bool:
        key = self._access.page_key
        return key.knows_cookie(request.cookies.get(key.cookie_name, "")) or key.matches(_bearer(request))

    def _brings_key(self, request: Request) -> bool:
        key = self._access.page_key
        offered = request.query_params.get("key", "")
        return key.matches(offered) or key.redeem(offered, request.client)

    def _check_api(self, path: str, request: Request) -> None:
        method = API_ROUTES.get("/v1/models" if path.startswith("/v1/models/") else path)
        if method is None:
            routes = ", ".join(f"{method} {route}" for route, method in API_ROUTES.items())
            advice = "A client's base URL must end in /v1, unless it speaks Anthropic's API."
            raise ApiError(404, f"There is no such route. The API has {routes}. {advice}")
        offered = (_bearer(request), request.headers.get("x-api-key", ""))
        if not any(map(self._access.admits_to_api, offered)):
            raise _unauthorised("The API key is missing or wrong.", "invalid_api_key")
        if request.method != method:
            error = ApiError(405, f"This route takes {method} requests.")
            error.headers["Allow"] = method
            raise error


def _bearer(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _unauthorised(message: str, code: str) -> ApiError:
    error = ApiError(401, message, code=code)
    error.headers["WWW-Authenticate"] = "Bearer"
    return error


def _without_key(request: Request) -> Response | None:
    """Takes the key out of the address bar, where a screenshot or a copied link would show it."""
    if "key" not in request.query_params:
        return None
    rest = urlencode([each for each in request.query_params.multi_items() if each[0] != "key"])
    return RedirectResponse(f"/?{rest}".removesuffix("?"), 303)


def _cors(asked: Headers) -> dict[str, str]:
    return {
        "Access-Control-Allow-Origin": asked["origin"],
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": asked.get("access-control-request-headers", "authorization"),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Expose-Headers": "Retry-After",
        "Vary": "Origin",
    }


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(
        413, f"The body is larger than the limit of {limit >> 20} MiB.", code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():  # a chunked body does not declare its size
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect as error:
        raise ApiError(400, "The client hung up.") from error
    return bytes(body)


def _check_text(body: bytes) -> None:
    """JSON can spell a lone surrogate, which can be neither stored nor tokenised. No route is given one."""
    if len(body) > MAX_BODY_BYTES:
        message = f"Apart from any images, the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise ApiError(413, message, code="body_too_large")
    with contextlib.suppress(ValueError, RecursionError):  # the route says what is wrong with such JSON
        fields = json.loads(body)
        if isinstance(fields, dict) and _has_surrogate(fields):
            param = next((name for name, value in fields.items() if _has_surrogate(value)), None)
            message = "The text is not valid Unicode: it holds half of a character, which may show as \ufffd."
            raise ApiError(400, message, None if _has_surrogate(param) else param)


def _has_surrogate(value: object) -> bool:
    return bool(SURROGATE.search(json.dumps(value, ensure_ascii=False)))


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
