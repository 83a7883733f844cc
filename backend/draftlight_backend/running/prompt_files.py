"""This keeps the files of the prompt cache on disk: a folder for each chat, within one budget.

It imports no torch, so that a chat's files can be deleted while no model is loaded.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from draftlight_backend.machine.host import bytes_from_environment
from draftlight_models.folders import cache_folder

BUDGET_VARIABLE = "DRAFTLIGHT_DISK_CACHE_GB"
USUAL_BUDGET = 10e9
SPARE_DISK_BYTES = 2 << 30
CHECKSUM_BYTES = 4
UNFINISHED = ".unfinished"


class DamagedEntry(Exception):
    """The file has been dropped."""


def disk_budget() -> float:
    return bytes_from_environment(BUDGET_VARIABLE, USUAL_BUDGET)


def prompts_folder() -> Path:
    return cache_folder() / "prompts"


class ChatFiles:
    def __init__(self, chat_id: str) -> None:
        self._folder = prompts_folder() / hashlib.sha256(ascii(chat_id).encode()).hexdigest()[:32]
        self.names: set[str] = set()
        with contextlib.suppress(OSError):
            self.names = {path.name for path in self._folder.iterdir()}

    def read(self, name: str) -> bytes:
        path = self._folder / name
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                checksum, content = file.read(CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, content):
                return content
            path.unlink()
        self.names.discard(name)
        raise DamagedEntry(name)

    def write(self, name: str, content: bytes) -> None:
        """The checksum stands in for a sync, which would make the next reply wait for the disk."""
        prompts_folder().mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(UNFINISHED, dir=self._folder)  # for its owner alone
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_checksum(name, content), content])
            Path(unfinished).replace(self._folder / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        self.names.add(name)

    def touch(self, names: Sequence[str]) -> None:
        """Makes these the last to be dropped, and the first of them the very last, since the rest need it."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with contextlib.suppress(OSError):
                os.utime(self._folder / name, ns=(now, now - 1000 * index))

    def make_room(self, needed: int, budget: float) -> None:
        """Drops the least recently used files of all chats, and any that a kill has left unfinished."""
        files = []
        for path in prompts_folder().glob("*/*"):
            with contextlib.suppress(OSError):
                stat = path.stat()
                files.append((0 if path.suffix == UNFINISHED else stat.st_mtime_ns, stat.st_size, path))
        used = sum(size for _, size, _ in files)
        cache_folder().mkdir(parents=True, exist_ok=True)
        room = used + shutil.disk_usage(cache_folder()).free - SPARE_DISK_BYTES
        for last_used, size, path in sorted(files):
            if last_used and used + needed <= min(budget, room):
                break
            path.unlink(missing_ok=True)
            used -= size
            if path.parent == self._folder:
                self.names.discard(path.name)
        if needed > max(room, 0):
            raise OSError(errno.ENOSPC, "The disk is nearly full")

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _checksum(name: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(CHECKSUM_BYTES)
