"""This resolves a model's name to its files: on disk, in Ollama's library, or on the hub."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from draftlight_models.errors import Cancelled, DraftlightError, HubUnreachable
from draftlight_models.files import read_json, weight_files
from draftlight_models.progress import Report
from draftlight_models.readers.folder import PROCESSOR_FILES, folder_reader
from draftlight_models.readers.gguf.parts import Part, part_on_disk, parts_on_disk
from draftlight_models.readers.gguf.reader import GgufReader
from draftlight_models.readers.interface import ModelReader

from . import ollama
from .cache import CachedModel
from .client import RemoteFile, Tick, list_files, ticker
from .names import HubName, hub_name
from .transfer import disk_errors, download, models_of, rest_of
from .variants import (
    SeveralVariants,
    Variant,
    closest,
    matching,
    no_such_variant,
    projectors_for,
    type_in_name,
    variants_among,
    variants_in,
)

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *PROCESSOR_FILES,
)
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
ALTERNATIVES = (("tokenizer.json", "tokenizer.model"), SAFETENSORS)  # only the first that the hub has counts
ADAPTER_CONFIG = "adapter_config.json"
KNOWN_FORMATS = "Draftlight reads safetensors and GGUF weights, not pickles."


@dataclass(frozen=True)
class ModelSource:
    """All but this model's weights can be read, so it can be checked before they download."""

    name: str
    folder: Path
    reader: ModelReader
    on_hub: Mapping[str, RemoteFile] = field(default_factory=dict)  # empty if the hub was not asked
    gguf_files: tuple[str, ...] = ()  # within the folder; none for safetensors
    projector: str = ""  # the file of a GGUF model's vision tower, if that may have to be downloaded

    @property
    def path(self) -> Path:
        return self.folder / self.gguf_files[0] if self.gguf_files else self.folder

    def lasting_name(self) -> str:
        """Names the model for a later start, which may be from another working folder."""
        if not own_path(self.name):
            return self.name
        return str(self.folder.resolve().joinpath(*self.gguf_files[:1]))

    def missing_weights(self) -> list[RemoteFile]:
        # The projector comes first, since a model whose own files are whole counts as downloaded.
        names = [*filter(None, [self.projector]), *(self.gguf_files or weight_files(self.folder))]
        missing = [name for name in names if not (self.folder / name).is_file()]
        for name in missing:
            if name not in self.on_hub:
                raise DraftlightError(f"{self.name} has no {name}. {KNOWN_FORMATS}")
        return [self.on_hub[name] for name in missing]


