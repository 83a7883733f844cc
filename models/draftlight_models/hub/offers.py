"""This lists the GGUF models of one repository or folder for a picker, and downloads none of them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.usual_storage import stored_as
from draftlight_models.errors import Cancelled, DraftlightError, HubUnreachable
from draftlight_models.progress import Report

from .sources import is_downloaded, locate
from .variants import SeveralVariants, Variant, titles_of

HEADERS_TRIED = 2  # on the hub, for each model
MOST_MODELS_READ = 8  # on the hub, where a header is a download of several megabytes

Finding = ModelSpec | DraftlightError


@dataclass(frozen=True)
class VariantOffer:
    name: str  # as --model takes it
    label: str  # its type, such as Q4_K_M, or else its file
    size: int  # in bytes
    is_downloaded: bool
    spec: ModelSpec | None  # None if it cannot run, or its header was not read
    problem: str  # why it cannot run


def offers_of(several: SeveralVariants, report: Report) -> list[VariantOffer]:
    """Gives the smallest first, and last those that cannot run. If none can, it raises the reason."""
    choices = several.choices
    on_disk = {name: _read_on_disk(name, report) for name in choices if is_downloaded(name)}
    findings = _estimates(choices, on_disk, report) | on_disk
    errors = [each for each in findings.values() if isinstance(each, DraftlightError)]
    if len(errors) == len(choices):
        raise errors[0]
    offers = []
    for (name, variant), title in zip(choices.items(), titles_of(list(choices.values())), strict=True):
        found = findings.get(name)
        spec, problem = (None, str(found)) if isinstance(found, DraftlightError) else (found, "")
        offers.append(VariantOffer(name, title, variant.size, name in on_disk, spec, problem))
    return sorted(offers, key=lambda each: bool(each.problem))


def _read_on_disk(name: str, report: Report) -> Finding:
    try:
        reader = locate(name, report).reader
        reader.check_weights()
    except DraftlightError as error:
        return error
    return reader.spec()


def _estimates(
    choices: Mapping[str, Variant], on_disk: Mapping[str, Finding], report: Report
) -> dict[str, Finding]:
    """One header of a model, with the types in its files' names, stands for all of those on the hub."""
    names_of = defaultdict(list)
    for name in sorted(choices, key=lambda name: choices[name].type != "Q4_K_M"):  # the surest to be readable
        if name not in on_disk:
            names_of[choices[name].model].append(name)
    known = {choices[name].model: found for name, found in on_disk.items() if isinstance(found, ModelSpec)}
    estimates: dict[str, Finding] = {}
    for model, names in list(names_of.items())[:MOST_MODELS_READ]:
        found = known.get(model) or _first_spec(names[:HEADERS_TRIED], report)
        for name in names:
            estimates[name] = stored_as(found, choices[name].type) if isinstance(found, ModelSpec) else found
    return estimates


def _first_spec(names: list[str], report: Report) -> Finding:
    try:
        return locate(names[0], report).reader.spec()
    except (Cancelled, HubUnreachable):
        raise
    except DraftlightError as error:  # the fault may be this file's alone
        return _first_spec(names[1:], report) if names[1:] else error
