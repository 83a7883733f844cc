"""The catalogue lists known models and the drafts that suit them. It is read from catalog.toml."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from draftlight_models.config import shapes
from draftlight_models.config.layer_settings import FULL, SLIDING
from draftlight_models.config.shapes import assistant_shape, block_shape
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
    may_be_default: bool = False
    stands_for: tuple[str, str] | None = None  # a GGUF file replaces this model at this quant, as a default


class KnownPair(NamedTuple):
    target: KnownModel
    draft: KnownModel | None  # None if lookup or the target's own MTP head is its best drafter

    @property
    def models(self) -> list[KnownModel]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def specs(self) -> list[ModelSpec]:
        return [model.spec for model in self.models]

    def choice(self) -> PairChoice:
        return PairChoice(self.target.name, self.target.draft)


def drafts_known_for(target: str) -> list[str]:
    """Names the target's best draft, and then the other drafters that were trained for it."""
    known = MODELS.get(target)
    original = known.stands_for[0] if known and known.stands_for else target
    trained = [model.name for model in MODELS.values() if model.made_for == original]
    return list(dict.fromkeys([DRAFT_FOR[target], *trained] if target in DRAFT_FOR else trained))


def _known_model(name: str, family: str, shape: list[int], **facts: Any) -> KnownModel:
    settings = facts.pop("settings", {})
    if every := settings.pop("global_every", 0):
        settings["layer_types"] = ([SLIDING] * (every - 1) + [FULL]) * (shape[3] // every)
    return KnownModel(name, shapes.shape(family, *shape, tied=facts.pop("tied_head"), **settings), **facts)


def _known_drafter(name: str, **facts: Any) -> KnownModel:
    target = MODELS[facts["made_for"]].spec
    sizes = facts.pop("assistant", None)
    spec = assistant_shape(target, **sizes) if sizes else block_shape(target, **facts.pop("block"))
    return KnownModel(name, spec, has_run=False, **facts)


def _known_file(name: str, of: str, quant: str, **facts: Any) -> KnownModel:
    original = MODELS[of]
    spec = stored_as(original.spec, name.rpartition(":")[2])
    return replace(original, name=name, spec=spec, stands_for=(of, quant), **facts)


_CATALOG = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

MODELS = {name: _known_model(name, **entry) for name, entry in _CATALOG["models"].items()}
MODELS |= {name: _known_file(name, **entry) for name, entry in _CATALOG["files"].items()}
MODELS |= {name: _known_drafter(name, **entry) for name, entry in _CATALOG["drafters"].items()}
PAIRS = [  # best first
    KnownPair(model, MODELS[model.draft] if model.draft else None)
    for model in MODELS.values()
    if model.draft or model.spec.mtp_layers or model.spec.experts
]
DRAFT_FOR = {model.name: model.draft for model in MODELS.values() if model.draft}
QUICK_START = next(pair for pair in PAIRS if pair.target.name == _CATALOG["quick_start"])