def own_path(name: str) -> Path | None:
    """Gives the file or folder of this name, if there is one."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # too long, an unknown ~user, a null byte
        if name and (path := Path(name).expanduser()).exists():
            return path
    return None


def own_folder(name: str) -> Path | None:
    path = own_path(name)
    return path if path and path.is_dir() else None


def locate(name: str, report: Report, ask_hub: bool = False) -> ModelSource:
    """With `ask_hub`, a snapshot in the cache is not taken to be whole."""
    if path := own_path(name):
        return _in_folder(name, path) if path.is_dir() else _in_file(name, path)
    if name.startswith(ollama.PREFIX):
        return _in_ollama(ollama.find_ollama_model(name))
    wanted = hub_name(name)
    cached = CachedModel(wanted.repo)
    # The cache comes first, so that a downloaded model starts without the network.
    if not wanted.variant and not ask_hub and (folder := cached.snapshot_with_weights()):
        return _in_snapshot(cached, folder, report)
    on_disk = cached.complete_variants()
    found = matching(list(on_disk), wanted.variant)
    if len(found) == 1 and wanted.variant and not ask_hub:
        return _in_cache(cached, found[0], on_disk[found[0]])
    try:
        return _on_hub(cached, wanted.variant, report, fetches_projector=ask_hub)
    except HubUnreachable:
        # Only the hub can say whether there is a closer match than the one on disk.
        if not (found := closest(list(on_disk), wanted.variant)):
            raise
        variant = _the_one(cached.name, found)
        return _in_cache(cached, variant, on_disk[variant])


def is_downloaded(name: str) -> bool:
    """The user's own files count as downloaded too, and so do Ollama's."""
    if own_path(name):
        return True
    try:
        if name.startswith(ollama.PREFIX):
            return bool(ollama.find_ollama_model(name).parts())
        wanted = hub_name(name)
    except DraftlightError:
        return False
    cached = CachedModel(wanted.repo)
    if not wanted.variant:  # a GGUF file here does not count, since the hub may have safetensors too
        return cached.snapshot_with_weights() is not None
    return bool(closest(list(cached.complete_variants()), wanted.variant))


def is_in_cache(name: str) -> bool:
    return not own_path(name) and not name.startswith(ollama.PREFIX) and is_downloaded(name)


def missing_weights(sources: Sequence[ModelSource]) -> list[RemoteFile]:
    return list(dict.fromkeys(file for source in sources for file in source.missing_weights()))


def fetch_weights(sources: Sequence[ModelSource], report: Report) -> None:
    """Makes one download of all, so that a disk with room for only some is refused before the first byte."""
    missing = missing_weights(sources)
    try:
        download(missing, f"Downloading {models_of(missing)}", report)
    finally:
        for source in sources:
            if source.on_hub and not source.missing_weights():
                cached = CachedModel(hub_name(source.name).repo)
                # A GGUF file is whole in any revision. It must not hide older safetensors from other tools.
                if not (source.gguf_files and cached.snapshot_with_weights()):
                    with disk_errors(source.name):
                        cached.mark_current(source.folder.name)


def _in_folder(name: str, folder: Path) -> ModelSource:
    has_safetensors = any(os.path.lexists(folder / each) for each in SAFETENSORS)
    variants = [] if has_safetensors and os.path.lexists(folder / "config.json") else variants_in(folder)
    variants = matching(variants, None) or variants
    if not variants:
        if not has_safetensors and (folder / ADAPTER_CONFIG).is_file():
            raise _only_an_adapter(name, folder)
        _refuse_folder_without_model(name, folder)
        return ModelSource(name, folder, folder_reader(folder))
    if variants[1:]:
        raise SeveralVariants(name, {str(Path(name, each.files[0])): each for each in variants})
    return _from_parts(name, parts_on_disk(folder / variants[0].files[0]))


def _refuse_folder_without_model(name: str, folder: Path) -> None:
    """A folder with any kind of config is left to its reader, which can say more."""
    if any(folder.glob("*config.json")):
        return
    inner = chain(
        folder.glob("*/config.json"), folder.glob("snapshots/*/config.json"), folder.glob("*/*.gguf")
    )
    found = next(inner, None)
    advice = f"There is one in {found.parent}." if found else KNOWN_FORMATS
    raise DraftlightError(f"{name} holds no model: it has no config.json and no GGUF model. {advice}")


def _only_an_adapter(name: str, folder: Path | None = None) -> DraftlightError:
    base = folder and read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    return DraftlightError(
        f"{name} is a LoRA adapter, not a whole model. Merge it into {base or 'its base model'} "
        "with PEFT's merge_and_unload(), save the result with its tokenizer, and give that folder."
    )


def _in_file(name: str, path: Path) -> ModelSource:
    """A GGUF file may have any name, as Ollama's have."""
    if path.suffix in (".json", ".safetensors", ".pt", ".pth"):
        raise DraftlightError(f"{name} is a file. Give the folder with config.json. {KNOWN_FORMATS}")
    return _from_parts(name, parts_on_disk(path))


def _from_parts(name: str, parts: Sequence[Part]) -> ModelSource:
    files = tuple(part.path.name for part in parts)
    reader = GgufReader(parts, projectors=_projectors_beside(parts[0].path))
    return ModelSource(name, parts[0].path.parent, reader, gguf_files=files)


def _projectors_beside(model: Path) -> list[Part]:
    """A split model may lie in a folder named after its type, with its projector above."""
    folder = model.parent
    for place in [folder, folder.parent][: 1 + (type_in_name(folder.name) == folder.name.upper())]:
        with contextlib.suppress(OSError, DraftlightError):
            if names := projectors_for(model.name, [path.name for path in place.iterdir() if path.is_file()]):
                return [part_on_disk(place / name) for name in names]
    return []


def _in_ollama(model: ollama.OllamaModel) -> ModelSource:
    parts = model.parts()
    reader = GgufReader(parts, model.modelfile(), model.projectors())
    files = tuple(part.path.name for part in parts)
    return ModelSource(model.name, parts[0].path.parent, reader, gguf_files=files)


