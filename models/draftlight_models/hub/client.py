"""This sends requests to the model hub, and tries again where that may help."""

import contextlib
import hashlib
import json
import os
import queue
import re
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants

from draftlight_models.errors import Cancelled, DraftlightError, HubUnreachable
from draftlight_models.progress import Progress, Report

from .refusals import LONGEST_WAIT_S, HubBusy, TokenRefused, check_response, explained, gated

TICK_S = 0.1
CHUNKS_AHEAD = 64
LISTING_WAITS_S = (0.5, 1.0, 2.0)  # short, since a model on disk may be waiting for its draft
DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Tick(Protocol):
    def __call__(self, delay: str = "") -> None:
        """This is called several times a second, even on a silent connection, and may raise Cancelled."""


def ticker(label: str, report: Report) -> Tick:
    return lambda delay="": report(Progress(delay or label))


@dataclass(frozen=True)
class RemoteFile:
    model: str
    revision: str
    name: str
    size: int
    digest: str  # SHA-256 for a large file, else git's SHA-1. The cache names the file by it.

    def new_hash(self) -> "hashlib._Hash":
        if len(self.digest) == 64:
            return hashlib.sha256()
        return hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)


def list_files(
    model: str, tick: Tick, revision: str = "main", respell: bool = False
) -> dict[str, RemoteFile]:
    """Lists the files of one revision. With `respell`, they name the model in the hub's own letter case."""
    api = f"{constants.ENDPOINT}/api/models"
    try:
        about, _ = _get_json(model, f"{api}/{model}/revision/{revision}", tick)
        commit = _checked_digest(model, about["sha"])
        if respell and (spelt := str(about.get("id"))).isascii() and spelt.lower() == model.lower():
            model = spelt
        files = {}
        # A mirror may list only by branch. Should the branch move meanwhile, a file fails its hash.
        url = f"{api}/{model}/tree/{revision}?recursive=true"
        while url.startswith(f"{constants.ENDPOINT}/"):  # the token goes to no other host
            entries, url = _get_json(model, url, tick)
            for entry in entries:
                if entry["type"] == "file" and _stays_inside(entry["path"]):
                    digest = _checked_digest(model, (entry.get("lfs") or entry)["oid"])
                    name = entry["path"]
                    files[name] = RemoteFile(model, commit, name, int(entry["size"]), digest)
    except (KeyError, TypeError, ValueError) as error:
        raise HubUnreachable(
            f"The answer about {model} did not come from a model hub. Check the connection and HF_ENDPOINT."
        ) from error
    return files


def read_file(file: RemoteFile, start: int, tick: Tick) -> Generator[bytes, None, None]:
    url = f"{constants.ENDPOINT}/{file.model}/resolve/{file.revision}/{quote(file.name)}"
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with contextlib.closing(_get(file.model, url, headers, tick)) as parts:
        unwanted = 0 if next(parts).status_code == 206 else start  # a mirror may ignore the range
        for chunk in parts:
            yield chunk[unwanted:]
            unwanted = max(unwanted - len(chunk), 0)


def wait_to_retry(error: HubUnreachable, waits_s: Iterator[float], tick: Tick) -> None:
    """Waits at least as long as the hub asks. Raises the error if that is too long, or no try is left."""
    asked_s = error.wait_s if isinstance(error, HubBusy) else 0
    if (seconds := next(waits_s, None)) is None or asked_s > LONGEST_WAIT_S:
        raise error
    delay = f"The hub asks for a pause of {asked_s:.0f} s" if asked_s > seconds else ""
    for _ in range(round(max(seconds, asked_s) / TICK_S)):
        time.sleep(TICK_S)
        tick(delay)


def _stays_inside(path: str) -> bool:
    """A file's path on the hub becomes its path in the cache."""
    return not re.search(r"[\\:\0]", path) and not {"", ".", ".."} & set(path.split("/"))


def _checked_digest(model: str, digest: str) -> str:
    if "*" in digest:  # how the hub hides a gated model's hashes
        raise gated(model)
    if not DIGEST.fullmatch(digest):  # it becomes a file name
        raise ValueError("not a hash")
    return digest


def _get_json(model: str, url: str, tick: Tick) -> tuple[Any, str]:
    """Returns the content, and the address of its next page if it has one."""
    waits_s = iter(LISTING_WAITS_S)
    while True:
        try:
            response, *chunks = _get(model, url, {}, tick)
            return json.loads(b"".join(chunks)), response.links.get("next", {}).get("url", "")
        except HubBusy as error:
            wait_to_retry(error, waits_s, tick)


def _get(model: str, url: str, headers: dict[str, str], tick: Tick) -> Generator[Any, None, None]:
    """Yields the response, then its body's chunks. A token that has expired does not block a public model."""
    if constants.is_offline_mode():
        raise HubUnreachable(f"{model} is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it to go on.")
    try:
        yield from _get_once(model, url, headers | _authorization(), tick)
    except TokenRefused as refusal:
        try:
            yield from _get_once(model, url, headers, tick)
        except (Cancelled, HubUnreachable):
            raise
        except DraftlightError:
            raise refusal from None


def _get_once(model: str, url: str, headers: dict[str, str], tick: Tick) -> Generator[Any, None, None]:
    """A thread reads the answer, so a stall cannot hold up a cancel."""
    parts: queue.Queue[Any] = queue.Queue(CHUNKS_AHEAD)
    abandoned = threading.Event()

    def hand_over(part: object) -> bool:
        while not abandoned.is_set():
            with contextlib.suppress(queue.Full):
                parts.put(part, timeout=TICK_S)
                return True
        return False

    def read() -> None:
        try:
            # The client drops the Authorization header when it follows a redirect to another origin.
            with readable_proxies():
                session = huggingface_hub.get_session()
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with session.stream("GET", url, headers=headers, timeout=timeout) as response:
                check_response(model, response)
                if hand_over(response) and all(map(hand_over, response.iter_bytes())):
                    hand_over(None)
        except Exception as error:
            hand_over(error)

    threading.Thread(target=read, name="draftlight-hub", daemon=True).start()
    try:
        while True:
            tick()
            with contextlib.suppress(queue.Empty):
                if (part := parts.get(timeout=TICK_S)) is None:
                    return
                if isinstance(part, Exception):
                    raise explained(model, part)
                yield part
    finally:
        abandoned.set()


@contextlib.contextmanager
def readable_proxies() -> Iterator[None]:
    """Desktops write a SOCKS proxy as socks://, which HTTP clients refuse. Within this, it is socks5://."""
    given = {
        name: value
        for name, value in os.environ.items()
        if name.lower().endswith("_proxy") and re.match(r"(?i)socks(4a?)?://", value)
    }
    os.environ.update({name: "socks5://" + value.partition("://")[2] for name, value in given.items()})
    try:
        yield
    finally:
        os.environ.update(given)


def _authorization() -> dict[str, str]:
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else huggingface_hub.get_token()
    if token and not re.fullmatch(r"[!-~]+", token):  # the client's own complaint would quote it
        raise DraftlightError("HF_TOKEN holds a space or another character that no token has. Copy it again.")
    return {"Authorization": f"Bearer {token}"} if token else {}
