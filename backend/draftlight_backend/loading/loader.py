"""The steps of a switch between pairs, under the command line's other options. Imports torch only on use."""

import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from draftlight_backend.requests import LoadOptions
from draftlight_models.errors import Cancelled, DraftlightError, UnsuitableDraft
from draftlight_models.hub.choice import Choice
from draftlight_models.progress import Progress, Report

if TYPE_CHECKING:
    from draftlight_backend.serving.slot import Replier
    from draftlight_models.hub.sources import ModelSource

    from .default_pair import Fit, Machine

OTHER_DRAFT = "Choose another draft, or draft by context lookup."


@dataclass(frozen=True)
class Checked:
    """A pair that will load, as far as can be told without its weights."""

    choice: Choice  # with hub ids for URLs, and absolute paths for folders
    sources: "list[ModelSource]"
    fit: "Fit"
    download_bytes: int


class Loader:
    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.machine: Machine | None = None  # as it was before the last load
        self._measuring = threading.Lock()  # also keeps two threads from importing torch at once

    def check(self, choice: Choice, report: Report) -> Checked:
        """Fetches only small files. It touches no model, so any thread may call it."""
        machine = self._measured(report, afresh=False)
        from draftlight_models.hub.sources import missing_weights, own_folder
        from draftlight_models.hub.transfer import bytes_held, check_disk
        from draftlight_models.text.template import ChatTemplate

        from .finding import find, find_draft

        found = [target := find(choice.model, report)]
        missing_weights([target.source])
        ChatTemplate(target.source.folder, target.tokenizer)
        if choice.draft:
            try:
                found.append(draft := find_draft(choice.draft, target, report, OTHER_DRAFT))
                missing_weights([draft.source])
            except Cancelled:
                raise
            except DraftlightError as error:
                raise UnsuitableDraft(str(error)) from error
        sources = [model.source for model in found]
        fit, missing = machine.fit([model.spec for model in found]), missing_weights(sources)
        check_disk(missing)
        names = [str(s.folder.resolve()) if own_folder(s.name) else s.name for s in sources]
        return Checked(Choice(*names), sources, fit, sum(file.size - bytes_held(file) for file in missing))

    def download(self, choice: Choice, report: Report) -> Choice:
        """All that can be done while the old pair still answers. Any thread may call it."""
        checked = self.check(choice, report)
        from draftlight_models.hub.sources import fetch_weights
        from draftlight_models.weights.checkpoint import Checkpoint

        fetch_weights(checked.sources, report)
        for source in checked.sources:
            Checkpoint(source.folder)  # refuses a file that is cut short
        return checked.choice

    def load(self, choice: Choice | None, report: Report) -> "Replier":
        """For the worker's thread, once the old pair is dropped. None is the command line's own pair."""
        self._measured(report, afresh=True)
        from .building import load_engine

        options = self.options
        if choice:
            options = replace(
                options, model=choice.model, draft_model=choice.draft, load_draft=choice.draft is not None
            )
        return load_engine(options, report)

    def _measured(self, report: Report, afresh: bool) -> "Machine":
        if not self.machine:
            report(Progress("Starting PyTorch"))
        with self._measuring:
            from draftlight_backend.machine.device import release_memory

            from . import building as loading  # noqa: F401 - imported under the lock
            from .default_pair import Machine

            if afresh and self.machine:
                release_memory()
            if afresh or not self.machine:
                self.machine = Machine.measure(self.options)
            return self.machine