def _in_snapshot(cached: CachedModel, folder: Path, report: Report) -> ModelSource:
    """Fetches any small files that it lacks. If that fails, the model can still be a draft."""
    if not (lacking := cached.lacking(folder)):
        return ModelSource(cached.name, folder, folder_reader(folder))
    try:
        return _on_hub(cached, None, report, folder.name)
    except Cancelled:
        raise
    except DraftlightError as error:
        problem = f"The cached copy of {cached.name} has no {lacking[0]}, and fetching it failed: {error}"
        return ModelSource(cached.name, folder, folder_reader(folder, problem))


def _in_cache(cached: CachedModel, variant: Variant, snapshot: Path) -> ModelSource:
    parts = [part_on_disk(snapshot / file) for file in variant.files]
    reader = GgufReader(parts, projectors=_projectors_beside(parts[0].path))
    name = str(HubName(cached.name, variant.label))
    return ModelSource(name, snapshot, reader, gguf_files=variant.files)


def _on_hub(
    cached: CachedModel,
    wanted: str | None,
    report: Report,
    revision: str = "main",
    fetches_projector: bool = False,
) -> ModelSource:
    """With `fetches_projector`, a GGUF model that is on disk without its projector counts as unfinished."""
    label = f"Looking up {cached.name}"
    tick = ticker(label, report)
    files = list_files(cached.name, tick, revision, respell=not cached.folder.exists())
    cached = CachedModel(next((file.model for file in files.values()), cached.name))
    variants = variants_among({name: file.size for name, file in files.items()})
    has_safetensors = "config.json" in files and any(each in files for each in SAFETENSORS)
    if wanted and not closest(variants, wanted):
        raise no_such_variant(cached.name, wanted, variants)
    if wanted or (variants and not has_safetensors):
        variant = _the_one(cached.name, closest(variants, wanted) or variants)
        # The same file may be on disk under an older revision.
        for each, snapshot in cached.complete_variants().items():
            projectors = projectors_for(variant.files[0], files)
            can_see = any((snapshot / name).is_file() for name in projectors)
            if each.files == variant.files and (can_see or not (projectors and fetches_projector)):
                return _in_cache(cached, variant, snapshot)
        return _variant_on_hub(cached, variant, files, tick)

    if ADAPTER_CONFIG in files and not has_safetensors:
        raise _only_an_adapter(cached.name)
    if "config.json" not in files:
        raise DraftlightError(f"{cached.name} has no config.json and no GGUF model. {KNOWN_FORMATS}")
    names = [*SMALL_FILES, *(next(filter(files.__contains__, each), "") for each in ALTERNATIVES)]
    small = [files[each] for each in names if each in files and not each.endswith(".safetensors")]
    download(small, label, report, in_bytes=False)
    folder = cached.snapshot(files["config.json"].revision)
    with disk_errors(cached.name):
        cached.mark_absent(folder.name, set(SMALL_FILES) - files.keys())
    return ModelSource(cached.name, folder, folder_reader(folder), files)


def _variant_on_hub(
    cached: CachedModel, variant: Variant, files: Mapping[str, RemoteFile], tick: Tick
) -> ModelSource:
    """Reads the headers straight from the hub, so that checking a file leaves nothing on disk."""
    if absent := [name for name in variant.files if name not in files]:
        raise DraftlightError(f"{cached.name} lacks {absent[0]}, which is one part of its {variant.label}.")
    folder = cached.snapshot(files[variant.files[0]].revision)

    def part(name: str) -> Part:
        chunks_from = partial(rest_of, files[name], tick=tick)
        return Part(f"{name} of {cached.name}", folder / name, files[name].size, chunks_from)

    projectors = {name: part(name) for name in projectors_for(variant.files[0], files)[:1]}
    reader = GgufReader(list(map(part, variant.files)), projectors=list(projectors.values()))
    name = str(HubName(cached.name, variant.label))
    return ModelSource(
        name, folder, reader, files, variant.files, next(iter(projectors)) if reader.projector else ""
    )


def _the_one(repo: str, variants: Sequence[Variant]) -> Variant:
    if variants[1:]:
        raise SeveralVariants(repo, {str(HubName(repo, each.label)): each for each in variants})
    return variants[0]
