"""Front ends load and switch pairs through a `Loader`. It imports torch on use, so the page starts early."""

import importlib
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from draftlight_backend.machine.findings import Findings
from draftlight_backend.requests import LoadOptions
from draftlight_models.hub.catalog import KnownPair
from draftlight_models.hub.choice import PairChoice
from draftlight_models.progress import Progress, Report

if TYPE_CHECKING:
    from draftlight_backend.machine.hardware import Machine
    from draftlight_backend.reply.engine import ReplyEngine

    from .checking import CheckedPair


class Loader:
    """A choice of None stands for the pair that the options name. Their other fields hold for every pair."""

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.machine: Machine | None = None  # as it was before the last load
        self._probing = threading.Lock()

    def check(self, choice: PairChoice, report: Report) -> "CheckedPair":
        """Fetches only small files. It touches no model, so any thread may call it."""
        machine = self._probed(report, afresh=False)
        from .checking import check_pair

        return check_pair(self._options_for(choice), machine, Findings(), report)

    def download(self, choice: PairChoice, report: Report) -> PairChoice:
        """Does all that can be done while the old pair still answers. Any thread may call it."""
        checked = self.check(choice, report)
        checked.download(report)
        return checked.choice()

    def load(self, choice: PairChoice | None, report: Report) -> "ReplyEngine":
        """Call this on the thread that will own the models, once the old pair has been dropped."""
        machine = self._probed(report, afresh=True)
        from .pipeline import load_engine

        return load_engine(self._options_for(choice), report, machine)

    def recommended_pair(self) -> KnownPair | None:
        """Gives the catalogue's best pair for this machine, once that has been probed."""
        if not self.machine:
            return None
        from .default_pair import best_pair

        return best_pair(self.machine)

    def _options_for(self, choice: PairChoice | None) -> LoadOptions:
        if not choice:
            return self.options
        return replace(
            self.options, model=choice.model, draft_model=choice.draft, load_draft=bool(choice.draft)
        )

    def _probed(self, report: Report, afresh: bool) -> "Machine":
        if not self.machine:
            report(Progress("Starting PyTorch"))
        with self._probing:
            # This brings torch. The lock keeps two threads from importing it at once.
            importlib.import_module(".pipeline", __package__)
            from draftlight_backend.machine.device import release_memory

            from .probe import probe_machine

            if afresh and self.machine:
                release_memory()
            if afresh or not self.machine:
                self.machine = probe_machine(self.options, report)
            return self.machine
