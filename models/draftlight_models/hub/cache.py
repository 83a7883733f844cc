"""This knows the layout of the Hugging Face cache, which other tools share."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from huggingface_hub import constants

from draftlight_models.errors import DraftlightError
from draftlight_models.files import weight_files
from draftlight_models.readers.folder import holds_drafter
from draftlight_models.text.template import has_template

from .variants import Variant, variants_among

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
PARTIAL_SUFFIX = ".draftlight.incomplete"
NAME_SUFFIX = ".name.incomplete"  # beside a partial GGUF file, says which file it is


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def free_disk_bytes() -> int:
    root = cache_root().absolute()
    return shutil.disk_usage(next(filter(os.path.exists, (root, *root.parents)))).free


def cached_names() -> list[str]:
    folders = cache_root().glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


def bytes_in(paths: Iterable[Path]) -> int:
    """Counts a file once, however many links lead to it."""
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):  # a broken link, or a download that has just been renamed
            if path.is_file():
                sizes[path.resolve()] = path.stat().st_size
    return sum(sizes.values())


def _has_weights(snapshot: Path) -> bool:
    """Says whether it has all that a draft needs: a config, a tokenizer and every file of weights."""
    with contextlib.suppress(OSError, DraftlightError):
        has_tokenizer = any((snapshot / name).is_file() for name in TOKENIZER_FILES)
        names = ("config.json", *weight_files(snapshot))
        return (has_tokenizer or holds_drafter(snapshot)) and all(
            (snapshot / name).is_file() for name in names
        )
    return False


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

    def name_partial(self, digest: str, name: str) -> None:
        if name.lower().endswith(".gguf"):
            self.blob(digest + NAME_SUFFIX).write_text(name, encoding="utf-8")

    def partial_gguf_files(self) -> dict[str, str]:
        """Gives the name of each GGUF file whose download has begun, by its digest."""
        names = {}
        for digest in self.partial_digests():
            with contextlib.suppress(OSError, ValueError):
                names[digest] = self.blob(digest + NAME_SUFFIX).read_text(encoding="utf-8")
        return names

    def drop_partial(self, digest: str) -> None:
        self.partial(digest).unlink(missing_ok=True)
        self.blob(digest + NAME_SUFFIX).unlink(missing_ok=True)

    def lock(self, digest: str) -> BaseFileLock:
        """Returns the lock that huggingface-hub takes for the same file."""
        path = cache_root() / ".locks" / self.folder.name / f"{digest}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path, timeout=0)

    def snapshots(self) -> list[Path]:
        """Gives the current revision first, then the others from the newest, but not other branches."""
        refs = {}
        for path in self.folder.glob("refs/**/*"):
            with contextlib.suppress(OSError, ValueError):
                refs[path.relative_to(self.folder).as_posix()] = path.read_text(encoding="ascii").strip()
        current = refs.get("refs/main")
        elsewhere = set(refs.values()) - {current}
        with contextlib.suppress(OSError):  # another process is removing them
            folders = [each for each in self.folder.glob("snapshots/*/") if each.name not in elsewhere]
            return sorted(folders, key=lambda each: (each.name != current, -each.stat().st_mtime))
        return []

    def complete_snapshot(self) -> Path | None:
        """Another tool may have fetched only some files, of the revision that we have or of a newer one."""
        return next(
            (each for each in self.snapshots() if _has_weights(each) and not self.lacking(each)), None
        )

    def snapshot_with_weights(self) -> Path | None:
        """Gives a complete snapshot, or else one that lacks only small files."""
        return self.complete_snapshot() or next(filter(_has_weights, self.snapshots()), None)

    def lacking(self, snapshot: Path) -> list[str]:
        """Names the files that a chat needs, which are absent here and which the hub may have."""
        if holds_drafter(snapshot):
            return []
        wanted = ["tokenizer_config.json"]
        with contextlib.suppress(DraftlightError):  # reading the model will name the damaged file
            wanted += [] if has_template(snapshot) else ["chat_template.jinja"]
        places = (snapshot, self._absent_files(snapshot.name))
        return [name for name in wanted if not any((place / name).is_file() for place in places)]

    def mark_absent(self, revision: str, names: Iterable[str]) -> None:
        """Notes that the hub has no such files, in the way that huggingface-hub does."""
        folder = self._absent_files(revision)
        for name in names:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()

    def _absent_files(self, revision: str) -> Path:
        return self.folder / ".no_exist" / revision

    def gguf_files(self) -> dict[Path, dict[str, int]]:
        """Gives the size of each GGUF file by its name, for each snapshot from the oldest to the newest."""
        found = {}
        with contextlib.suppress(OSError):
            for snapshot in sorted(self.folder.glob("snapshots/*"), key=lambda each: each.stat().st_mtime):
                files = [path for path in snapshot.rglob("*") if path.suffix.lower() == ".gguf"]
                found[snapshot] = {
                    path.relative_to(snapshot).as_posix(): path.stat().st_size
                    for path in files
                    if path.is_file()
                }
        return found

    def complete_variants(self) -> dict[Variant, Path]:
        """Gives the GGUF models that have all of their parts, each with the newest snapshot that has them."""
        snapshots = self.gguf_files()
        every_file = {name: size for sizes in snapshots.values() for name, size in sizes.items()}
        return {
            variant: snapshot
            for variant in variants_among(every_file)
            for snapshot, sizes in snapshots.items()
            if sizes.keys() >= set(variant.files)
        }

    def link(self, revision: str, name: str, digest: str) -> None:
        path = self.snapshot(revision) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Windows without developer mode, or a FAT disk
            path.symlink_to(os.path.relpath(self.blob(digest), path.parent))
        if not path.is_file():  # also where a link is reported as made, but is not there or not followed
            self.blob(digest).replace(path)

    def mark_current(self, revision: str) -> None:
        """Call this last, since other tools take the current revision for a whole one."""
        (self.folder / "refs").mkdir(exist_ok=True)
        unfinished = self.folder / f"main.{os.getpid()}.tmp"
        unfinished.write_text(revision, encoding="ascii")
        unfinished.replace(self.folder / "refs" / "main")
        # These are of a revision that the hub has since replaced, unless they are other GGUF files.
        done = self.gguf_files().get(self.snapshot(revision), {})
        others = {digest for digest, name in self.partial_gguf_files().items() if name not in done}
        for digest in set(self.partial_digests()) - others:
            with contextlib.suppress(Timeout), self.lock(digest):
                self.drop_partial(digest)

    def holds_files(self) -> bool:
        return bool(self.partial_digests()) or any(map(Path.is_file, self.folder.glob("snapshots/**/*")))
