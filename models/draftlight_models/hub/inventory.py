"""This lists, checks and removes the models in the cache. None of it uses the network."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout
from huggingface_hub import DeleteCacheStrategy

from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder
from draftlight_models.readers.drafter import folder_reader

from .cache import CachedModel, cache_root, cached_names
from .catalog import MODELS, KnownPair
from .names import HubName, hub_name
from .sources import is_downloaded
from .variants import Variant, matching, variants_among

SHARED = "Other programs that use the Hugging Face cache will lose it too."


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    ready: bool
    is_gguf: bool = False


def stored_models() -> list[Stored]:
    """Leaves out what other tools keep there and Draftlight cannot run, except for GGUF files."""
    models = []
    for cached in map(CachedModel, cached_names()):
        variants = _stored_variants(cached)
        has_safetensors = any(cached.folder.glob("snapshots/*/*.safetensors"))
        # A check fetches a model's small files, which is not yet a download.
        has_begun = has_safetensors or set(cached.partial_digests()) - set(cached.partial_gguf_files())
        if has_begun and (cached.name in MODELS or _is_supported(cached)):
            whole = _measure(cached)
            models.append(replace(whole, size=whole.size - sum(each.size for each in variants.values())))
        models += variants.values()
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


def _measure(cached: CachedModel) -> Stored:
    return Stored(cached.name, cached.bytes_on_disk(), cached.complete_snapshot() is not None)


def _stored_variants(cached: CachedModel) -> dict[Variant, Stored]:
    sizes = {}
    for digest, name in cached.partial_gguf_files().items():
        with contextlib.suppress(OSError):  # its download has just ended
            sizes[name] = cached.partial(digest).stat().st_size
    for in_snapshot in cached.gguf_files().values():
        sizes |= in_snapshot
    complete = {variant.files for variant in cached.complete_variants()}
    return {
        each: Stored(str(HubName(cached.name, each.label)), each.size, each.files in complete, is_gguf=True)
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
    """Removes a whole repository, or one of its GGUF models if the name says which."""
    wanted = hub_name(stored(name).name)
    cached = CachedModel(wanted.repo)
    try:
        if wanted.variant:
            _remove_variant(cached, _stored_variant(cached, wanted.variant)[0])
        if not wanted.variant or not cached.holds_files():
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


def _remove_variant(cached: CachedModel, variant: Variant) -> None:
    for digest, name in cached.partial_gguf_files().items():
        if name in variant.files:
            with cached.lock(digest):
                cached.drop_partial(digest)
    paths = [
        snapshot / name
        for snapshot, names in cached.gguf_files().items()
        for name in variant.files
        if name in names
    ]
    digests = {path.readlink().name for path in paths if path.is_symlink()}
    for path in paths:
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
