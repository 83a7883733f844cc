"""A GGUF model is one file, or several numbered parts. Each is on disk, or still on the hub."""

import re
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from draftlight_models.errors import DamagedFile, DraftlightError

NUMBERED = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Part:
    label: str  # names it in messages
    path: Path  # where it is, or will be once it is downloaded
    size: int
    chunks_from: Callable[[int], Generator[bytes, None, None]]  # its bytes, from this offset on

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        with closing(self.chunks_from(offset)) as chunks:
            for chunk in chunks:
                data += chunk
                if len(data) >= size:
                    return data[:size]
        raise cut_short(self.label)


def cut_short(label: str) -> DamagedFile:
    return DamagedFile(f"{label} is damaged or cut short. Download it again.")


def part_names(name: str) -> list[str]:
    """Gives the names of all of a model's parts, in order, from the name of any one."""
    if not (found := NUMBERED.search(name)) or not int(found[2]):
        return [name]
    stem = name[: found.start()]
    return [f"{stem}-{number:05}-of-{found[2]}{found[3]}" for number in range(1, int(found[2]) + 1)]


def first_parts(names: Iterable[str]) -> list[str]:
    """Names each model among these files once, by its first part. Hidden files are other programs'."""
    wanted = [
        name for name in names if name.lower().endswith(".gguf") and not Path(name).name.startswith(".")
    ]
    return sorted({NUMBERED.sub(r"-00001-of-\2\3", name) for name in wanted})


def parts_on_disk(path: Path) -> list[Part]:
    return [part_on_disk(path.with_name(name)) for name in part_names(path.name)]


def part_on_disk(path: Path, label: str = "") -> Part:
    label = label or str(path)
    try:
        size = path.stat().st_size
    except FileNotFoundError as error:
        advice = " All parts of a split model must be in one folder." if NUMBERED.search(path.name) else ""
        raise DraftlightError(f"{label} is missing.{advice}") from error
    except OSError as error:
        raise DraftlightError(f"Cannot read {label}: {error.strerror}.") from error
    if not path.is_file():  # reading a pipe would never end
        raise DraftlightError(f"{label} is not an ordinary file.")
    return Part(label, path, size, partial(_chunks_of, path, label))


def _chunks_of(path: Path, label: str, offset: int) -> Generator[bytes, None, None]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise DraftlightError(f"Cannot read {label}: {error.strerror}.") from error
