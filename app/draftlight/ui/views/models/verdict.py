"""This gives the answer to Check: what a pair would take, or the GGUF models to pick from."""

from draftlight_backend.serving.slot import Slot
from draftlight_models.errors import DoesNotFit, UnsuitableDraft
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import short_title
from draftlight_models.hub.library import drafts_on_disk
from draftlight_models.hub.offers import offers_of
from draftlight_models.hub.sources import locate
from draftlight_models.hub.variants import SeveralVariants
from draftlight_models.progress import ignore_progress, size_in_words

from .activity import pair_json
from .fitting import Json, fit_of

USUAL_TYPE = "Q4_K_M"


def verdict(slot: Slot, choice: PairChoice) -> Json:
    machine = slot.loader.machine_for(None, ignore_progress)
    try:
        checked = slot.loader.check(choice, ignore_progress)
    except SeveralVariants as several:
        return _picker(slot, several, "model")
    except UnsuitableDraft as error:
        if isinstance(error.__cause__, SeveralVariants):
            return _picker(slot, error.__cause__, "draft")
        raise
    except DoesNotFit:
        specs = [locate(name, ignore_progress).reader.spec() for name in choice.names()]
        return pair_json(choice) | fit_of(machine, specs)

    found = checked.choice()
    warnings = [each for each in (checked.warning, checked.note) if each]
    if choice.draft and not found.draft:
        warnings.append(f"{choice.draft} is not downloaded, and the hub cannot be reached.")
    has_head = bool(checked.models[0].spec.mtp_layers)
    drafts = [] if choice.draft or has_head else drafts_on_disk(checked.models[0].source)[:1]
    size = checked.download_bytes
    return pair_json(found) | {
        **fit_of(machine, [model.spec for model in checked.models]),
        "download": size and size_in_words(size),
        "warnings": warnings,
        "has_head": has_head,
        "draft_on_disk": next(({"name": name, "title": short_title(name)} for name in drafts), None),
    }


def _picker(slot: Slot, several: SeveralVariants, field: str) -> Json:
    """`field` says which of the two names the pick is for."""
    machine = slot.loader.machine_for(None, ignore_progress)
    return {
        "field": field,
        "place": several.place,
        "variants": [
            {
                "name": offer.name,
                "label": offer.label,
                "size": size_in_words(offer.size),
                "on_disk": offer.is_downloaded,
                "usual": field == "model" and offer.label == USUAL_TYPE,
                "widened": bool(offer.spec.storage and offer.spec.storage.widened_types()),
                **fit_of(machine, [offer.spec]),
            }
            for offer in offers_of(several, ignore_progress)
        ],
    }
