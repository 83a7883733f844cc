"""This words what a pair would take on this machine, and finds settings for one that is too large."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from draftlight_backend.loading.remembered import settings_of
from draftlight_backend.serving.slot import Slot
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DoesNotFit, DraftlightError
from draftlight_models.hub.choice import RunSettings
from draftlight_models.hub.sources import locate
from draftlight_models.progress import ignore_progress, size_in_words

if TYPE_CHECKING:
    from draftlight_backend.planning.hardware import Fit, Machine

Json = dict[str, Any]
OTHER_VOCABULARY = "another vocabulary, so lower acceptance"
SHORT_CONTEXT = 2048  # the shortest that is suggested


class Estimate(NamedTuple):
    needed: int = 0  # in bytes; 0 if the pair cannot run at all
    precision: str = ""
    context: int = 0
    problem: str = ""  # why it would not load
    placement: Json | None = None  # on a machine with a card


def machine_of(slot: Slot) -> "Machine | None":
    """A load that is under way probes the machine itself, so this does not wait for it."""
    if slot.attempt and not slot.loader.machine:
        return None
    return slot.loader.machine_for(slot.overrides, ignore_progress)


def settings_in_force(slot: Slot) -> RunSettings:
    return settings_of(slot.loader.options)._replace(**slot.overrides)


def spec_of(name: str) -> ModelSpec:
    return locate(name, ignore_progress).reader.spec()


def estimate(machine: "Machine", specs: Sequence[ModelSpec], settings: RunSettings | None = None) -> Estimate:
    from draftlight_backend.backends.interface import NetworkPlan  # torch has come with the machine

    if settings:
        machine = replace(machine, options=replace(machine.options, **settings._asdict()))
    try:
        fit = machine.fit(specs)
    except DoesNotFit as error:
        free = size_in_words(error.free or machine.free_bytes)
        return Estimate(
            error.needed, problem=f"Needs {size_in_words(error.needed)} of memory; {free} is free"
        )
    except DraftlightError as error:
        return Estimate(problem=str(error))
    quant, context = fit.setting
    backend = machine.budget(specs).backend_for(quant)
    precision = "unquantised" if quant == "none" else backend.precision(NetworkPlan(specs[0], quant))
    needed = fit.forecast.gpu_bytes + fit.forecast.host_bytes if fit.forecast else fit.needed
    return Estimate(needed, precision, context, placement=_placement(machine, fit, specs))


def _placement(machine: "Machine", fit: "Fit", specs: Sequence[ModelSpec]) -> Json | None:
    from draftlight_backend.planning.plan import split_in_words

    if not (forecast := fit.forecast):
        return None

    def bar(name: str, used: int, room: int, on_host: bool) -> Json:
        words = f"{size_in_words(used)} of {size_in_words(room)}"
        return {"name": name, "share": used / room, "words": words, "on_host": on_host}

    bars = [bar("GPU", forecast.gpu_bytes, sum(card.device.free_bytes for card in machine.cards), False)]
    if forecast.host_bytes:
        bars.append(bar("Main memory", forecast.host_bytes, machine.host_room, True))
    plain = f", or {forecast.plain_tok_s:.0f} without speculation" * (forecast.tok_s > forecast.plain_tok_s)
    left_out = "A drafter is left out, since its memory is worth more." * (list(fit.specs) != list(specs))
    sentences = (f"Predicted: {forecast.tok_s:.0f} tok/s{plain}.", split_in_words(fit), left_out)
    return {"bars": bars, "words": " ".join(filter(None, sentences))}


def fit_of(machine: "Machine | None", specs: Sequence[ModelSpec]) -> Json:
    """Until the machine has been probed, every pair counts as fitting."""
    if not machine:
        return {"fits": True, "memory": ""}
    found = estimate(machine, specs)
    if found.problem:
        label = machine.file_type_that_fits(specs[0]) if found.needed else None
        problem = f"{found.problem}. A {label} file of it would fit" if label else found.problem
        return {"fits": False, "memory": problem, "smaller": _smaller(machine, specs)}
    storage = specs[0].storage
    precision = "" if storage and storage.label == found.precision else f" ({found.precision})"
    return {
        "fits": True,
        "memory": f"{size_in_words(found.needed)} of memory{precision}",
        "placement": found.placement,
    }


def _smaller(machine: "Machine", specs: Sequence[ModelSpec]) -> Json | None:
    """Gives the least change of settings under which the pair fits."""
    now = settings_of(machine.options)
    for quant, context in (
        (now.quant, None),
        ("auto", now.context),
        ("auto", None),
        ("auto", SHORT_CONTEXT),
        ("int4", None),
        ("int4", SHORT_CONTEXT),
    ):
        settings = RunSettings(now.device, quant, context)
        found = estimate(machine, specs, settings)
        if not found.problem:
            words = f"{found.precision} and a context of {found.context:,}, in {size_in_words(found.needed)}"
            return {"settings": settings._asdict(), "words": f"It fits with {words}"}
    return None
