"""Every experiment has a thread of its own, shows its progress, can be cancelled, and has a view."""

import logging
import threading
from html import escape

from draftlight_backend.requests import Speculation, Steering
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.progress import Progress

log = logging.getLogger(__name__)


class Experiment:
    KIND = ""

    def __init__(self) -> None:
        self.progress: Progress | None = Progress("Waiting for the model")  # None once it is over
        self._ended_by = ""
        self._steering = Steering(Speculation())
        self._cancelled = False

    def start(self) -> None:
        threading.Thread(target=self._run_to_the_end, name=f"draftlight-{self.KIND}", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled = self._steering.cancelled = True

    def html(self) -> str:
        if progress := self.progress:
            value = f'value="{progress.done}" max="{progress.total}"' if progress.total else ""
            state = (
                f'<div class="dl-loading"><span>{escape(progress.label)}</span>'
                '<button type="button" data-lab-cancel>Cancel</button>'
                f'<progress {value} aria-label="Progress"></progress></div>'
            )
        else:
            state = f'<p class="dl-note">{escape(self._ended_by)}</p>' if self._ended_by else ""
        name = "running" if progress else "over"
        return f'<div data-state="{name}">{state}</div>{self._results(not progress)}'

    def _run(self) -> None:
        raise NotImplementedError

    def _results(self, is_over: bool) -> str:
        raise NotImplementedError

    def _check_wanted(self) -> None:
        if self._cancelled:
            raise Cancelled("Cancelled.")

    def _run_to_the_end(self) -> None:
        try:
            self._run()
        except DraftlightError as error:
            self._ended_by = str(error)
        except Exception as error:
            log.exception("An experiment failed")
            self._ended_by = f"Unexpected {type(error).__name__}: {error}"
        self.progress = None
