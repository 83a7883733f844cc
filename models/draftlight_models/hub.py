"""A hub id or a folder to files on disk."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from .errors import DraftlightError
from .files import weight_files
from .progress import Progress, Report

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    *TOKENIZER_FILES,
]
REPORT_EVERY_S = 0.1


@dataclass(frozen=True)
class ModelSource:
    """A model whose small files are on disk, so that it can be checked before its weights download."""

    name: str
    folder: Path
    revision: str | None = None  # None for the user's own folder

    def missing_weights(self) -> list[str]:
        return [name for name in weight_files(self.folder) if not (self.folder / name).is_file()]


def locate(name: str, report: Report) -> ModelSource:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return ModelSource(name, folder)
    if folder.is_file():
        raise DraftlightError(f"{name} is a file. Give the folder with config.json and safetensors weights.")
    with _explained(name):
        if cached := _complete_in_cache(name):
            return cached
        report(Progress(f"Looking up {name}"))
        quiet = _reporting_bar(lambda progress: None, name, 0, 0)
        folder = Path(hub.snapshot_download(name, allow_patterns=SMALL_FILES, tqdm_class=quiet))
    if not (folder / "config.json").exists():
        raise DraftlightError(f"{name} has no config.json. Draftlight reads safetensors models, not GGUF.")
    return ModelSource(name, folder, folder.name)


def is_downloaded(name: str) -> bool:
    return _complete_in_cache(name) is not None


def fetch_weights(source: ModelSource, report: Report) -> None:
    missing = source.missing_weights()
    if missing and source.revision is None:
        raise _no_weights(source.name, missing[0])
    with _explained(source.name):
        sizes = {name: _size_on_hub(source, name) for name in missing}
        done = 0
        for name, size in sizes.items():
            bar = _reporting_bar(report, f"Downloading {source.name}", done, sum(sizes.values()))
            hub.hf_hub_download(source.name, name, revision=source.revision, tqdm_class=bar)
            done += size


def _complete_in_cache(name: str) -> ModelSource | None:
    """Looked for first, so that a downloaded model starts without the network."""
    config = hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    source = ModelSource(name, folder, folder.name)
    has_tokenizer = any((folder / file).exists() for file in TOKENIZER_FILES)
    return source if has_tokenizer and not source.missing_weights() else None


def _size_on_hub(source: ModelSource, name: str) -> int:
    try:
        return hub.get_hf_file_metadata(hub.hf_hub_url(source.name, name, revision=source.revision)).size or 0
    except hub_errors.RemoteEntryNotFoundError as error:
        raise _no_weights(source.name, name) from error


def _no_weights(model: str, file: str) -> DraftlightError:
    return DraftlightError(
        f"{model} has no {file}. Draftlight reads safetensors weights, not GGUF or pickles."
    )


def _reporting_bar(report: Report, label: str, before: int, total: int) -> Any:
    """huggingface-hub tells of progress only through a tqdm class."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})
            self.reported_at = 0.0

        def display(self, *args: Any, **options: Any) -> None:
            """Draws nothing."""

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.n == self.total or time.monotonic() - self.reported_at > REPORT_EVERY_S:
                self.reported_at = time.monotonic()
                report(Progress(label, before + int(self.n), total, in_bytes=True))

    return Bar


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except DraftlightError:
        raise
    except hub_errors.HFValidationError as error:
        raise DraftlightError(f"{name!r} is neither a folder nor a hub id such as owner/model.") from error
    except hub_errors.GatedRepoError as error:
        raise DraftlightError(f"{name} is gated. Accept its terms on the hub, then set HF_TOKEN.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise DraftlightError(
            f"{name} is not a folder here or a model on the hub. "
            "Check the spelling, or set HF_TOKEN if it is private."
        ) from error
    except (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled) as error:
        raise DraftlightError(
            f"{name} is not downloaded yet, and the hub did not deliver it. "
            "Check the name and the connection."
        ) from error
    except Exception as error:  # a full disk, a dropped connection: the HTTP stack's classes share no base
        raise DraftlightError(f"Downloading {name} failed: {error}") from error
