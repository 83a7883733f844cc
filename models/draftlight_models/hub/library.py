"""The library is every model on this machine: the Hugging Face cache's, LM Studio's, Ollama's and the user's.

It says of each whether it loads, and which of the others can draft for it. None of it uses the network.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from draftlight_models.config.drafters import DrafterSpec, mismatch
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import weights_read_each_pass
from draftlight_models.errors import DamagedFile, DraftlightError
from draftlight_models.progress import ignore_progress
from draftlight_models.readers.gguf.parts import part_names
from draftlight_models.readers.interface import ModelReader

from .cache import CachedModel, bytes_in
from .catalog import drafts_known_for
from .inventory import stored_models
from .lm_studio import model_folders, models_in
from .names import hub_name
from .ollama import ollama_models
from .own_models import own_models
from .sources import ModelSource, locate
from .verifying import how_to_mend

if TYPE_CHECKING:
    import numpy as np

Keeper = Literal["Hugging Face cache", "LM Studio", "Ollama", "Your folder", "Your file"]
LARGEST_DRAFT = 0.4  # of the target's weights; a larger draft saves no time
LARGEST_FOREIGN_DRAFT = 0.25  # with another vocabulary, fewer of its guesses are accepted


@dataclass(frozen=True)
class LocalModel:
    name: str  # as --model takes it
    title: str  # for people, and shorter than a path
    keeper: Keeper  # only the cache's models may be removed
    size: int  # in bytes
    ready: bool = True  # False if its download is incomplete
    problem: str = ""  # why it does not load
    can_be_mended: bool = False  # it is damaged, and the cache's, so it can be downloaded again
    spec: ModelSpec | None = None  # set if it loads
    drafts: tuple[str, ...] = ()  # the models here that suit it, best first
    foreign_drafts: tuple[str, ...] = ()  # those of them that have another vocabulary

    @property
    def can_chat(self) -> bool:
        return self.spec is not None and not isinstance(self.spec, DrafterSpec)

    def usual_drafts(self) -> list[str | None]:
        """Lists the drafts on this machine in the order in which to offer them. None stands for no draft."""
        at_hand = [name for name in drafts_known_for(self.name)[:1] if name in self.drafts]
        own_head = [None] if self.spec and self.spec.mtp_layers else []
        return [*at_hand, *own_head, *self.drafts]


class _Facts(NamedTuple):
    spec: ModelSpec
    vocabulary: "np.ndarray"  # a checksum of each token's piece, or 0 where there is no token


def local_models() -> list[LocalModel]:
    """Reads the header of each file that it has not seen before, which can take a third of a second."""
    examined = {model: _examine(model) for model in _unexamined()}
    loadable = {model: facts for model, facts in examined.items() if isinstance(facts, _Facts)}
    return [
        _with_drafts(model, facts, loadable) if isinstance(facts, _Facts) else facts
        for model, facts in examined.items()
    ]


def drafts_on_disk(target: ModelSource) -> tuple[str, ...]:
    """Names the models on this machine that suit the target as its draft, best first."""
    facts = _facts_of(target.reader)
    largest = LARGEST_DRAFT * 2 * weights_read_each_pass(facts.spec)  # as a file of 16 bits
    examined = {model: _examine(model) for model in _unexamined() if model.size <= largest}
    return _drafts_among({model: each for model, each in examined.items() if isinstance(each, _Facts)}, facts)


def _unexamined() -> Iterator[LocalModel]:
    for stored in stored_models():
        yield LocalModel(stored.name, stored.name, "Hugging Face cache", stored.size, stored.ready)
    for path, (title, keeper) in _models_by_path().items():
        yield LocalModel(str(path), title, keeper, bytes_in(_files_at(path)))
    for model in (each for whole in ollama_models() for each in (whole, *whole.drafts())):
        size = 0
        with contextlib.suppress(DraftlightError):  # examining it will name the fault
            size = sum(part.size for part in model.parts())
        yield LocalModel(model.name, model.name, "Ollama", size)


def _models_by_path() -> dict[Path, tuple[str, Keeper]]:
    """A title has the publisher, the repository and the file, as LM Studio shows them."""
    own = own_models()
    folders: dict[Path, Keeper] = dict.fromkeys(model_folders(), "LM Studio")
    folders |= {folder: "Your folder" for folder in map(Path, own.folders) if folder not in folders}
    found: dict[Path, tuple[str, Keeper]] = {}
    for folder, keeper in folders.items():
        for path in models_in(folder):
            found.setdefault(
                path, (path.name if path == folder else path.relative_to(folder).as_posix(), keeper)
            )
    for path in map(Path, filter(os.path.exists, own.files)):
        found.setdefault(path, (path.name, "Your file"))
    return found


def _files_at(path: Path) -> list[Path]:
    return sorted(path.glob("*")) if path.is_dir() else list(map(path.with_name, part_names(path.name)))


def _examine(model: LocalModel) -> _Facts | LocalModel:
    """Gives the model's facts, or else the model with its problem."""
    if not model.ready:
        return replace(
            model, problem=f"{model.name} is incomplete. Finish its download. {how_to_mend(model.name)}"
        )
    return _examine_once(model, _last_change(model))


