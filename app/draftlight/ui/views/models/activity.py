"""This gives the part of the panel that changes from moment to moment, and the offers when no model runs."""

from collections.abc import Callable

from draftlight.figures import progress_amount
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.loading.remembered import unfinished_pairs
from draftlight_backend.serving.slot import Slot
from draftlight_models.hub import inventory
from draftlight_models.hub.catalog import QUICK_START
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.identity import lasting_name, short_title
from draftlight_models.hub.sources import is_downloaded
from draftlight_models.progress import Progress, size_in_words

from .fitting import Json, settings_in_force


def in_use(slot: Slot) -> PairChoice | None:
    status = slot.status
    if not isinstance(status, EngineInfo):
        return None
    return PairChoice(lasting_name(status.model), status.draft_model and lasting_name(status.draft_model))


def pair_json(pair: PairChoice) -> Json:
    titles = {"title": short_title(pair.model), "draft_title": pair.draft and short_title(pair.draft)}
    return pair._asdict() | titles


def offer_json(pair: PairChoice, is_here: Callable[[str], bool] = is_downloaded) -> Json:
    """The page hands `on_disk` back with the pair, so that a click downloads only what it offered to."""
    roles = [role for role, name in pair._asdict().items() if name and is_here(name)]
    return pair_json(pair) | {"on_disk": " ".join(roles)}


def activity(slot: Slot) -> Json:
    status = slot.status
    attempt = slot.attempt
    current = in_use(slot)
    coming = slot.wanted.pair if attempt else None
    # With no model loaded, the status is the progress. It goes on after a cancel, to load the old pair.
    progress = (attempt.progress if attempt else None) if isinstance(status, EngineInfo | Failed) else status
    failure = status.message if isinstance(status, Failed) and not attempt else ""
    return {
        "current": current and pair_json(current),
        "coming": coming and pair_json(coming),
        "progress": progress
        and {
            "label": progress.label,
            "amount": progress_amount(progress),
            "share": progress.done / progress.total if progress.total else None,
            "downloading": progress.in_bytes,
        },
        "unloaded": isinstance(status, EngineInfo) and status.is_unloaded,
        "cancellable": attempt is not None,
        "is_switch": bool(attempt and attempt.selection.pair),
        "problem": slot.error if current else "",
        "failure": failure,
        "resume": _to_resume(slot) if failure else None,
        "quick_start": None if current or coming == QUICK_START.choice() else _quick_start(progress),
        "measured": slot.loader.machine is not None,
        "settings": settings_in_force(slot)._asdict(),
    }


def _to_resume(slot: Slot) -> Json | None:
    """Gives the download that has just stopped, or else the last one that did before this start."""
    tried = slot.wanted.pair
    pair = next((each for each in unfinished_pairs() if not tried or each.model == tried.model), None)
    return pair_json(pair) if pair else None


def _quick_start(progress: Progress | None) -> Json | None:
    """It is offered when nothing is under way, or when it would be a shorter download."""
    if progress and not progress.in_bytes:
        return None
    size = inventory.bytes_to_download(QUICK_START)
    if progress and size >= progress.total - progress.done:
        return None
    return offer_json(QUICK_START.choice()) | {"download": size and size_in_words(size)}
