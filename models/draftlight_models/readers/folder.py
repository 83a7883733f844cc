"""This reads a model as the hub holds it: a folder with config.json, a tokenizer and safetensors files."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING

from draftlight_models.config.drafters import DrafterSpec, drafter_spec_from, is_drafter_config
from draftlight_models.config.spec import GenerationDefaults, ModelSpec, read_generation_defaults, read_spec
from draftlight_models.config.values import Config, section
from draftlight_models.config.vision import CANNOT_SEE, VisionSpec, vision_from
from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json, weight_files
from draftlight_models.text.template import TemplateSource, read_template
from draftlight_models.text.tokenizer import Tokenizer, load_tokenizer

from .gguf.header import LENGTH, LONGEST_HEADER
from .gguf.parts import cut_short, part_on_disk
from .templates import written_out
from .unwritten import Extent, refuse_unwritten

if TYPE_CHECKING:
    from draftlight_models.weights.checkpoint import Checkpoint
    from draftlight_models.weights.tower import CheckpointTower

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
OTHER_FORMATS = (b"GGUF", b"version ")  # opening the weights says what these are


@dataclass(frozen=True)
class FolderReader:
    folder: Path
    template_problem: str = ""  # set if files that the template needs could not be fetched

    def spec(self) -> ModelSpec:
        spec = read_spec(self.folder)
        with contextlib.suppress(DraftlightError):  # which `notices` tells of
            return replace(spec, vision=self._vision())
        return spec

    def notices(self) -> tuple[str, ...]:
        try:
            self._vision()
        except DraftlightError as error:
            return (f"{CANNOT_SEE} {error}",)
        return ()

    def tower(self) -> "CheckpointTower":
        from draftlight_models.weights.checkpoint import Checkpoint
        from draftlight_models.weights.tower import CheckpointTower

        vision = self._vision()
        assert vision
        tower = CheckpointTower(Checkpoint(self.folder), vision)
        if "v.patch_embd.weight" not in tower:
            raise DraftlightError("Its settings name a vision tower, but its weights have none.")
        return tower

    def _vision(self) -> VisionSpec | None:
        config = read_json(self.folder / "config.json")
        if not config.get("vision_config"):
            return None
        older, newer = (read_json(self.folder / name, optional=True) for name in PROCESSOR_FILES)
        return vision_from(config, section(newer, "image_processor") or older)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def pieces(self) -> Mapping[int, str]:
        return self.tokenizer().pieces

    def template(self) -> TemplateSource:
        if self.template_problem:
            raise DraftlightError(self.template_problem)
        source = read_template(self.folder)
        return replace(source, text=written_out(source.text, source.origin))

    def defaults(self) -> GenerationDefaults:
        return read_generation_defaults(self.folder)

    def check_weights(self) -> None:
        for name in weight_files(self.folder):
            check_safetensors(self.folder / name)

    def weights(self) -> "Checkpoint":
        from draftlight_models.weights.checkpoint import Checkpoint

        self.check_weights()
        checkpoint = Checkpoint(self.folder)
        if not isinstance(spec := self.spec(), DrafterSpec):
            checkpoint.check_layers(spec)
        return checkpoint


class DrafterReader(FolderReader):
    """A trained drafter's folder has a config and weights, and needs no tokenizer."""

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


def check_safetensors(path: Path) -> None:
    """Checks that the file is whole, without PyTorch and without reading its weights."""
    part = part_on_disk(path)
    first_bytes = part.read(0, LENGTH.size)
    if first_bytes.startswith(OTHER_FORMATS):
        return
    (length,) = LENGTH.unpack(first_bytes)
    if length > min(part.size, LONGEST_HEADER):
        raise cut_short(part.label)
    start = LENGTH.size + length
    try:
        header = json.loads(part.read(LENGTH.size, length))
        tensors = [_extent(entry, start) for name, entry in header.items() if name != "__metadata__"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise cut_short(part.label) from None
    if any(not start <= each.start <= each.end <= part.size for each in tensors):
        raise cut_short(part.label)
    refuse_unwritten(path, part.label, tensors)


def _extent(entry: Config, data_start: int) -> Extent:
    start, end = (data_start + index(each) for each in entry["data_offsets"])
    return Extent(start, end, tuple(map(index, entry["shape"])))
