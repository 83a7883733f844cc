"""This says who may use the app: by which host names, from which web origins, and with which keys."""

import re
import socket
from dataclasses import dataclass, field

from draftlight.addresses import is_loopback, parse_address
from draftlight_models.errors import DraftlightError

from .page_key import PageKey, check_key, is_same

HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d+)?")
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^\s/*?#@]+")
# An editor's web view has a random name under the editor's own scheme, which no web site can have.
ANY_OF_A_SCHEME = re.compile(r"(?!https?:)[a-z][a-z0-9+.-]*://\*")


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    api_key: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    page_key: PageKey = field(default_factory=PageKey)

    def __post_init__(self) -> None:
        if self.api_key is not None:
            check_key("The API key", self.api_key)
        if not is_loopback(self.host) and not self.api_key:
            raise DraftlightError(
                f"Listening on {self.host!r} lets other machines in, so it needs --api-key."
            )
        for name in self.allowed_hosts:
            if not re.fullmatch(r"[\w.:-]+", name_in(name), re.ASCII):
                raise DraftlightError(
                    f"--allow-host takes a name such as host.docker.internal, not {name!r}."
                )
        for origin in self.allowed_origins:
            if not (ORIGIN.fullmatch(_as_sent(origin)) or ANY_OF_A_SCHEME.fullmatch(_as_sent(origin))):
                examples = "app://obsidian.md, http://localhost:3000 or vscode-webview://*"
                raise DraftlightError(f"--allow-origin takes an origin such as {examples}, not {origin!r}.")

    def knows(self, host_header: str) -> bool:
        """Any other name that resolves here is DNS rebinding, which a bare address cannot be."""
        name = name_in(host_header)
        if name in map(name_in, self.allowed_hosts):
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

    def admits_to_api(self, offered: str) -> bool:
        return self.api_key is None or is_same(offered, self.api_key)


def name_in(host_header: str) -> str:
    parts = HOST_HEADER.fullmatch(host_header.lower())
    return (parts[1] or parts[2]) if parts else ""


def _as_sent(origin: str) -> str:
    """A browser sends an origin in lower case, with no closing slash and no usual port."""
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))
