"""This reads a trained drafter's folder, which has a config and weights, and needs no tokenizer."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from draftlight_models.config.drafters import DrafterSpec, drafter_spec_from, is_drafter_config
from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json

from .folder import FolderReader


class DrafterReader(FolderReader):
    def spec(self) -> DrafterSpec:
        path = self.folder / "config.json"
        config = read_json(path)
        try:
            return drafter_spec_from(config)
        except DraftlightError as error:
            raise DraftlightError(f"{error} ({path})") from None

    def pieces(self) -> Mapping[int, str]:
        """It uses its target's tokens."""
        return {}


def holds_drafter(folder: Path) -> bool:
    with contextlib.suppress(DraftlightError):  # reading the model will name the fault
        return is_drafter_config(read_json(folder / "config.json"))
    return False


def folder_reader(folder: Path, template_problem: str = "") -> FolderReader:
    return DrafterReader(folder) if holds_drafter(folder) else FolderReader(folder, template_problem)
