"""This lists the catalogue's pairs, with what each would take here."""

from typing import TYPE_CHECKING

from draftlight_backend.serving.slot import Slot
from draftlight_models.hub import inventory
from draftlight_models.hub.cache import free_disk_bytes
from draftlight_models.hub.catalog import PAIRS, KnownPair
from draftlight_models.hub.identity import short_title
from draftlight_models.progress import size_in_words

from .activity import pair_json
from .fitting import OTHER_VOCABULARY, Json, fit_of, machine_of

if TYPE_CHECKING:
    from draftlight_backend.machine.hardware import Machine


def catalogue(slot: Slot) -> Json:
    machine = machine_of(slot)
    best = slot.loader.recommended_pair()
    facts = [f"{size_in_words(free_disk_bytes())} free on disk"]
    if machine:
        facts.insert(
            0, f"{machine.device.name} with {size_in_words(machine.free_bytes)} of memory for models"
        )
    pairs = sorted(PAIRS, key=lambda each: each.target.download_bytes)
    return {
        "machine": " · ".join(facts),
        "pairs": [_pair(machine, pair) | {"recommended": pair == best} for pair in pairs],
    }


def _drafting(pair: KnownPair) -> str:
    drafters = [short_title(pair.draft.name)] if pair.draft else []
    if pair.draft and pair.draft.spec.vocab_rows != pair.target.spec.vocab_rows:
        drafters[0] += f" ({OTHER_VOCABULARY})"
    return " and ".join([*drafters, "its own MTP head"] if pair.target.spec.mtp_layers else drafters)


def _pair(machine: "Machine | None", pair: KnownPair) -> Json:
    has_run = all(model.has_run for model in pair.models)
    size = inventory.bytes_to_download(pair)
    return pair_json(pair.choice()) | {
        "download": size and "about " * (not has_run) + size_in_words(size),
        "licence": ", ".join(dict.fromkeys(model.licence for model in pair.models)),
        "has_run": has_run,
        "drafting": _drafting(pair),
        "slow_here": pair.target.for_gpu and not (machine and machine.device.is_gpu),
        **fit_of(machine, pair.specs),
    }
