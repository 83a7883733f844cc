"""This finds the models in LM Studio's folders, or in any like them. It only ever reads their files."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json, read_text

from .variants import variants_in

DEEPEST = 3  # folders: a publisher, a repository, and in it one for each type of a split model


def model_folders() -> list[Path]:
    """LM Studio's home can be moved, and so can the models within it."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(DraftlightError):
        homes.insert(0, Path(read_text(Path.home() / ".lmstudio-home-pointer").strip().strip('"')))
    folders = []
    for home in filter(os.path.isabs, homes):
        with contextlib.suppress(DraftlightError, ValueError):
            folders.append(str(read_json(home / "settings.json").get("downloadsFolder")))
        folders.append(str(home / "models"))
    present = filter(os.path.isdir, filter(os.path.isabs, folders))
    return list(dict.fromkeys(Path(folder).resolve() for folder in present))


def models_in(folder: Path, depth: int = DEEPEST) -> Iterator[Path]:
    """Gives each GGUF model's first file, and each folder with a config.json, as MLX models have."""
    with contextlib.suppress(OSError, DraftlightError):  # a folder that cannot be read
        files = [variant.files[0] for variant in variants_in(folder)]
        yield from (folder / name for name in sorted(files))
        if not files and (folder / "config.json").is_file():
            yield folder
        for inner in sorted(folder.iterdir()) if depth else ():
            if not inner.name.startswith(".") and inner.is_dir():
                yield from models_in(inner, depth - 1)
