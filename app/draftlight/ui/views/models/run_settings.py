"""This gives the pair in use, and the contexts, precisions and devices that it could run with."""

import contextlib
from functools import lru_cache

from draftlight_backend.events import EngineInfo
from draftlight_backend.loading import remembered
from draftlight_backend.requests import QUANTS
from draftlight_backend.serving.slot import Attempt, Slot
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.catalog import MODELS
from draftlight_models.hub.choice import PairChoice, RunSettings
from draftlight_models.hub.sources import is_downloaded
from draftlight_models.progress import ignore_progress, size_in_words

from .activity import in_use, pair_json
from .fitting import Estimate, Json, estimate, machine_of, settings_in_force, spec_of

CONTEXTS = [2**power for power in range(10, 21)]
QUANT_NAMES = {"auto": "Auto", "none": "Unquantised"}


def run_settings(slot: Slot, wanted: RunSettings | None) -> Json:
    """Each option gives the memory that the pair would take with it, and with the other two as wanted."""
    status = slot.status
    attempt = slot.attempt
    pair = (None if attempt else in_use(slot)) or slot.wanted.pair
    specs = _specs_of(pair, slot.latest) if pair else []
    probed = machine_of(slot)
    if not (pair and specs and probed):
        return {}
    in_force = settings_in_force(slot)
    wanted = wanted or in_force
    machine = slot.loader.machine_for(wanted._asdict(), ignore_progress)

    def option(name: str, value: str | int | None, label: str) -> Json:
        found = estimate(machine, specs, wanted._replace(**{name: value}))  # type: ignore[arg-type]
        if label == "Auto" and not found.problem:
            label += f" ({found.context:,})" if name == "context" else f" ({found.precision})"
        elif name == "quant" and not found.problem and found.precision != label.lower():
            label += f" (runs as {found.precision})"
        return _option(value, label, found)

    longest = specs[0].max_context
    contexts = {*(each for each in CONTEXTS if each < longest), longest, wanted.context or longest}
    found = estimate(machine, specs)
    free = f"the {size_in_words(machine.free_bytes)} of "
    saved = remembered.read().settings
    is_saved = saved._replace(**slot.overrides_for(wanted)) == saved
    info = status if isinstance(status, EngineInfo) and not attempt else None
    state = "Unloaded" if info and info.is_unloaded else "In use" if info else "Last tried"
    return pair_json(pair) | {
        "heading": "On its way" if attempt else state,
        "running": info and f"{info.path} · a context of {info.context:,} tokens",
        "reason": info.reason if info else probed.reason,
        "wanted": wanted._asdict(),
        "options": {
            "context": [
                option("context", None, "Auto"),
                *(option("context", each, f"{each:,} tokens") for each in sorted(contexts)),
            ],
            "quant": [option("quant", each, QUANT_NAMES.get(each, each)) for each in QUANTS],
            "device": _devices(slot, specs, wanted),
        },
        "fits": not found.problem,
        "memory": found.problem
        or f"Takes {size_in_words(found.needed)} of {'' if found.placement else free}memory",
        "placement": found.placement,
        "is_changed": wanted != in_force or not is_saved,
    }


def _option(value: str | int | None, label: str, found: Estimate) -> Json:
    memory = size_in_words(found.needed) if found.needed else ""
    remark = ("too large" if found.needed else "not possible") if found.problem else ""
    return {"value": value, "label": " · ".join(filter(None, (label, memory, remark)))}


def _devices(slot: Slot, specs: list[ModelSpec], wanted: RunSettings) -> list[Json]:
    """Trying a GPU takes seconds and some of its memory, so an idle one is tried only when picked."""
    from draftlight_backend.machine.device import device_names  # torch has come with the machine

    names = {"auto": "Auto", **device_names()}
    options = []
    for device, label in (names | {wanted.device: names.get(wanted.device, wanted.device)}).items():
        found = Estimate()
        if device in ("cpu", wanted.device) or len(names) == 2 or slot.loader.has_probed(device):
            machine = slot.loader.machine_for(wanted._replace(device=device)._asdict(), ignore_progress)
            found = estimate(machine, specs)
            label += f" ({machine.device.name})" if device == "auto" else ""
        options.append(_option(device, label, found))
    return options


@lru_cache(maxsize=1)
def _specs_of(pair: PairChoice, attempt: Attempt) -> list[ModelSpec]:
    """The files are read once for each attempt. A pair that is neither on disk nor known gives none."""
    with contextlib.suppress(DraftlightError, KeyError):
        return [spec_of(name) if is_downloaded(name) else MODELS[name].spec for name in pair.names()]
    return []
