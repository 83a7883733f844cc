"""This knows the layout of the Hugging Face cache, which other tools share."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from huggingface_hub import constants

from draftlight_models.errors import DraftlightError
from draftlight_models.files import weight_files

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
PARTIAL_SUFFIX = ".draftlight.incomplete"


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def free_disk_bytes() -> int:
    root = cache_root().absolute()
    return shutil.disk_usage(next(filter(os.path.exists, (root, *root.parents)))).free


def cached_names() -> list[str]:
    folders = cache_root().glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


class CachedModel:
    """This is a model's place in the cache, whether or not anything is there yet."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = cache_root() / f"models--{name.replace('/', '--')}"

    def snapshot(self, revision: str) -> Path:
        return self.folder / "snapshots" / revision

    def blob(self, digest: str) -> Path:
        return self.folder / "blobs" / digest

    def partial(self, digest: str) -> Path:
        return self.blob(digest + PARTIAL_SUFFIX)

    def partial_digests(self) -> list[str]:
        return [path.name.partition(".")[0] for path in self.folder.glob(f"blobs/*{PARTIAL_SUFFIX}")]

    def lock(self, digest: str) -> BaseFileLock:
        """Returns the lock that huggingface-hub takes for the same file."""
        path = cache_root() / ".locks" / self.folder.name / f"{digest}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path, timeout=0)

    def complete_snapshot(self) -> Path | None:
        with contextlib.suppress(OSError, ValueError, DraftlightError):
            revision = (self.folder / "refs" / "main").read_text(encoding="ascii").strip()
            folder = self.snapshot(revision)
            has_tokenizer = any((folder / name).is_file() for name in TOKENIZER_FILES)
            has_rest = all((folder / name).is_file() for name in ("config.json", *weight_files(folder)))
            if re.fullmatch(r"[0-9a-f]+", revision) and has_tokenizer and has_rest:
                return folder
        return None

    def link(self, revision: str, name: str, digest: str) -> None:
        path = self.snapshot(revision) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            path.symlink_to(Path("..", "..", "blobs", digest))
        except OSError:  # Windows without developer mode, or a FAT disk
            self.blob(digest).replace(path)

    def mark_current(self, revision: str) -> None:
        """Call this last, so that a download cut short is never taken for a model."""
        (self.folder / "refs").mkdir(exist_ok=True)
        unfinished = self.folder / f"main.{os.getpid()}.tmp"
        unfinished.write_text(revision, encoding="ascii")
        unfinished.replace(self.folder / "refs" / "main")
        for digest in self.partial_digests():  # of a revision that the hub has since replaced
            with contextlib.suppress(Timeout), self.lock(digest):
                self.partial(digest).unlink(missing_ok=True)

    def bytes_on_disk(self) -> int:
        sizes = {}
        for path in self.folder.rglob("*"):
            with contextlib.suppress(OSError):  # a broken link, or a download that has just been renamed
                if path.is_file():
                    sizes[path.resolve()] = path.stat().st_size
        return sum(sizes.values())
