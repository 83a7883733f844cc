"""The catalogue lists known models and the drafts that suit them. It is read from catalog.toml."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from draftlight_models.config import shapes
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.usual_storage import stored_as

from .choice import PairChoice


@dataclass(frozen=True)
class KnownModel:
    name: str
    spec: ModelSpec  # its sizes only, to add up memory before any download
    download_bytes: int
    licence: str
    has_run: bool  # whether Draftlight has been tried on its real weights
    draft: str | None = None
    made_for: str | None = None  # the target of a trained drafter
    for_gpu: bool = False
    stands_for: tuple[str, str] | None = None  # a GGUF file replaces this model at this quant, as a default


class KnownPair(NamedTuple):
    target: KnownModel
    draft: KnownModel

    def choice(self) -> PairChoice:
        return PairChoice(self.target.name, self.draft.name)


def _known_model(name: str, shape: list[Any], tied_head: bool, **facts: Any) -> KnownModel:
    return KnownModel(name, shapes.shape("llama", *shape, tied=tied_head), **facts)


def _known_file(name: str, of: str, quant: str, **facts: Any) -> KnownModel:
    original = MODELS[of]
    spec = stored_as(original.spec, name.rpartition(":")[2])
    return replace(original, name=name, spec=spec, stands_for=(of, quant), **facts)


_CATALOG = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

MODELS = {name: _known_model(name, **entry) for name, entry in _CATALOG["models"].items()}
MODELS |= {name: _known_file(name, **entry) for name, entry in _CATALOG["files"].items()}
PAIRS = [KnownPair(model, MODELS[model.draft]) for model in MODELS.values() if model.draft]  # best first
DRAFT_FOR = {pair.target.name: pair.draft.name for pair in PAIRS}
QUICK_START = next(pair for pair in PAIRS if pair.target.name == _CATALOG["quick_start"])
DEFAULT_MODEL = next(pair.target.name for pair in PAIRS if not pair.target.for_gpu)  # on a roomy CPU
