"""library.json remembers the user's own folders of models, and the models that were loaded by their paths."""

import contextlib
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json, write_json
from draftlight_models.folders import data_folder

from .identity import cached_as, lasting_name
from .lm_studio import model_folders, models_in
from .sources import own_path

VERSION = 1
MOST_FILES = 200  # the latest

_writing = threading.Lock()


class OwnModels(NamedTuple):
    """A path stays while its drive is unplugged."""

    folders: list[str]
    files: list[str]


def own_models() -> OwnModels:
    """A file that cannot be read is reported when something is added to it."""
    with contextlib.suppress(DraftlightError):
        return _read()
    return OwnModels([], [])


def remember_folders(names: Iterable[str]) -> None:
    for name in names:
        if not (name and (folder := own_path(name)) and folder.is_dir()):
            raise DraftlightError(f"--model-folder needs a folder, and {name!r} is none.")
        with _writing:
            folders, files = _read()
            _write(list(dict.fromkeys([*folders, str(folder.resolve())])), files)


def remember_loaded(names: Iterable[str]) -> None:
    paths = [lasting_name(name) for name in names if own_path(name) and not cached_as(name)]
    if not paths:
        return
    with _writing:
        folders, files = _read()
        listed = {
            str(path) for folder in (*model_folders(), *map(Path, folders)) for path in models_in(folder)
        }
        if new := [path for path in paths if path not in listed]:
            _write(folders, list(dict.fromkeys([*new, *files]))[:MOST_FILES])


def forget_path(name: str) -> None:
    """It deletes nothing."""
    path = Path(name).expanduser()
    spellings = {str(path.resolve()), str(path.parent.resolve() / path.name)}
    with _writing:
        own = _read()
        if spellings.isdisjoint([*own.folders, *own.files]):
            known = ", ".join(own.folders) or "none"
            raise DraftlightError(f"{name} is neither a model that was loaded nor a model folder ({known}).")
        _write(*([each for each in paths if each not in spellings] for paths in own))


def _file() -> Path:
    return data_folder() / "library.json"


def _read() -> OwnModels:
    match read_json(_file()) if os.path.lexists(_file()) else None:
        case None:
            return OwnModels([], [])
        case {"version": 1, "folders": list(folders), "files": list(files)} if all(
            isinstance(path, str) for path in folders + files
        ):
            return OwnModels(folders, files)
    raise DraftlightError(f"{_file()} is damaged, or from a newer Draftlight. Mend or delete it.")


def _write(folders: list[str], files: list[str]) -> None:
    write_json(_file(), {"version": VERSION, "folders": folders, "files": files})
