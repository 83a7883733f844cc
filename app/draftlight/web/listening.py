"""This opens the app's socket and names its address."""

import socket

from draftlight_backend.requests import check_number
from draftlight_models.errors import DraftlightError

from .access import Access

USUAL_PORT = 7860


def listen(port: int | None, host: str = Access.host) -> socket.socket:
    """Binds before anything else starts, so that a busy port costs no download and a browser can connect."""
    if port is not None:
        check_number("port", port, 0, 65535, whole=True)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(0, host)
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise DraftlightError(
            f"Cannot listen on port {port} of {host}: {reason}. See --port and --host."
        ) from error
    # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
