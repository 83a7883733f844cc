"""This lists the models on this machine, each with whether it loads, whether it fits, and its drafts."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from draftlight_backend.loading.remembered import remembered_or_nothing
from draftlight_backend.serving.choices import unfinished_pairs
from draftlight_backend.serving.slot import Slot
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.hub import inventory
from draftlight_models.hub.cache import cache_root
from draftlight_models.hub.catalog import DRAFT_FOR, MODELS, drafts_known_for
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import cached_as, short_title
from draftlight_models.hub.library import LocalModel, local_models
from draftlight_models.progress import size_in_words

from .activity import in_use, pair_json
from .fitting import OTHER_VOCABULARY, Json, fit_of, machine_of

if TYPE_CHECKING:
    from draftlight_backend.machine.hardware import Machine

CACHE = "Hugging Face cache"
LARGEST_SUGGESTED_ON_CPU = 6e9  # in bytes; a larger model is slow to read along with


@dataclass(frozen=True)
class Shelf:
    """A shelf holds what every row of one listing is made from."""

    machine: "Machine | None"
    models: dict[str, LocalModel]
    current: PairChoice | None
    unfinished: list[PairChoice]
    chosen: PairChoice | None


def on_disk(slot: Slot) -> Json:
    models = {model.name: model for model in local_models()}
    current = in_use(slot)
    shelf = Shelf(machine_of(slot), models, current, unfinished_pairs(), remembered_or_nothing().chosen)
    roles = _roles(current) if current else {}
    rows = {name: _row(shelf, model) | {"role": roles.get(name)} for name, model in models.items()}
    return {
        "cache": str(cache_root()),
        "shared": inventory.SHARED,
        "models": sorted(rows.values(), key=lambda row: (not row["resume"], row["title"].casefold())),
        "suggested": None if current else _suggested(shelf, rows),
    }


def _roles(pair: PairChoice) -> dict[str, str]:
    """Says what the pair does with each model whose files it reads."""
    drafting = dict.fromkeys({pair.draft, *cached_as(pair.draft)}, "Drafting") if pair.draft else {}
    return drafting | dict.fromkeys({pair.model, *cached_as(pair.model)}, "In use")


def _row(shelf: Shelf, model: LocalModel) -> Json:
    owner = model.title.partition("/")[0] if "/" in model.title and model.keeper != "Ollama" else ""
    storage = model.spec and model.spec.storage
    paused = next((pair for pair in shelf.unfinished if model.name in pair.names()), None)
    resume = None
    if paused and (paused.model == model.name or not model.ready):
        resume = paused
    elif not model.ready:
        made_for = model.name in MODELS and MODELS[model.name].made_for
        resume = (
            PairChoice(made_for, model.name)
            if made_for
            else PairChoice(model.name, DRAFT_FOR.get(model.name))
        )
    kind = f"{model.spec.title}, a trained drafter" if isinstance(model.spec, DrafterSpec) else ""
    return {
        "model": model.name,
        "title": short_title(model.name),
        "keeper": model.keeper,
        "facts": [kind, model.keeper, owner, storage and storage.label, size_in_words(model.size)],
        "size": size_in_words(model.size),
        "removable": model.keeper == CACHE,
        "ready": model.ready,
        "problem": model.problem if model.ready else "",
        "resume": resume and pair_json(resume),
        "pairs": _pairs(shelf, model),
    }


def _pairs(shelf: Shelf, model: LocalModel) -> list[Json]:
    """Gives the model with each draft that suits it, and with lookup. The first is the one to offer."""
    if not model.spec or isinstance(model.spec, DrafterSpec):
        return []
    earlier = [pair.draft for pair in (shelf.current, shelf.chosen) if pair and pair.model == model.name]
    known = drafts_known_for(model.name)
    at_hand = [name for name in known[:1] if name in model.drafts]
    specs = {name: each.spec for name, each in MODELS.items()}
    specs |= {name: each.spec for name, each in shelf.models.items() if each.spec}
    own_head = [None] if model.spec.mtp_layers else []
    wanted = dict.fromkeys([*earlier, *at_hand, *own_head, *model.drafts, *known, None])
    drafts = [name for name in wanted if name is None or name in specs]
    titles = Counter(short_title(name) for name in drafts if name)
    pairs = [
        pair_json(PairChoice(model.name, draft))
        | fit_of(shelf.machine, [model.spec, specs[draft]] if draft else [model.spec])
        | {"label": _draft_label(shelf, model, draft, titles)}
        for draft in drafts
    ]
    return sorted(pairs, key=lambda pair: not pair["fits"])


def _draft_label(shelf: Shelf, target: LocalModel, draft: str | None, titles: Counter[str]) -> str:
    if not draft:
        return "Its own MTP head" if target.spec and target.spec.mtp_layers else "Context lookup"
    title = short_title(draft)
    local = shelf.models.get(draft)
    if not (local and local.spec):
        return f"{title} ({size_in_words(MODELS[draft].download_bytes)} to download)"
    remarks = [local.keeper] * (titles[title] > 1) + [OTHER_VOCABULARY] * (draft in target.foreign_drafts)
    return f"{title} ({'; '.join(remarks)})" if remarks else title


def _suggested(shelf: Shelf, rows: dict[str, Json]) -> Json | None:
    """Picks a pair that runs with no download: the largest that is quick here, if possible with a draft."""
    if not shelf.machine:
        return None
    limit = float("inf") if shelf.machine.device.is_gpu else LARGEST_SUGGESTED_ON_CPU
    ready = {None, *(name for name, model in shelf.models.items() if model.spec)}

    def rank(model: LocalModel) -> tuple[bool, bool, int]:
        is_slow = model.size > limit
        return is_slow, not model.drafts, model.size if is_slow else -model.size

    for model in sorted(shelf.models.values(), key=rank):
        for pair in rows[model.name]["pairs"]:
            if pair["fits"] and pair["draft"] in ready:
                return {**pair, "keeper": "the cache" if model.keeper == CACHE else model.keeper}
    return None