def _last_change(model: LocalModel) -> int:
    """Ollama names its files by their content, so there the size stands for a change."""
    if model.keeper == "Ollama":
        return 0
    in_cache = model.keeper == "Hugging Face cache"
    path = CachedModel(hub_name(model.name).repo).folder if in_cache else Path(model.name)
    times = [0]
    for file in path.rglob("*") if in_cache else _files_at(path):
        with contextlib.suppress(OSError):
            times.append(file.stat().st_mtime_ns)
    return max(times)


@lru_cache(maxsize=256)
def _examine_once(model: LocalModel, last_change: int) -> _Facts | LocalModel:
    try:
        reader = locate(model.name, ignore_progress).reader
        if not isinstance(reader.spec(), DrafterSpec):  # first, since its refusal says the most
            reader.template()
        reader.check_weights()
        return _facts_of(reader)
    except DraftlightError as error:
        if isinstance(error, DamagedFile) and model.keeper == "Hugging Face cache":
            return replace(model, problem=f"{error} {how_to_mend(model.name)}", can_be_mended=True)
        return replace(model, problem=str(error))


def _facts_of(reader: ModelReader) -> _Facts:
    import numpy as np

    pieces = reader.pieces()
    vocabulary = np.zeros(max(pieces, default=0) + 1, np.uint32)
    vocabulary[list(pieces)] = [zlib.crc32(piece.encode()) for piece in pieces.values()]
    return _Facts(reader.spec(), vocabulary)


def _with_drafts(model: LocalModel, facts: _Facts, loadable: dict[LocalModel, _Facts]) -> LocalModel:
    drafts = _drafts_among(loadable, facts)
    foreign = [each.name for each in loadable if each.name in drafts and _is_foreign(loadable[each], facts)]
    return replace(model, spec=facts.spec, drafts=drafts, foreign_drafts=tuple(foreign))


def _drafts_among(models: dict[LocalModel, _Facts], target: _Facts) -> tuple[str, ...]:
    """Trained drafters come first and other vocabularies last.

    Within a kind, the smallest model drafts fastest. Of its copies, a larger file has lost less to rounding.
    """

    def rank(model: LocalModel) -> tuple[bool, bool, int, int]:
        facts = models[model]
        is_whole = not isinstance(facts.spec, DrafterSpec)
        return is_whole, _is_foreign(facts, target), weights_read_each_pass(facts.spec), -model.size

    suitable = [model for model, facts in models.items() if _suits(facts, target)]
    return tuple(model.name for model in sorted(suitable, key=rank))


def _suits(draft: _Facts, target: _Facts) -> bool:
    if isinstance(target.spec, DrafterSpec):
        return False
    if isinstance(draft.spec, DrafterSpec):
        return not mismatch(draft.spec, target.spec)
    share = weights_read_each_pass(draft.spec) / weights_read_each_pass(target.spec)
    return share <= LARGEST_FOREIGN_DRAFT or (share <= LARGEST_DRAFT and not _is_foreign(draft, target))


def _is_foreign(draft: _Facts, target: _Facts) -> bool:
    ours = draft.vocabulary[: len(target.vocabulary)]
    theirs = target.vocabulary[: len(ours)]
    return not ((ours == theirs) | (ours == 0) | (theirs == 0)).all()
