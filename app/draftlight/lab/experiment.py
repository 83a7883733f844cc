"""Every experiment has a thread of its own, shows its progress, can be cancelled, and has a view."""

import logging
import secrets
import threading
from collections.abc import Iterator
from dataclasses import replace
from html import escape

from draftlight_backend.events import Event
from draftlight_backend.requests import Request, Speculation, Steering
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.progress import Progress

log = logging.getLogger(__name__)

PROMPT_SHOWN = 160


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

    def _events(self, worker: Worker, request: Request, speculation: Speculation) -> Iterator[Event]:
        self._steering = steering = Steering(speculation)
        self._check_wanted()
        for event in worker.events(request, steering):
            self._check_wanted()
            yield event

    def _run_to_the_end(self) -> None:
        try:
            self._run()
        except DraftlightError as error:
            self._ended_by = str(error)
        except Exception as error:
            log.exception("An experiment failed")
            self._ended_by = f"Unexpected {type(error).__name__}: {error}"
        self.progress = None


def repeatable(request: Request, most_tokens: int) -> Request:
    """Gives the request a seed, so that under the coupled rule every run writes the same text."""
    seed = secrets.randbits(32) if request.sampling.seed is None else request.sampling.seed
    return replace(request, sampling=replace(request.sampling, seed=seed), max_tokens=most_tokens)


def prompt_line(request: Request) -> str:
    text = " ".join(request.messages[-1].content.split())
    shown = text if len(text) <= PROMPT_SHOWN else text[:PROMPT_SHOWN] + "…"
    return f'<p class="dl-prompt">{escape(shown)}</p>'
