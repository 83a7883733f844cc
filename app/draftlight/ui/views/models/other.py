"""This serves Another model: the answer to Check, the GGUF models to pick from, and Browse."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from draftlight_backend.serving.slot import Slot
from draftlight_models.errors import DoesNotFit, DraftlightError, UnsuitableDraft
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import short_title
from draftlight_models.hub.library import drafts_on_disk
from draftlight_models.hub.offers import offers_of
from draftlight_models.hub.sources import own_folder, own_path
from draftlight_models.hub.variants import SeveralVariants, variants_in
from draftlight_models.progress import ignore_progress, size_in_words

from .activity import offer_json
from .fitting import Json, fit_of, spec_of

if TYPE_CHECKING:
    from draftlight_backend.loading.checking import CheckedPair
    from draftlight_backend.planning.hardware import Machine

USUAL_TYPE = "Q4_K_M"
MOST_ENTRIES = 500


def verdict(slot: Slot, choice: PairChoice) -> Json:
    machine = slot.loader.machine_for(slot.overrides, ignore_progress)
    try:
        checked = slot.loader.check(choice, ignore_progress, **slot.overrides)
    except SeveralVariants as several:
        return _picker(machine, several, "model")
    except UnsuitableDraft as error:
        if isinstance(error.__cause__, SeveralVariants):
            return _picker(machine, error.__cause__, "draft")
        raise
    except DoesNotFit:
        return offer_json(choice) | fit_of(machine, list(map(spec_of, choice.names())))

    found = checked.choice()
    warnings = [each for each in (checked.warning, checked.note) if each]
    if choice.draft and not found.draft and not checked.leaves_draft_out:
        warnings.append(f"{choice.draft} is not downloaded, and the hub cannot be reached.")
    has_head = bool(checked.models[0].spec.mtp_layers)
    drafts = [] if choice.draft or has_head else drafts_on_disk(checked.models[0].source)[:1]
    if not choice.draft and (companion := _companion(checked, machine)):
        drafts = [companion]
    size = checked.download_bytes
    return offer_json(found) | {
        **fit_of(machine, [model.spec for model in checked.models]),
        "download": size and size_in_words(size),
        "warnings": warnings,
        "has_head": has_head,
        "draft_on_disk": next(({"name": name, "title": short_title(name)} for name in drafts), None),
    }


def _companion(checked: "CheckedPair", machine: "Machine") -> str | None:
    from draftlight_backend.loading.checking import companion_draft  # it brings torch

    found = companion_draft(checked.models[0], machine, ignore_progress)
    return found.source.lasting_name() if found else None


def _picker(machine: "Machine", several: SeveralVariants, field: str) -> Json:
    """`field` says which of the two names the pick is for."""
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
                "widened": bool(offer.spec and offer.spec.storage and offer.spec.storage.widened_types()),
                "problem": offer.problem,
                **(fit_of(machine, [offer.spec]) if offer.spec else {"fits": True}),
            }
            for offer in offers_of(several, ignore_progress)
        ],
    }


def folder_listing(name: str) -> Json:
    """A page cannot learn a path from the browser's own picker, so the server lists the folders."""
    start = own_path(name) or Path.home()
    folder = (start if start.is_dir() else start.parent).resolve()
    try:
        inside = [
            path for path in folder.iterdir() if not path.name.startswith(".") and own_folder(str(path))
        ]
    except OSError as error:
        raise DraftlightError(f"Cannot open {folder}: {error.strerror}.") from error
    inside.sort(key=lambda path: path.name.casefold())
    badges = {folder / each.files[0]: f"GGUF, {size_in_words(each.size)}" for each in variants_in(folder)}
    paths = [*sorted(badges), *inside]
    return {
        "path": str(folder),
        "parent": None if folder.parent == folder else str(folder.parent),
        "more": max(len(paths) - MOST_ENTRIES, 0),
        "entries": [
            {
                "name": path.name,
                "path": str(path),
                "model": badges.get(path) or ("Model" if os.path.lexists(path / "config.json") else None),
            }
            for path in paths[:MOST_ENTRIES]
        ],
    }
