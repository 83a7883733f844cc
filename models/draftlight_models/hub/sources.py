"""This resolves a hub id, a hub URL or a folder to files on disk."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from huggingface_hub import constants

from draftlight_models.errors import DraftlightError
from draftlight_models.files import weight_files
from draftlight_models.progress import Progress, Report

from .cache import CachedModel
from .client import RemoteFile, list_files
from .transfer import disk_errors, download, models_of

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# Of each of these, only the first that the hub has is needed.
ALTERNATIVES = (("tokenizer.json", "tokenizer.model"), ("model.safetensors", "model.safetensors.index.json"))
HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
ONLY_SAFETENSORS = "Draftlight reads safetensors weights, not GGUF or pickles."


@dataclass(frozen=True)
class ModelSource:
    """This model's small files are on disk, so it can be checked before its weights download."""

    name: str
    folder: Path
    on_hub: Mapping[str, RemoteFile] = field(default_factory=dict)  # empty if the hub was not asked

    def missing_weights(self) -> list[RemoteFile]:
        names = [name for name in weight_files(self.folder) if not (self.folder / name).is_file()]
        for name in names:
            if name not in self.on_hub:
                raise DraftlightError(f"{self.name} has no {name}. {ONLY_SAFETENSORS}")
        return [self.on_hub[name] for name in names]


def own_folder(name: str) -> Path | None:
    path = _existing_path(name)
    return path if path and path.is_dir() else None


def _existing_path(name: str) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # too long, an unknown ~user, a null byte
        if name and (path := Path(name).expanduser()).exists():
            return path
    return None


def hub_id(name: str) -> str:
    """Takes the address of a model's page too, or of one of its files."""
    if "://" in name or name.startswith("huggingface.co/"):
        name = _id_in_url(name)
    if not HUB_ID.fullmatch(name):
        raise DraftlightError(f"{name!r} is neither a folder nor a hub id such as owner/model.")
    return name


def locate(name: str, report: Report) -> ModelSource:
    if folder := own_folder(name):
        return ModelSource(name, folder)
    if _existing_path(name):
        raise DraftlightError(f"{name} is a file. Give the folder with config.json. {ONLY_SAFETENSORS}")
    cached = CachedModel(hub_id(name))
    if folder := cached.complete_snapshot():  # first, so that a downloaded model starts without the network
        return ModelSource(cached.name, folder)
    looking = Progress(f"Looking up {cached.name}")
    files = list_files(cached.name, lambda: report(looking))
    if "config.json" not in files:
        raise DraftlightError(f"{cached.name} has no config.json. {ONLY_SAFETENSORS}")
    wanted = [*SMALL_FILES, *(next(filter(files.__contains__, names), "") for names in ALTERNATIVES)]
    small = [files[each] for each in wanted if each in files and not each.endswith(".safetensors")]
    download(small, looking.label, report, in_bytes=False)
    return ModelSource(cached.name, cached.snapshot(files["config.json"].revision), files)


def is_downloaded(name: str) -> bool:
    """The user's own folder counts as downloaded too."""
    return bool(own_folder(name) or (HUB_ID.fullmatch(name) and CachedModel(name).complete_snapshot()))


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
                with disk_errors(source.name):
                    CachedModel(source.name).mark_current(source.folder.name)


def _id_in_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
        known = parts.hostname in ("huggingface.co", urlsplit(constants.ENDPOINT).hostname)
    except ValueError:
        known = False
    if not known:
        raise DraftlightError("That address is not on huggingface.co. For a mirror, set HF_ENDPOINT.")
    match parts.path.strip("/").split("/"):
        case ["datasets" | "spaces" | "collections", *_] | [_]:
            raise DraftlightError(f"{parts.path or '/'} on the hub is not a model's page.")
        case [owner, model, "tree" | "blob" | "resolve" | "commit", revision, *_] if revision != "main":
            raise DraftlightError(
                f"Only the main branch of {owner}/{model} can be downloaded here. "
                f"Fetch {revision} with another tool, and give its folder."
            )
        case segments:
            return "/".join(segments[:2])
