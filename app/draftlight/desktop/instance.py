"""Only one app runs for each data folder. A second launch learns the address of the first."""

import time
from pathlib import Path

from filelock import FileLock, Timeout

from draftlight_models.errors import DraftlightError

ANNOUNCEMENT_WAIT_S = 15.0


class UnusableFolder(DraftlightError):
    pass


class Claim:
    """Keep it for as long as the app runs. The system frees its lock however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._running = FileLock(folder / "running.lock", thread_local=False)
        self._address = folder / "running.address"
        # Held around every use of the address, so that nobody reads half of one, or a dead app's.
        self._address_lock = FileLock(folder / "address.lock", timeout=ANNOUNCEMENT_WAIT_S)

    def announce(self, address: str) -> None:
        try:
            with self._address_lock:
                self._address.touch(mode=0o600)
                self._address.write_text(address, encoding="utf-8")
        except OSError as error:
            raise DraftlightError(f"Cannot write {self._address}: {error.strerror or error}.") from error

    def release(self) -> None:
        self._running.release()

    def _take(self) -> "Claim | str":
        """Returns the claim, or else the holder's address, which is empty until it is announced."""
        with self._address_lock:
            try:
                self._running.acquire(blocking=False)
            except Timeout:
                return self._address.read_text(encoding="utf-8") if self._address.exists() else ""
            self._address.unlink(missing_ok=True)
            return self


def claim(folder: Path) -> Claim | str:
    """Returns the right to run, or the address of the app that has it."""
    deadline = time.monotonic() + ANNOUNCEMENT_WAIT_S
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        attempt = Claim(folder)
        while not (outcome := attempt._take()):
            if time.monotonic() > deadline:
                raise DraftlightError(
                    f"Another Draftlight is using {folder} but has no address yet. Wait for it, or stop it."
                )
            time.sleep(0.05)
    except OSError as error:
        raise UnusableFolder(f"Cannot use the folder {folder}: {error.strerror or error}.") from error
    return outcome
