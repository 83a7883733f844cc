"""The page key lets in the person who started the app, and no other account on the machine."""

import hmac
import os
import re
import secrets
import socket
import sys
import time
from pathlib import Path
from urllib.parse import quote

from draftlight_models.errors import DraftlightError

KEY_VARIABLE = "DRAFTLIGHT_PAGE_KEY"
TICKET_LIFE_S = 300
TICKET = re.compile(r"(\d{1,20})\.(\w+)", re.ASCII)
COOKIE_LIFE_S = 400 * 24 * 3600  # the most that browsers allow; each visit renews it


def check_key(name: str, key: str) -> None:
    if not re.fullmatch(r"[!-~]+", key):
        raise DraftlightError(f"{name} must be printable ASCII with no spaces, and not empty.")


class PageKey:
    def __init__(self, secret: str | None = None) -> None:
        self.secret = secret or secrets.token_urlsafe(24)
        check_key(KEY_VARIABLE, self.secret)
        # A browser has one set of cookies for all ports, so apps with other keys need other names.
        self.cookie_name = f"draftlight-{self._signed('name')[:8]}"
        self._cookie = self._signed("cookie")
        self._made_ns = time.time_ns()
        self._spent_tickets: set[str] = set()

    def link(self, address: str) -> str:
        return f"{address}/?key={quote(self.secret, safe='')}"

    def ticket_link(self, address: str) -> str:
        """Gives a link that works once, for a browser's command line, which every account can read."""
        issued = str(time.time_ns())
        return f"{address}/?key={issued}.{self._signed(issued)}"

    def matches(self, offered: str) -> bool:
        return is_same(offered, self.secret)

    def knows_cookie(self, offered: str) -> bool:
        return is_same(offered, self._cookie)

    def cookie_header(self) -> str:
        return f"{self.cookie_name}={self._cookie}; Max-Age={COOKIE_LIFE_S}; Path=/; HttpOnly; SameSite=Lax"

    def redeem(self, ticket: str, client: tuple[str, int] | None) -> bool:
        parts = TICKET.fullmatch(ticket)
        if not parts or not is_same(parts[2], self._signed(parts[1])) or ticket in self._spent_tickets:
            return False
        # One from before this start may have been spent already.
        oldest_ns = max(self._made_ns, time.time_ns() - TICKET_LIFE_S * 10**9)
        if int(parts[1]) < oldest_ns or _is_another_account(client):
            return False
        self._spent_tickets.add(ticket)
        return True

    def _signed(self, text: str) -> str:
        return hmac.new(self.secret.encode(), text.encode(), "sha256").hexdigest()[:32]


def is_same(offered: str, secret: str) -> bool:
    return secrets.compare_digest(offered.encode(), secret.encode())


def stored_key(folder: Path) -> PageKey:
    """Reads the key from the data folder, and makes it if it is missing."""
    path = folder / "page.key"
    try:
        path.touch(mode=0o600)
        if path.stat().st_mode & 0o077:  # as a copy or a restored backup leaves it
            path.chmod(0o600)
        if found := re.fullmatch(rb"\s*([!-~]+)\s*", path.read_bytes()):
            return PageKey(found[1].decode())
        key = PageKey()
        path.write_text(key.secret + "\n", encoding="ascii")
    except OSError as error:
        raise DraftlightError(
            f"Cannot keep the page's key in {path}: {error.strerror}. This run has a key of its own."
        ) from error
    return key


def _is_another_account(client: tuple[str, int] | None) -> bool:
    """Says whether Linux lists the client's socket as another user's, who could race us to a ticket."""
    if sys.platform != "linux" or not client:
        return False
    host, port = client
    packed = socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host.partition("%")[0])
    # The tables write an address as 32-bit words, and end with an IPv4 address that an IPv6 socket uses.
    words = "".join(f"{word:08X}" for word in memoryview(packed).cast("I"))
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    owners = {int(row[7]) for row in rows if row[1].endswith(f"{words}:{port:04X}") and row[9] != "0"}
    # Root relays the browser's connections under WSL. No owner means a socket that was closed to hide it.
    return not owners or not owners <= {os.getuid(), 0}
