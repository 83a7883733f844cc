"""The pair chosen in the Models panel is saved in model.json for the next start."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json
from draftlight_models.folders import data_folder

VERSION = 1


class PairChoice(NamedTuple):
    model: str
    draft: str | None = None  # None drafts by context lookup

    def names(self) -> list[str]:
        return [self.model, self.draft] if self.draft else [self.model]


def choice_file() -> Path:
    return data_folder() / "model.json"


def load_choice() -> PairChoice | None:
    path = choice_file()
    if not os.path.lexists(path):
        return None
    try:
        saved = read_json(path)
    except DraftlightError as error:
        raise DraftlightError(f"{error} Mend or delete it.") from error
    match saved:
        case {"version": int(version)} if version > VERSION:
            raise DraftlightError(f"{path} is from a newer Draftlight. Upgrade, or delete it.")
        case {"version": 1, "model": str(model), "draft": str() | None as draft} if model:
            return PairChoice(model, draft)
    raise DraftlightError(f"{path} is damaged. Mend or delete it.")


def save_choice(choice: PairChoice) -> None:
    load_choice()  # raises, so that a file which cannot be read is not overwritten
    path = choice_file()
    unfinished = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished.write_text(json.dumps({"version": VERSION, **choice._asdict()}) + "\n", encoding="utf-8")
        unfinished.replace(path)
    except OSError as error:
        raise DraftlightError(f"Cannot write {path}: {error.strerror}.") from error
