"""This gives what the Models panel shows, as plain data. models.js puts it on the page as text."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftlight.figures import progress_amount
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.serving.slot import Slot
from draftlight_models.errors import DraftlightError
from draftlight_models.hub import inventory
from draftlight_models.hub.cache import cache_root, free_disk_bytes
from draftlight_models.hub.catalog import DRAFT_FOR, PAIRS, QUICK_START, KnownPair
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.sources import own_folder
from draftlight_models.progress import size_in_words

if TYPE_CHECKING:
    from draftlight_backend.loading.checking import CheckedPair

Json = dict[str, Any]
MOST_FOLDERS = 500


def in_use(slot: Slot) -> PairChoice | None:
    status = slot.status
    return PairChoice(status.model, status.draft_model) if isinstance(status, EngineInfo) else None


def activity(slot: Slot) -> Json:
    """Gives the part that changes from moment to moment."""
    status = slot.status
    attempt = slot.attempt
    current = in_use(slot)
    # With no model loaded, the status is the progress. It goes on after a cancel, to load the old pair.
    progress = (attempt and attempt.progress) if isinstance(status, EngineInfo | Failed) else status
    offer = None
    if not current and not (attempt and attempt.choice == QUICK_START.choice()):
        left = progress.total - progress.done if progress and progress.in_bytes else 0
        if (left or not progress) and ((size := inventory.bytes_to_download(QUICK_START)) < left or not left):
            offer = QUICK_START.choice()._asdict() | {"download": size and size_in_words(size)}
    return {
        "current": current and current._asdict(),
        "coming": attempt and attempt.choice and attempt.choice._asdict(),
        "progress": progress
        and {
            "label": progress.label,
            "amount": progress_amount(progress),
            "share": progress.done / progress.total if progress.total else None,
            "downloading": progress.in_bytes,
        },
        "cancellable": attempt is not None,
        "problem": slot.switch_problem if current else "",
        "failure": status.message if isinstance(status, Failed) and not attempt else "",
        "quick_start": offer,
        "measured": slot.loader.machine is not None,
    }


def library(slot: Slot) -> Json:
    machine = slot.loader.machine
    current = in_use(slot)
    best = slot.loader.recommended_pair()
    on_gpu = bool(machine and machine.device.is_gpu)
    facts = [f"{size_in_words(free_disk_bytes())} free on disk"]
    if machine:
        facts.insert(
            0, f"{machine.device.name} with {size_in_words(machine.free_bytes)} of memory for models"
        )
    return {
        "machine": " · ".join(facts),
        "cache": str(cache_root()),
        "shared": inventory.SHARED,
        "pairs": [
            _pair(slot, pair) | {"recommended": pair == best}
            for pair in sorted(PAIRS, key=lambda each: _place(each, on_gpu))
        ],
        "stored": [
            {
                "model": model.name,
                "draft": DRAFT_FOR.get(model.name),
                "size": size_in_words(model.size),
                "ready": model.ready,
                "in_use": bool(current and model.name in current.names()),
            }
            for model in inventory.stored_models()
        ],
    }


def _place(pair: KnownPair, on_gpu: bool) -> tuple[bool, int]:
    return pair.target.for_gpu != on_gpu, pair.target.download_bytes


def _pair(slot: Slot, pair: KnownPair) -> Json:
    fits = True
    memory = ""
    if machine := slot.loader.machine:
        try:
            setting, needed = machine.fit([model.spec for model in pair])
            memory = _memory(needed, setting.quant)
        except DraftlightError as error:
            fits = False
            memory = str(error)
    has_run = all(model.has_run for model in pair)
    size = inventory.bytes_to_download(pair)
    return pair.choice()._asdict() | {
        "download": size and "about " * (not has_run) + size_in_words(size),
        "licence": ", ".join(dict.fromkeys(model.licence for model in pair)),
        "has_run": has_run,
        "slow_here": bool(machine and pair.target.for_gpu and not machine.device.is_gpu),
        "fits": fits,
        "memory": memory,
    }


def _memory(needed: int, quant: str) -> str:
    return f"{size_in_words(needed)} of memory {'unquantised' if quant == 'none' else f'at {quant}'}"


def verdict(checked: "CheckedPair") -> Json:
    size = checked.download_bytes
    fit = checked.fit
    return checked.choice()._asdict() | {
        "download": size and size_in_words(size),
        "memory": _memory(fit.needed, fit.setting.quant),
    }


def folder_listing(name: str) -> Json:
    """A page cannot learn a path from the browser's own picker, so the server lists folders."""
    folder = (own_folder(name) or Path.home()).resolve()
    try:
        inside = [
            path for path in folder.iterdir() if not path.name.startswith(".") and own_folder(str(path))
        ]
    except OSError as error:
        raise DraftlightError(f"Cannot open {folder}: {error.strerror}.") from error
    inside.sort(key=lambda path: path.name.casefold())
    return {
        "path": str(folder),
        "parent": None if folder.parent == folder else str(folder.parent),
        "more": max(len(inside) - MOST_FOLDERS, 0),
        "folders": [
            {"name": path.name, "path": str(path), "is_model": os.path.lexists(path / "config.json")}
            for path in inside[:MOST_FOLDERS]
        ],
    }
