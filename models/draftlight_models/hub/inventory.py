"""This lists, checks and removes the models in the cache. None of it uses the network."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout
from huggingface_hub import DeleteCacheStrategy

from draftlight_models.config.spec import read_spec
from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder
from draftlight_models.progress import Progress, Report

from .cache import CachedModel, cache_root, cached_names
from .catalog import MODELS, KnownPair
from .client import RemoteFile
from .sources import hub_id, is_downloaded
from .transfer import disk_errors, matches

SHARED = "Other programs that use the Hugging Face cache will lose it too."


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    ready: bool


def stored_models() -> list[Stored]:
    """Leaves out what other tools keep there and Draftlight cannot run."""
    cached = map(CachedModel, cached_names())
    return [_measure(model) for model in cached if model.name in MODELS or _is_supported(model)]


def stored(name: str) -> Stored:
    cached = CachedModel(hub_id(name))
    if not cached.folder.is_dir():
        raise DraftlightError(f"{cached.name} is not in the cache. 'draftlight models list' shows what is.")
    return _measure(cached)


def _measure(cached: CachedModel) -> Stored:
    return Stored(cached.name, cached.bytes_on_disk(), cached.complete_snapshot() is not None)


def bytes_to_download(pair: KnownPair) -> int:
    """Goes by the catalogue's figures. The result is 0 only if both models are ready."""
    return sum(
        max(model.download_bytes - CachedModel(model.name).bytes_on_disk(), 1)
        for model in pair
        if not is_downloaded(model.name)
    )


def drop_damaged_files(name: str, report: Report) -> list[str]:
    """A cached file links to a blob named by its hash. Where links are not possible, nothing is checked."""
    cached = CachedModel(name)
    damaged = []
    if not (folder := cached.complete_snapshot()):
        return []
    with disk_errors(name):
        for path in sorted(folder.iterdir()):
            if path.is_symlink() and path.is_file():
                file = RemoteFile(name, folder.name, path.name, path.stat().st_size, path.readlink().name)
                if not matches(path, file, lambda: report(Progress(f"Checking {name}"))):
                    damaged.append(path)
        if damaged:
            (cached.folder / "refs" / "main").unlink()
        for path in damaged:
            cached.blob(path.readlink().name).unlink(missing_ok=True)
            path.unlink()
    return [path.name for path in damaged]


def remove(name: str) -> None:
    cached = CachedModel(stored(name).name)
    nothing = frozenset[Path]()
    try:
        with contextlib.ExitStack() as locks:
            for digest in cached.partial_digests():
                locks.enter_context(cached.lock(digest))
            # The library's own removal also frees blobs that it keeps outside the model's folder.
            DeleteCacheStrategy(
                0, nothing, nothing, frozenset([cached.folder]), nothing, cache_dir=cache_root()
            ).execute()
        _drop_packed_weights()
    except Timeout:
        raise DraftlightError(f"{cached.name} is being downloaded. Cancel that first.") from None
    except OSError as error:
        raise DraftlightError(f"Cannot remove {error.filename}: {error.strerror}.") from error
    if cached.folder.exists():
        raise DraftlightError(f"Cannot remove {cached.folder}. Check its permissions.")


def _is_supported(cached: CachedModel) -> bool:
    for folder in cached.folder.glob("snapshots/*"):
        with contextlib.suppress(DraftlightError):
            read_spec(folder)
            return True
    return False


def _drop_packed_weights() -> None:
    folder = cache_folder() / "weights"
    if any(folder.glob("*.packed")):
        from draftlight_models.weights.packed_cache import orphans  # brings torch

        for path in list(orphans(folder)):
            path.unlink(missing_ok=True)
