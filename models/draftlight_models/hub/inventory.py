"""This lists, checks and removes the models in the cache. None of it uses the network."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout
from huggingface_hub import DeleteCacheStrategy

from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder
from draftlight_models.readers.folder import folder_reader

from .cache import CachedModel, bytes_in, cache_root, cached_names
from .catalog import MODELS, KnownPair
from .names import HubName, hub_name
from .sources import is_downloaded
from .variants import Variant, is_projector, matching, variants_among

SHARED = "Other programs that use the Hugging Face cache will lose it too."


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    ready: bool


class _Files(NamedTuple):
    """These are one model's files, in a repository that may hold others."""

    paths: list[Path]  # in any of its snapshots
    partial_digests: list[str]


def stored_models() -> list[Stored]:
    """Leaves out what other tools keep there and Draftlight cannot run, except for GGUF files."""
    models = []
    for cached in map(CachedModel, cached_names()):
        if _has_safetensors(cached) and (cached.name in MODELS or _is_supported(cached)):
            models.append(_measure(cached))
        models += _stored_variants(cached).values()
    return models


def stored(name: str) -> Stored:
    wanted = hub_name(name)
    cached = CachedModel(wanted.repo)
    if wanted.variant:
        return _stored_variant(cached, wanted.variant)[1]
    if not cached.folder.is_dir():
        raise _not_cached(cached.name)
    return _measure(cached)


def _not_cached(name: str) -> DraftlightError:
    return DraftlightError(f"{name} is not in the cache. 'draftlight models list' shows what is.")


def _has_safetensors(cached: CachedModel) -> bool:
    """A check fetches a model's small files, which is not yet a download."""
    has_begun = set(cached.partial_digests()) - set(cached.partial_gguf_files())
    return bool(has_begun) or any(cached.folder.glob("snapshots/*/*.safetensors"))


def _files_of(cached: CachedModel, variant: Variant | None) -> _Files | None:
    """With no variant, it means the safetensors model. None stands for the whole repository."""
    partial = cached.partial_gguf_files()
    in_snapshots = [snapshot / name for snapshot, names in cached.gguf_files().items() for name in names]
    if variant:
        # The projectors go with the last model that could use them.
        present = {*partial.values(), *(name for names in cached.gguf_files().values() for name in names)}
        is_last = (
            len(matching(variants_among(dict.fromkeys(present, 0)), None)) == 1 and not variant.is_drafter
        )
        own = [*variant.files, *(filter(is_projector, present) if is_last else ())]
        paths = {snapshot / name for snapshot in cached.folder.glob("snapshots/*") for name in own}
        digests = [digest for digest, name in partial.items() if name in own]
        return _Files([path for path in in_snapshots if path in paths], digests)
    if not (_has_safetensors(cached) and (in_snapshots or partial)):
        return None
    others = [
        path for path in cached.folder.glob("snapshots/**/*") if path.is_file() and path not in in_snapshots
    ]
    return _Files(others, [digest for digest in cached.partial_digests() if digest not in partial])


def _size_of(cached: CachedModel, variant: Variant | None) -> int:
    files = _files_of(cached, variant)
    if files is None:
        return bytes_in(cached.folder.rglob("*"))
    return bytes_in([*files.paths, *map(cached.partial, files.partial_digests)])


def _measure(cached: CachedModel) -> Stored:
    return Stored(cached.name, _size_of(cached, None), cached.complete_snapshot() is not None)


def _stored_variants(cached: CachedModel) -> dict[Variant, Stored]:
    sizes = dict.fromkeys(cached.partial_gguf_files().values(), 0)
    for in_snapshot in cached.gguf_files().values():
        sizes |= in_snapshot
    complete = {variant.files for variant in cached.complete_variants()}
    return {
        each: Stored(str(HubName(cached.name, each.label)), _size_of(cached, each), each.files in complete)
        for each in variants_among(sizes)
    }


def _stored_variant(cached: CachedModel, wanted: str) -> tuple[Variant, Stored]:
    variants = _stored_variants(cached)
    found = matching(list(variants), wanted)
    if len(found) != 1:
        raise _not_cached(f"{cached.name}:{wanted}")
    return found[0], variants[found[0]]


def bytes_to_download(pair: KnownPair) -> int:
    """Goes by the catalogue's figures. The result is 0 only if both models are ready."""
    return sum(
        max(model.download_bytes - _bytes_held(model.name), 1)
        for model in pair.models
        if not is_downloaded(model.name)
    )


def _bytes_held(name: str) -> int:
    try:
        return stored(name).size
    except DraftlightError:
        return 0


def remove(name: str) -> None:
    """Removes the files whose size `stored` gives."""
    wanted = hub_name(stored(name).name)
    cached = CachedModel(wanted.repo)
    try:
        files = _files_of(cached, _stored_variant(cached, wanted.variant)[0] if wanted.variant else None)
        if files is not None:
            _remove_files(cached, files)
        if files is None or not cached.holds_files():
            _remove_repository(cached)
        _drop_packed_weights()
    except Timeout:
        raise DraftlightError(f"{wanted} is being downloaded. Cancel that first.") from None
    except OSError as error:
        raise DraftlightError(f"Cannot remove {error.filename}: {error.strerror}.") from error


def _remove_repository(cached: CachedModel) -> None:
    with contextlib.ExitStack() as locks:
        for digest in cached.partial_digests():
            locks.enter_context(cached.lock(digest))
        _delete(repos=[cached.folder])
    if cached.folder.exists():
        raise DraftlightError(f"Cannot remove {cached.folder}. Check its permissions.")


def _remove_files(cached: CachedModel, files: _Files) -> None:
    for digest in files.partial_digests:
        with cached.lock(digest):
            cached.drop_partial(digest)
    digests = {path.readlink().name for path in files.paths if path.is_symlink()}
    for path in files.paths:
        path.unlink()
    # A file of another name can have the same content.
    digests -= {path.readlink().name for path in cached.folder.glob("snapshots/**/*") if path.is_symlink()}
    _delete(blobs=[cached.blob(digest) for digest in digests])


def _delete(blobs: Sequence[Path] = (), repos: Sequence[Path] = ()) -> None:
    """The library's own removal also frees blobs that it keeps outside the model's folder."""
    nothing = frozenset[Path]()
    DeleteCacheStrategy(
        0, frozenset(blobs), nothing, frozenset(repos), nothing, cache_dir=cache_root()
    ).execute()


def _is_supported(cached: CachedModel) -> bool:
    for folder in cached.folder.glob("snapshots/*"):
        with contextlib.suppress(DraftlightError):
            folder_reader(folder).spec()
            return True
    return False


def _drop_packed_weights() -> None:
    folder = cache_folder() / "weights"
    if any(folder.glob("*.packed")):
        from draftlight_models.weights.packed_cache import orphans  # brings torch

        for path in list(orphans(folder)):
            path.unlink(missing_ok=True)
