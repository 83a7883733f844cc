"""Front ends load and switch pairs through a `Loader`. It imports torch on use, so the page starts early."""

import contextlib
import importlib
import threading
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from draftlight_backend.machine.findings import Findings
from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import DoesNotFit, DraftlightError, HubUnreachable, NoSuchDevice
from draftlight_models.hub.catalog import DRAFT_FOR
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.own_models import remember_loaded
from draftlight_models.hub.sources import is_downloaded
from draftlight_models.progress import Progress, Report

from . import remembered

if TYPE_CHECKING:
    from draftlight_backend.planning.hardware import Machine
    from draftlight_backend.reply.engine import ReplyEngine

    from .checking import CheckedPair

Overrides = Mapping[str, Any]  # fields of RunSettings, which go before the flags and model.json


class Loader:
    """A choice of None stands for the pair that the options name. Their other fields hold for every pair."""

    def __init__(self, flags: LoadOptions, for_page: bool = False) -> None:
        """The saved settings hold for the page, and for any other front end that names no model."""
        self.flags = flags
        self._for_page = for_page
        self.options = remembered.with_saved_settings(flags) if for_page or flags.model is None else flags
        self.machine: Machine | None = None  # as it was before the last load
        self.first_pair: PairChoice | None = None  # what a choice of None has turned out to mean
        self._why_set_aside = ""
        self._other_devices: dict[str, Machine] = {}
        self._last_findings = Findings()
        self._probing = threading.Lock()

    def check(self, choice: PairChoice, report: Report, **overrides: Any) -> "CheckedPair":
        """Fetches only small files. It touches no model, so any thread may call it."""
        machine = self.machine_for(overrides, report)
        from .checking import check_pair

        # Left unnamed, the catalogue's draft gives way to lookup when the hub cannot be reached.
        draft = None if choice.draft == DRAFT_FOR.get(choice.model) else choice.draft
        options = replace(machine.options, model=choice.model, draft_model=draft)
        return check_pair(replace(options, load_draft=bool(choice.draft)), machine, Findings(), report)

    def download(self, choice: PairChoice, report: Report, **overrides: Any) -> PairChoice:
        """Does all that can be done while the old pair still answers. Any thread may call it."""
        checked = self.check(choice, report, **overrides)
        found = checked.choice()
        try:
            checked.download(report)
        except HubUnreachable:
            if found.draft != DRAFT_FOR.get(found.model) or not is_downloaded(found.model):
                raise
        return found if checked.leaves_draft_out else found._replace(draft=found.draft or choice.draft)

    def load(self, choice: PairChoice | None, report: Report, **overrides: Any) -> "ReplyEngine":
        """Call this on the thread that will own the models, once the old pair has been dropped."""
        if choice:
            remembered.refuse_missing([choice.model])  # `download` has fetched it, unless it has gone since
        elif self.flags.model is None:
            remembered.refuse_missing_choice()  # before torch, which takes seconds
        if self._last_findings.too_many_bytes:
            with contextlib.suppress(DoesNotFit):  # with no smaller plan, the old one is better than none
                return self._load(choice, report, overrides)
        try:
            return self._load(choice, report, overrides)
        except DoesNotFit as error:
            if choice or overrides or not self._set_saved_settings_aside(error):
                raise
        return self._load(choice, report, overrides)

    def machine_for(self, overrides: Overrides | None, report: Report) -> "Machine":
        """Gives the machine as a load would find it, or with None as the last one did. For any thread."""
        machine = self.machine or self._probe(overrides or {}, report, afresh=False)
        options = machine.options if overrides is None else replace(self.options, **overrides)
        if not _goes_by(machine, options.device):
            machine = replace(self._other_device(options.device, report), memory=machine.memory)
        return replace(machine, options=options)

    def release_memory(self) -> None:
        """Call this once the last reference to a pair has gone."""
        from draftlight_backend.machine.device import release_memory

        release_memory()

    def has_probed(self, device: str) -> bool:
        return device in self._other_devices or bool(self.machine and _goes_by(self.machine, device))

    def _load(self, choice: PairChoice | None, report: Report, overrides: Overrides) -> "ReplyEngine":
        machine = self._probe(overrides, report, afresh=True)
        from .default_pair import with_default_pair
        from .pipeline import load_engine

        if (too_many := self._last_findings.too_many_bytes) and machine.helpers:
            machine = self.machine = machine.after_running_out(too_many)
        self._last_findings = Findings()
        findings = deepcopy(machine.findings)
        if self._why_set_aside and not overrides:
            findings.tell(f"The settings chosen under Models are not in use. {self._why_set_aside}")
        if choice:
            options = replace(machine.options, draft_model=None, load_draft=True)
            options = remembered.with_pair_on_disk(options, choice, findings)
        else:
            options = with_default_pair(machine.options, machine, findings)
            self.first_pair = remembered.pair_named_by(options)
        engine = load_engine(options, report, replace(machine, findings=findings))
        self._last_findings = engine.pair.fast_paths.findings
        with contextlib.suppress(DraftlightError):  # a folder that cannot be written to
            if not choice and self.flags.model is None:
                remembered.note_that_it_ran(engine.info.model)
            if self._for_page:
                remember_loaded(engine.names)
        return engine

    def _set_saved_settings_aside(self, error: DraftlightError) -> bool:
        """Goes back to the flags alone. Returns False if that changes nothing."""
        if self.options == self.flags:
            return False
        self.options = self.flags
        self._why_set_aside = str(error)
        return True

    def _probe(self, overrides: Overrides, report: Report, afresh: bool) -> "Machine":
        if not self.machine:
            report(Progress("Starting PyTorch"))
        with self._probing:
            # This brings torch. The lock keeps two threads from importing it at once.
            importlib.import_module(".pipeline", __package__)
            from draftlight_backend.machine.device import check_device_name, release_memory

            from .probe import probe_machine

            if afresh and self.machine:
                release_memory()
            if afresh or not self.machine:
                try:
                    if self.flags.device == "auto" and "device" not in overrides:
                        check_device_name(self.options.device)  # it is the saved one, which may have gone
                except NoSuchDevice as error:
                    self._set_saved_settings_aside(error)
                self.machine = probe_machine(replace(self.options, **overrides), report)
                self._other_devices.clear()
            return self.machine

    def _other_device(self, name: str, report: Report) -> "Machine":
        from .probe import probe_machine

        with self._probing:
            if name not in self._other_devices:
                options = replace(self.options, device=name, quant="auto")
                self._other_devices[name] = probe_machine(options, report)
            return self._other_devices[name]


def _goes_by(machine: "Machine", device: str) -> bool:
    """A GPU that holds our models is not probed again, since their memory would count as taken."""
    is_its_place = device == str(machine.device.place)
    return device == machine.options.device or is_its_place or (device == "auto" and machine.device.is_gpu)
