"""This applies model.json to a load's options, and keeps unfinished downloads in it. It imports no torch."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from draftlight_backend.machine.findings import Findings
from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import DraftlightError
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.choice import (
    PairChoice,
    Remembered,
    RunSettings,
    load_remembered,
    save_choice,
    save_fields,
    update_remembered,
)
from draftlight_models.hub.identity import lasting_name
from draftlight_models.hub.sources import is_downloaded

CHOOSE_AGAIN = "Choose a model under Models in the app, or name one with --model."
MOST_PAUSED = 8


def read() -> Remembered:
    """A file that cannot be read is reported by the load, and by the next choice."""
    try:
        return load_remembered()
    except DraftlightError:
        return Remembered(first_run=False)


def settings_of(options: LoadOptions) -> RunSettings:
    return RunSettings(options.device, options.quant, options.context)


def with_saved_settings(options: LoadOptions) -> LoadOptions:
    """A flag goes before the setting of the same name."""
    with contextlib.suppress(DraftlightError):  # a value that only a later version knows
        return replace(options, **read().settings.given() | settings_of(options).given())
    return options


def refuse_missing_choice() -> None:
    """Another model is never downloaded in place of the one that was chosen."""
    if (chosen := read().chosen) and not is_downloaded(chosen.model):
        raise DraftlightError(
            f"The model last chosen is no longer on disk: {chosen.model}. "
            f"It may have been moved or removed, or its drive unplugged. {CHOOSE_AGAIN}"
        )


def refuse_missing(names: Iterable[str]) -> None:
    """Call this for models that are expected on disk, whose loading would otherwise download them."""
    for name in names:
        if not is_downloaded(name):
            raise DraftlightError(f"{name} is no longer on disk. It may have been moved or removed.")


def with_pair(options: LoadOptions, pair: PairChoice) -> LoadOptions:
    """The options' own draft, or their wish for none, goes before the pair's."""
    draft = options.draft_model or pair.draft
    return replace(
        options, model=pair.model, draft_model=draft, load_draft=options.load_draft and bool(draft)
    )


def with_pair_on_disk(options: LoadOptions, pair: PairChoice, findings: Findings) -> LoadOptions:
    """Leaves out a draft that is not on disk, and says so."""
    if pair.draft and options.load_draft and not options.draft_model and not is_downloaded(pair.draft):
        findings.tell(
            f"Drafting by context lookup: the draft {pair.draft} is not on disk. "
            "Once it can be reached, choose the pair again under Models."
        )
        pair = PairChoice(pair.model)
    return with_pair(options, pair)


def pair_named_by(options: LoadOptions) -> PairChoice:
    assert options.model is not None
    model = lasting_name(options.model)
    draft = (options.draft_model or DRAFT_FOR.get(model)) if options.load_draft else None
    return PairChoice(model, draft and lasting_name(draft))


def note_that_it_ran(model: str) -> None:
    """Ends the first run, after a start that named no model. That may have finished a pending choice."""
    pending = read().pending
    if pending and pending.model == model and is_on_disk(pending):
        save_choice(pending)
    save_fields(first_run=False)


def is_on_disk(pair: PairChoice) -> bool:
    return all(map(is_downloaded, pair.names()))


def unfinished_pairs() -> list[PairChoice]:
    """Lists the pairs that were chosen and still have something to download, the latest first."""
    saved = read()
    return [pair for pair in (saved.pending, *saved.paused) if pair and not is_on_disk(pair)]


def set_pending(pair: PairChoice) -> None:
    update_remembered(lambda saved: replace(_with_paused(saved, saved.pending), pending=pair))


def give_up(pair: PairChoice | None, can_resume: bool) -> None:
    def change(saved: Remembered) -> Remembered:
        if pair and saved.pending and saved.pending.model == pair.model:
            saved = replace(saved, pending=None)
        return _with_paused(saved, pair) if can_resume else saved

    update_remembered(change)


def forget(name: str) -> None:
    """Call this when a model is removed, so that no later start or Resume brings it back."""

    def change(saved: Remembered) -> Remembered:
        chosen = saved.chosen
        if chosen and name in chosen.names():
            chosen = None if name == chosen.model else PairChoice(chosen.model)
        pending = None if saved.pending and name in saved.pending.names() else saved.pending
        paused = tuple(each for each in saved.paused if name not in each.names())
        return replace(saved, chosen=chosen, pending=pending, paused=paused)

    update_remembered(change)


def _with_paused(saved: Remembered, pair: PairChoice | None) -> Remembered:
    if not pair or is_on_disk(pair):
        return saved
    others = [each for each in saved.paused if each.model != pair.model]
    return replace(saved, paused=(pair, *others)[:MOST_PAUSED])
