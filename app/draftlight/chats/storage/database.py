"""This opens one SQLite file, checks it before writing, migrates it, and puts every failure in words."""

import sqlite3
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from draftlight_models.errors import DraftlightError

from ..matching import search_terms
from . import schema

LOCK_WAIT_S = 5.0
WHOLLY_CHECKED_BYTES = 128 * 2**20

_DAMAGED = "the file is damaged. Restore it from a backup, or move it away to start afresh"
_CAUSES = {
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk reported an error, and may be full",
    sqlite3.SQLITE_READONLY: "the file or its folder is read-only, or the file was moved",
    sqlite3.SQLITE_BUSY: "the file is locked by another program",
    sqlite3.SQLITE_CANTOPEN: "the file cannot be opened. Its folder may be read-only, or its disk full",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: "the file is damaged, or is not a Draftlight database. Move it away to start anew",
}
UNDECODABLE = (ValueError, TypeError, LookupError, ArithmeticError, zlib.error, struct.error)


class StoreError(DraftlightError):
    """Chats could not be read or saved."""


class Database:
    def __init__(self, path: Path | None) -> None:
        self._place = str(path or "memory")
        self._lock = threading.Lock()
        with self._explained("open"):
            if path and path.exists():
                self._check_untouched(path)
                with suppress(OSError):  # a copy from a backup may be open to other accounts
                    path.chmod(path.stat().st_mode & 0o700)
            elif path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(mode=0o600)
            self._connection = sqlite3.connect(
                path or ":memory:", LOCK_WAIT_S, isolation_level=None, check_same_thread=False
            )
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN", "read"):
            yield self._connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN IMMEDIATE", "save"):
            yield self._connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def _transaction(self, begin: str, action: str) -> Iterator[None]:
        with self._lock, self._explained(action), self._connection:
            self._connection.execute(begin)
            yield

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            cause = str(error).rstrip(".")[:80]
            if isinstance(error, sqlite3.OperationalError) and action != "set up":
                cause = f"the file seems damaged ({cause})"  # a changed byte in a text or a column's name
            raise self._error(action, _CAUSES.get(code, cause)) from error
        except OSError as error:
            raise self._error(action, error.strerror or str(error)) from error
        except UnicodeEncodeError as error:
            raise self._error(action, "a text is not valid Unicode") from error
        except UNDECODABLE as error:  # a row holds what no save writes, or SQLite's message quoted the damage
            raise self._error(action, _DAMAGED) from error

    def _error(self, action: str, cause: str) -> StoreError:
        return StoreError(f"Cannot {action} the chats in {self._place}: {cause}.")

    def _check_untouched(self, path: Path) -> None:
        """Opens the file read-only, because even closing a writable connection can fold a log into it."""
        address = path.resolve().as_uri()
        try:
            self._check(f"{address}?mode=ro", path.stat().st_size)
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
            self._check(address, path.stat().st_size)  # a killed process left a write to be undone

    def _check(self, address: str, size: int) -> None:
        with closing(sqlite3.connect(address, LOCK_WAIT_S, isolation_level=None, uri=True)) as connection:
            connection.execute("BEGIN")
            # SQLite takes a file of one byte for an empty one.
            if self._version(connection) == 0 and size == 1:
                raise self._error("open", _CAUSES[sqlite3.SQLITE_NOTADB])
            scopes = ["1"]
            if size > WHOLLY_CHECKED_BYTES:  # traces are most of it, and have checksums of their own
                scopes = [name for (name,) in connection.execute(_TABLES_BUT_TRACES)]
            for scope in scopes:
                if connection.execute(f"PRAGMA quick_check({scope})").fetchall() != [("ok",)]:
                    raise self._error("open", _DAMAGED)

    def _version(self, connection: sqlite3.Connection) -> int:
        (owner,) = connection.execute("PRAGMA application_id").fetchone()
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if (owner, version) == (0, 0) and not connection.execute("SELECT 1 FROM sqlite_master").fetchall():
            return 0
        if owner != schema.APPLICATION_ID or version < 1:
            raise self._error("open", "the file is not a Draftlight database. Move it away to start afresh")
        if version > len(schema.MIGRATIONS):
            raise self._error("open", "a newer version of Draftlight wrote it. Update Draftlight")
        return version

    def _prepare(self) -> None:
        with self._explained("open"):
            for setting in ("foreign_keys = ON", "synchronous = EXTRA", "secure_delete = ON"):
                self._connection.execute(f"PRAGMA {setting}")
            self._connection.create_function(
                "search_terms", 1, lambda data: search_terms((data or b"").decode(errors="replace"))
            )
        with self._transaction("BEGIN", "open"):
            version = self._version(self._connection)
        for done, statements in enumerate(schema.MIGRATIONS[version:], version):
            with self._transaction("BEGIN IMMEDIATE", "set up"):
                if self._version(self._connection) != done:
                    continue  # another process got here first
                for statement in statements:
                    self._connection.execute(statement)
                self._connection.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                self._connection.execute(f"PRAGMA user_version = {done + 1}")


_TABLES_BUT_TRACES = """
    SELECT quote(name) FROM sqlite_master WHERE type = 'table' AND rootpage > 0 AND name != 'traces'"""
