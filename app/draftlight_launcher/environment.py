"""This decides which folder holds the packages. It never changes a folder that the launcher did not make."""

import contextlib
import hashlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .messages import SetupError, say

MARKER = "made-by-draftlight"
# Windows allows 259 characters. Lib\site-packages takes 19, and the deepest file of a CUDA torch 173.
LONGEST_WINDOWS_FOLDER = 66
PRINT_VERSION = "import sys; print(*sys.version_info[:2], sep='.')"


@dataclass(frozen=True)
class VirtualEnvironment:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

    def has(self, part: str, fingerprint: str) -> bool:
        return self.stamp(f"{part}.done") == fingerprint

    def has_its_python(self) -> bool:
        """An environment only points to a Python, which an upgrade can remove or replace."""
        try:
            query = [str(self.python), "-I", "-S", "-c", PRINT_VERSION]
            answer = subprocess.run(query, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (FileNotFoundError, subprocess.CalledProcessError):
            return False
        return f"version = {answer.stdout.decode(errors='replace').strip()}." in (
            self.stamp("pyvenv.cfg") or ""
        )

    def stamp(self, name: str) -> str | None:
        """Reads one of the small files in which the launcher notes what it has done."""
        try:
            return (self.folder / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return None

    def set_stamp(self, name: str, text: str) -> None:
        (self.folder / name).write_text(text, encoding="utf-8")

    def remove_stamp(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def may_be_cleared(self) -> bool:
        """Says whether the folder is the launcher's own, or holds nothing to lose."""
        if self.folder.is_symlink() or self.folder.is_file():
            return False
        if not self.folder.exists() or not any(self.folder.iterdir()):
            return True
        return self.stamp(MARKER) is not None

    def clear(self) -> None:
        """The marker is written first and never removed, so that an interrupted set-up is still ours."""
        if not self.may_be_cleared():
            raise SetupError(f"{self.folder} was not made by Draftlight. Move it away, and run again.")
        if sys.platform == "win32" and Path(sys.prefix).resolve() == self.folder.resolve():
            raise SetupError(
                f"{self.folder} must be made again, and Windows cannot remove the Python that runs from it. "
                "Run `deactivate`, and then run again."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self.set_stamp(MARKER, "Draftlight's launch.py made this folder, and may empty it at any time.\n")
        self.remove_stamp("app.done")
        try:
            for path in self.folder.iterdir():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path.name != MARKER:
                    path.unlink()
        except OSError as error:
            raise SetupError(
                f"Cannot remove {error.filename}: {error.strerror}. Quit Draftlight if it runs, and retry."
            ) from error
        self.set_stamp(".gitignore", "*\n")


def candidates(root: Path) -> list[VirtualEnvironment]:
    """Lists the places that a checkout's packages may have, the best first."""
    folders = [root / ".venv", root / ".venv-draftlight"]
    if sys.platform == "win32":
        # Not under AppData, which the Microsoft Store's Python redirects to a long path.
        folders.append(Path.home() / ".draftlight" / hashlib.sha256(bytes(root)).hexdigest()[:8])
    return [VirtualEnvironment(folder) for folder in folders]


def choose_environment(root: Path) -> VirtualEnvironment:
    """Picks the place for a new install, and says why if that is not `.venv`."""
    reasons = []
    for candidate in candidates(root):
        if not candidate.may_be_cleared():
            reasons.append(f"{candidate.folder} was not made by Draftlight, and is left as it is.")
        elif len(str(candidate.folder)) > LONGEST_WINDOWS_FOLDER and paths_are_limited():
            reasons.append("In this folder, torch's files would pass Windows' limit on the length of a path.")
        else:
            for reason in dict.fromkeys(reasons):
                say(reason)
            return candidate
    next_step = "Move those folders away"
    if paths_are_limited():
        next_step = (
            "Move the checkout to a short path such as C:\\draftlight, or turn on long paths in Windows"
        )
    raise SetupError(f"{' '.join(dict.fromkeys(reasons))} {next_step}, and run again.")


def paths_are_limited() -> bool:
    if sys.platform == "win32":
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            return not winreg.QueryValueEx(key, "LongPathsEnabled")[0]
    return sys.platform == "win32"


@contextlib.contextmanager
def only_installer(root: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a kill leaves nothing to clean up."""
    with (root / ".venv.lock").open("a") as lock:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise SetupError(
                "Another launch is setting Draftlight up. Run again when it has finished."
            ) from None
        yield
