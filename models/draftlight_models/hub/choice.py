"""What is chosen in the Models panel is saved in model.json for the next start."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json, write_json
from draftlight_models.folders import data_folder

VERSION = 1  # every field but the model and the draft was added later, and may be absent

_writing = threading.Lock()


class PairChoice(NamedTuple):
    model: str
    draft: str | None = None  # None drafts by context lookup

    def names(self) -> list[str]:
        return [self.model, self.draft] if self.draft else [self.model]


class RunSettings(NamedTuple):
    """These are the options of a load that the page can change. They hold for every pair."""

    device: str = "auto"
    quant: str = "auto"
    context: int | None = None

    def given(self) -> dict[str, Any]:
        """Leaves out the fields that are automatic."""
        return {name: value for name, value in self._asdict().items() if value not in ("auto", None)}


AUTOMATIC = RunSettings()


@dataclass(frozen=True)
class Remembered:
    chosen: PairChoice | None = None  # the last choice that loaded
    pending: PairChoice | None = None  # a later choice, which was on its way when the app quit
    paused: tuple[PairChoice, ...] = ()  # those whose download was given up, the latest first
    settings: RunSettings = AUTOMATIC
    first_run: bool = True  # while it is, the default pair may download unasked


def choice_file() -> Path:
    return data_folder() / "model.json"


def load_remembered() -> Remembered:
    path = choice_file()
    if not os.path.lexists(path):
        return Remembered()
    try:
        saved = read_json(path)
    except DraftlightError as error:
        raise DraftlightError(f"{error} Mend or delete it.") from error
    if isinstance(version := saved.get("version"), int) and version > VERSION:
        raise DraftlightError(f"{path} is from a newer Draftlight. Upgrade, or delete it.")
    try:
        return _from_json(saved)
    except (ValueError, TypeError):
        raise DraftlightError(f"{path} is damaged. Mend or delete it.") from None


def update_remembered(change: Callable[[Remembered], Remembered]) -> None:
    """A file that cannot be read raises, and so is never overwritten."""
    with _writing:
        before = load_remembered()
        if (after := change(before)) != before:
            _write(after)


def save_choice(choice: PairChoice) -> None:
    """Call this once the pair has loaded."""

    def change(before: Remembered) -> Remembered:
        paused = tuple(each for each in before.paused if each.model != choice.model)
        return Remembered(choice, None, paused, before.settings, first_run=False)

    update_remembered(change)


def save_fields(**fields: Any) -> None:
    update_remembered(lambda before: replace(before, **fields))


def _from_json(saved: dict[str, Any]) -> Remembered:
    chosen = _pair(saved) if "model" in saved else None
    settings = RunSettings(**saved.get("settings", {}))
    match saved.get("version"), settings:
        case 1, (str(), str(), int() | None):
            return Remembered(
                chosen,
                _pair(saved["pending"]) if "pending" in saved else None,
                tuple(map(_pair, saved.get("paused", []))),
                settings,
                saved.get("first_run") is True,
            )
    raise ValueError(saved)


def _pair(saved: object) -> PairChoice:
    match saved:
        case {"model": str(model), "draft": str() | None as draft} if model:
            return PairChoice(model, draft)
    raise ValueError(saved)


def _write(remembered: Remembered) -> None:
    optional = {
        "settings": remembered.settings.given(),
        "pending": remembered.pending and remembered.pending._asdict(),
        "paused": [each._asdict() for each in remembered.paused],
        "first_run": remembered.first_run,
    }
    content = {"version": VERSION, **(remembered.chosen._asdict() if remembered.chosen else {})}
    content |= {name: value for name, value in optional.items() if value}
    path = choice_file()
    if remembered != Remembered():
        write_json(path, content)
        return
    try:
        path.unlink()
    except OSError as error:
        raise DraftlightError(f"Cannot write {path}: {error.strerror}.") from error
