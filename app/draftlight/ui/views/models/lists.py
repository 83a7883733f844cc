"""These are the panel's two lists: the models on this machine, and the catalogue's pairs."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from draftlight_backend.loading import remembered
from draftlight_backend.serving.slot import Slot
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import all_stacks, weights_read_each_pass
from draftlight_models.hub import inventory
from draftlight_models.hub.cache import cache_root, free_disk_bytes
from draftlight_models.hub.catalog import DRAFT_FOR, MODELS, PAIRS, KnownPair, drafts_known_for
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import cached_as, short_title
from draftlight_models.hub.library import LocalModel, local_models
from draftlight_models.progress import size_in_words

from .activity import in_use, offer_json
from .fitting import OTHER_VOCABULARY, Json, fit_of, machine_of

if TYPE_CHECKING:
    from draftlight_backend.planning.hardware import Machine

CACHE = "Hugging Face cache"
LARGEST_SUGGESTED_ON_CPU = 6e9  # in bytes read for a token; a larger model is slow to read along with


@dataclass(frozen=True)
class Listing:
    """This holds what every row of one listing is made from."""

    machine: "Machine | None"
    models: dict[str, LocalModel]
    current: PairChoice | None
    unfinished: list[PairChoice]
    chosen: PairChoice | None
    tried: PairChoice | None


def on_disk(slot: Slot) -> Json:
    models = {model.name: model for model in local_models()}
    current = in_use(slot)
    chosen = remembered.read().chosen
    unfinished = remembered.unfinished_pairs()
    listing = Listing(machine_of(slot), models, current, unfinished, chosen, slot.wanted.pair)
    roles = _roles(current) if current else {}
    rows = {name: _row(listing, model) | {"role": roles.get(name)} for name, model in models.items()}
    return {
        "cache": str(cache_root()),
        "shared": inventory.SHARED,
        "models": sorted(rows.values(), key=lambda row: (not row["resume"], row["title"].casefold())),
        "suggested": None if current else _suggested(listing, rows),
    }


def _roles(pair: PairChoice) -> dict[str, str]:
    """Says what the pair does with each model whose files it reads."""
    drafting = dict.fromkeys({pair.draft, *cached_as(pair.draft)}, "Drafting") if pair.draft else {}
    return drafting | dict.fromkeys({pair.model, *cached_as(pair.model)}, "In use")


def _row(listing: Listing, model: LocalModel) -> Json:
    owner = model.title.partition("/")[0] if "/" in model.title and model.keeper != "Ollama" else ""
    storage = model.spec and model.spec.storage
    resume = _pair_to_finish(listing, model)
    kind = f"{model.spec.title}, a trained drafter" if isinstance(model.spec, DrafterSpec) else ""
    return {
        "model": model.name,
        "title": short_title(model.name),
        "keeper": model.keeper,
        "facts": [kind, model.keeper, owner, storage and storage.label, size_in_words(model.size)],
        "size": size_in_words(model.size),
        "removable": model.keeper == CACHE,
        "ready": model.ready,
        "damaged": model.can_be_mended,
        "problem": model.problem if model.ready and not model.can_be_mended else "",
        "resume": resume and offer_json(resume),
        "pairs": _pairs(listing, model),
    }


def _pair_to_finish(listing: Listing, model: LocalModel) -> PairChoice | None:
    """Gives the pair with which a model that is incomplete or damaged is downloaded, and then runs."""
    is_broken = not model.ready or model.can_be_mended
    earlier = [*listing.unfinished, *([listing.tried, listing.chosen] if model.can_be_mended else [])]
    pair = next((each for each in earlier if each and model.name in each.names()), None)
    if pair and (is_broken or pair.model == model.name):
        return pair
    if not is_broken:
        return None
    if made_for := model.name in MODELS and MODELS[model.name].made_for:
        return PairChoice(made_for, model.name)
    return PairChoice(model.name, DRAFT_FOR.get(model.name))


def _pairs(listing: Listing, model: LocalModel) -> list[Json]:
    """Gives the model with each draft that suits it, and with lookup. The first is the one to offer."""
    if not (model.spec and model.can_chat):
        return []
    earlier = [pair.draft for pair in (listing.current, listing.chosen) if pair and pair.model == model.name]
    known = drafts_known_for(model.name)
    specs = {name: each.spec for name, each in MODELS.items()}
    specs |= {name: each.spec for name, each in listing.models.items() if each.spec}
    wanted = dict.fromkeys([*earlier, *model.usual_drafts(), *known, None])
    drafts = [name for name in wanted if name is None or name in specs]
    titles = Counter(short_title(name) for name in drafts if name)
    pairs = [
        offer_json(
            PairChoice(model.name, draft), lambda name: name in listing.models and listing.models[name].ready
        )
        | fit_of(listing.machine, [model.spec, specs[draft]] if draft else [model.spec])
        | {"label": _draft_label(listing, model, draft, titles)}
        for draft in drafts
    ]
    return sorted(pairs, key=lambda pair: not pair["fits"])


def _draft_label(listing: Listing, target: LocalModel, draft: str | None, titles: Counter[str]) -> str:
    if not draft:
        return "Its own MTP head" if target.spec and target.spec.mtp_layers else "Context lookup"
    title = short_title(draft)
    local = listing.models.get(draft)
    if not (local and local.spec):
        return f"{title} ({size_in_words(MODELS[draft].download_bytes)} to download)"
    remarks = [local.keeper] * (titles[title] > 1) + [OTHER_VOCABULARY] * (draft in target.foreign_drafts)
    return f"{title} ({'; '.join(remarks)})" if remarks else title


def _suggested(listing: Listing, rows: dict[str, Json]) -> Json | None:
    """Picks a pair that runs with no download: the largest that is quick here, if possible with a draft."""
    if not listing.machine:
        return None
    limit = float("inf") if listing.machine.device.is_gpu else LARGEST_SUGGESTED_ON_CPU
    ready = {None, *(name for name, model in listing.models.items() if model.spec)}

    def rank(model: LocalModel) -> tuple[bool, bool, int]:
        is_slow = model.size * (_share_read(model.spec) if model.spec else 1) > limit
        return is_slow, not model.drafts, model.size if is_slow else -model.size

    for model in sorted(listing.models.values(), key=rank):
        for pair in rows[model.name]["pairs"]:
            if pair["fits"] and pair["draft"] in ready:
                return {**pair, "keeper": "the cache" if model.keeper == CACHE else model.keeper}
    return None


def _share_read(spec: ModelSpec) -> float:
    """A mixture reads only some of its experts for each token."""
    layers = sum(each.outputs * each.inputs for stack in all_stacks(spec) for each in stack)
    return weights_read_each_pass(spec) / (layers + spec.vocab_rows * spec.hidden)


def catalogue(slot: Slot) -> Json:
    machine = machine_of(slot)
    best = None
    facts = [f"{size_in_words(free_disk_bytes())} free on disk"]
    if machine:
        from draftlight_backend.loading.default_pair import best_pair  # torch has come with the machine

        best = best_pair(machine)
        facts.insert(
            0, f"{machine.device.name} with {size_in_words(machine.free_bytes)} of memory for models"
        )
    pairs = sorted(PAIRS, key=lambda each: each.target.download_bytes)
    return {
        "machine": " · ".join(facts),
        "pairs": [_catalogue_row(machine, pair) | {"recommended": pair == best} for pair in pairs],
    }


def _drafting(pair: KnownPair) -> str:
    drafters = [short_title(pair.draft.name)] if pair.draft else []
    if pair.draft and pair.draft.spec.vocab_rows != pair.target.spec.vocab_rows:
        drafters[0] += f" ({OTHER_VOCABULARY})"
    drafters += ["its own MTP head"] * bool(pair.target.spec.mtp_layers)
    return " and ".join(drafters) or "context lookup"


def _catalogue_row(machine: "Machine | None", pair: KnownPair) -> Json:
    has_run = all(model.has_run for model in pair.models)
    size = inventory.bytes_to_download(pair)
    return offer_json(pair.choice()) | {
        "download": size and "about " * (not has_run) + size_in_words(size),
        "licence": ", ".join(dict.fromkeys(model.licence for model in pair.models)),
        "has_run": has_run,
        "drafting": _drafting(pair),
        "slow_here": pair.target.for_gpu and not (machine and machine.device.is_gpu),
        **fit_of(machine, pair.specs),
    }
