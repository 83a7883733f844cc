"""The guard checks each request's Host, Origin, API key and size, and admits only the routes in use."""

import base64
import contextlib
import re
import secrets
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftlight.addresses import is_loopback, parse_address
from draftlight.api.errors import ApiError
from draftlight_models.errors import DraftlightError

MAX_BODY_BYTES = 4 << 20
MAX_FILE_BYTES = 256 << 20  # a long chat with its traces
HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^\s/*?#@]+")
# An editor's web view has a random name under the editor's own scheme, which no web site can have.
ANY_OF_A_SCHEME = re.compile(r"(?!https?:)[a-z][a-z0-9+.-]*://\*")
OPEN_ROUTES = re.compile(
    r"/|/health|/v1/(models(/.+)?|completions|chat/completions)|/ui/.+"
    r"|/config|/theme\.css|/favicon\.ico|/manifest\.json|/(assets|static)/.+"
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


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    api_key: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise DraftlightError("The API key must be printable ASCII with no spaces, and not empty.")
        if not is_loopback(self.host) and not self.api_key:
            raise DraftlightError(
                f"Listening on {self.host!r} lets other machines in, so it needs --api-key."
            )
        for name in self.allowed_hosts:
            if not re.fullmatch(r"[\w.:-]+", _name_in(name), re.ASCII):
                raise DraftlightError(
                    f"--allow-host takes a name such as host.docker.internal, not {name!r}."
                )
        for origin in self.allowed_origins:
            if not (ORIGIN.fullmatch(_as_sent(origin)) or ANY_OF_A_SCHEME.fullmatch(_as_sent(origin))):
                examples = "app://obsidian.md, http://localhost:3000 or vscode-webview://*"
                raise DraftlightError(f"--allow-origin takes an origin such as {examples}, not {origin!r}.")

    def knows(self, host_header: str) -> bool:
        """Any other name that resolves here is DNS rebinding, which a bare address cannot be."""
        name = _name_in(host_header)
        if name in map(_name_in, self.allowed_hosts):
            return True
        if is_loopback(name) or is_loopback(self.host):
            return is_loopback(name)
        machine = socket.gethostname().lower()
        return bool(name) and (
            bool(parse_address(name)) or name in (self.host.lower(), machine, f"{machine}.local")
        )

    def allows(self, origin: str) -> bool:
        origin = origin.lower()
        names = {origin, origin.partition("://")[0] + "://*"}
        return bool(ORIGIN.fullmatch(origin) and names & set(map(_as_sent, self.allowed_origins)))

    def admits(self, authorization: str) -> bool:
        """Programs send the key as a bearer token, and browsers as the password of any user name."""
        if self.api_key is None:
            return True
        scheme, _, credentials = authorization.partition(" ")
        offered = credentials.encode() if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                offered = base64.b64decode(credentials).partition(b":")[2]
        return secrets.compare_digest(offered, self.api_key.encode())


def _name_in(host_header: str) -> str:
    parts = HOST_HEADER.fullmatch(host_header.lower())
    return (parts[1] or parts[2]) if parts else ""


def _as_sent(origin: str) -> str:
    """A browser sends an origin in lower case, with no closing slash and no usual port."""
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        path = scope["path"]
        headers = Headers(scope=scope)
        origin = headers.get("origin", "")
        is_guest = path.startswith("/v1/") and self._access.allows(origin)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(RESPONSE_HEADERS | (_cors(headers) if is_guest else {}))
            await send(message)

        app = self._app
        try:
            self._check_source(path, headers, is_guest)
            if is_guest and scope["method"] == "OPTIONS":  # a browser asks this first, and without the key
                app = Response(status_code=204)
            else:
                self._check_key_and_route(path, headers)
            limit = MAX_FILE_BYTES if path.startswith("/ui/files/") else MAX_BODY_BYTES
            _check_size(int(headers.get("content-length", 0)), limit)
            receive = await _with_body_read(receive, limit)
        except ApiError as error:
            app = error.response()
        await app(scope, receive, send_with_headers)

    def _check_source(self, path: str, headers: Headers, is_guest: bool) -> None:
        host = headers.get("host", "")
        if not self._access.knows(host):
            flag = f"--allow-host {_name_in(host) or 'NAME'}"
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

    def _check_key_and_route(self, path: str, headers: Headers) -> None:
        # Browsers ask for the manifest without credentials. It holds only the app's name and icon.
        if path != "/manifest.json" and not self._access.admits(headers.get("authorization", "")):
            error = ApiError(
                401,
                "The API key is missing or wrong. In a browser, give it as the password.",
                code="invalid_api_key",
            )
            error.headers["WWW-Authenticate"] = (
                "Bearer" if path.startswith("/v1/") else 'Basic realm="Draftlight"'
            )
            raise error
        if not OPEN_ROUTES.fullmatch(path):
            raise ApiError(404, "There is no such route.")


def _cors(asked: Headers) -> dict[str, str]:
    return {
        "Access-Control-Allow-Origin": asked["origin"],
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": asked.get("access-control-request-headers", "authorization"),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Expose-Headers": "Retry-After",
        "Vary": "Origin",
    }


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The body is larger than the limit of {limit >> 20} MiB.", code="body_too_large")


async def _with_body_read(receive: Receive, limit: int) -> Receive:
    """A chunked body does not declare its size, so it is counted as it arrives."""
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ApiError(400, "The client hung up.")
        body += message.get("body", b"")
        _check_size(len(body), limit)
        if not message.get("more_body"):
            break
    unread = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
