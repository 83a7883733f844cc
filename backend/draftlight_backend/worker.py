"""The thread that owns the models. Replies and switches queue for it. Importing this imports no torch."""

import contextlib
import gc
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from draftlight_models.choice import Choice, remember
from draftlight_models.errors import Cancelled, DraftlightError
from draftlight_models.progress import Progress, Report

from .events import EngineInfo, Event, Failed, Finished, Stats
from .loader import Loader
from .requests import LoadOptions, Request, Steering

log = logging.getLogger(__name__)

IDLE_S = 0.2  # between two looks at a background compilation
MAX_QUEUED = 64  # replies waiting or running
CANCELLED = "Cancelled. Choose a model under Models; a download goes on from where it stopped."


class QueueFull(DraftlightError):
    pass


class Replier(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def advance_compiling(self, skip: bool = False) -> None: ...

    def whole_prompt(self, request: Request) -> tuple[int, ...]: ...

    def reply(self, request: Request, steering: Steering) -> Iterator[Event]: ...


Status = Progress | EngineInfo | Failed  # loading, ready, or unable to load


@dataclass(frozen=True, eq=False)
class Job:
    request: Request
    steering: Steering
    deliver: Callable[[Event], None]  # called on the worker's thread, so it must be quick


Load = Callable[[Report], Replier]


@dataclass(eq=False)
class Attempt:
    """A pair on its way in: the first one, or a switch."""

    choice: Choice | None = None  # None for the first
    progress: Progress = field(default_factory=lambda: Progress("Starting"))
    downloaded: threading.Event = field(default_factory=threading.Event)
    cancelled: bool = False

    def report(self, progress: Progress) -> None:
        if self.cancelled:
            raise Cancelled(CANCELLED)
        self.progress = progress


class Worker:
    def __init__(self, load: Load, on_status: Callable[[Status], None], loader: Loader | None = None) -> None:
        """`load` gives the first pair, and `loader` those that are switched to."""
        self.status: Status = Progress("Starting")
        self.skip_compiling = False  # any thread may set it
        self.loader = loader or Loader(LoadOptions())
        first = Attempt()
        first.downloaded.set()  # `load` downloads for itself
        self.attempt: Attempt | None = first
        self.switch_problem = ""  # what went wrong in the last switch, if the app still has a model
        self._load = load  # gives the current pair again, after a switch that failed
        self._on_status = on_status
        self._queue: queue.SimpleQueue[Job | Attempt | None] = queue.SimpleQueue()
        self._unfinished: dict[Job, str | None] = {}  # each with the model that it was sent to
        self._lock = threading.Lock()
        self._loaded = threading.Event()
        self._engine: Replier | None = None
        self._model: str | None = None  # the last to have loaded
        self._why_no_engine = Failed(CANCELLED)  # why there is no engine
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="draftlight-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        """The job's last event is Finished or Failed. Jobs sent during loading wait for it."""
        with self._lock:
            if self._closing:
                raise DraftlightError("The engine has been closed.")
            if sum(not other.steering.cancelled for other in self._unfinished) >= MAX_QUEUED:
                raise QueueFull(f"{MAX_QUEUED} replies are queued already. Try again shortly.")
            self._unfinished[job] = self._model
            self._queue.put(job)

    def events(self, request: Request, steering: Steering) -> Iterator[Event]:
        """Queues a reply and waits for its events. Raises in place of Failed; cancels if it is abandoned."""
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.submit(Job(request, steering, inbox.put))
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    event = inbox.get(timeout=IDLE_S)  # on Windows, Ctrl-C cannot interrupt an endless wait
                    if isinstance(event, Failed):
                        raise DraftlightError(event.message)
                    yield event
                    if isinstance(event, Finished):
                        return
        finally:
            steering.cancelled = True

    def wait_until_loaded(self) -> EngineInfo:
        while not self._loaded.wait(IDLE_S) or isinstance(status := self.status, Progress):
            pass
        if isinstance(status, Failed):
            raise DraftlightError(status.message)
        return status

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        if not (engine := self._engine):
            raise DraftlightError("No model is loaded.")
        return engine.whole_prompt(request)

    def switch(self, choice: Choice) -> None:
        """Takes the place of any load under way. The current pair answers until the new one is on disk."""
        attempt = Attempt(choice)
        with self._lock:
            if self._closing:
                raise DraftlightError("The engine has been closed.")
            if self.attempt:
                self.attempt.cancelled = True
            self.attempt, self.switch_problem = attempt, ""
            self._queue.put(attempt)  # wakes a thread that has no model, to show the progress
        threading.Thread(target=self._download, args=(attempt, choice), daemon=True).start()

    def cancel_loading(self) -> None:
        with self._lock:
            if self.attempt:
                self.attempt.cancelled = True
                self._why_no_engine, self.attempt = Failed(CANCELLED), None

    def close(self, timeout: float) -> bool:
        """Cancels everything. False if the thread is still busy, as it is while torch is imported."""
        with self._lock:
            self._closing = True
            for job in self._unfinished:
                job.steering.cancelled = True
            self._queue.put(None)
        self.cancel_loading()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _download(self, attempt: Attempt, choice: Choice) -> None:
        try:
            attempt.choice = self.loader.download(choice, attempt.report)
            attempt.report(Progress("Waiting for the reply to end"))
        except Exception as error:
            self._end(attempt, _failure(error))
        else:
            attempt.downloaded.set()
            self._queue.put(attempt)

    def _serve(self) -> None:
        while work := self._next_work():
            if isinstance(work, Job):
                self._await_engine()
                self._run(work)
                with self._lock:
                    del self._unfinished[work]
            elif work is self.attempt and work.downloaded.is_set():
                self._take_up(work)
        self._engine = None

    def _next_work(self) -> Job | Attempt | None:
        while True:
            self._await_engine()
            self._set_status(status := self._engine.info if self._engine else self._why_no_engine)
            self._loaded.set()
            try:
                return self._queue.get(timeout=IDLE_S if getattr(status, "compiling", None) else None)
            except queue.Empty:
                self._advance_compiling(self.skip_compiling)

    def _await_engine(self) -> None:
        """Holds replies back while there is no model and one is on its way."""
        while not self._engine and (attempt := self.attempt):
            self._set_status(attempt.progress)
            if attempt.downloaded.wait(IDLE_S):
                self._take_up(attempt)

    def _advance_compiling(self, skip: bool) -> None:
        try:
            if self._engine:
                self._engine.advance_compiling(skip)
        except Exception:  # the next reply meets the same fault, and tells its user
            log.exception("Taking up the compiled steps failed")

    def _take_up(self, attempt: Attempt) -> None:
        """Frees the old pair first, so that the new one's precision is chosen with all the memory in hand."""

        def report(progress: Progress) -> None:
            attempt.report(progress)
            self._set_status(progress)

        load = partial(self.loader.load, attempt.choice) if attempt.choice else self._load
        if had_engine := self._engine is not None:
            self._set_status(Progress("Freeing the old model"))
            self._advance_compiling(skip=True)
            self._engine, self.skip_compiling = None, False
            gc.collect()
        failure = self._try(load, report)
        if not failure and attempt.choice:
            try:
                remember(attempt.choice)
            except DraftlightError as error:
                self.switch_problem = f"This choice will not be remembered: {error}"
        if failure and had_engine and not self._closing:
            gc.collect()
            if also := self._try(self._load, self._set_status):
                self._why_no_engine = failure = Failed(
                    f"{failure.message} The old model failed too: {also.message}"
                )
        self._end(attempt, failure)

    def _try(self, load: Load, report: Report) -> Failed | None:
        try:
            self._engine = load(report)
        except Exception as error:
            return _failure(error)
        self._load, self._model = load, self._engine.info.model
        return None

    def _end(self, attempt: Attempt, failure: Failed | None) -> None:
        with self._lock:
            if attempt is not self.attempt:
                return
            if failure:
                self._why_no_engine = failure
                self.switch_problem = f"The model was not changed. {failure.message}" if self._model else ""
            self.attempt = None

    def _run(self, job: Job) -> None:
        if not (engine := self._engine):
            job.deliver(self._why_no_engine)
        elif job.steering.cancelled:
            job.deliver(Finished("cancelled", (), Stats()))
        elif isinstance(job.request.raw_prompt, tuple) and self._unfinished[job] not in (None, self._model):
            job.deliver(Failed("The model was switched after this prompt was tokenised. Send it again."))
        else:
            try:
                for event in engine.reply(job.request, job.steering):
                    job.deliver(event)
            except Exception as error:  # one failed reply must not end the thread
                job.deliver(_failure(error))

    def _set_status(self, status: Status) -> None:
        if status != self.status:
            if isinstance(status, Progress):
                self._loaded.clear()
            self.status = status
            self._on_status(status)


def _failure(error: Exception) -> Failed:
    if isinstance(error, DraftlightError):
        return Failed(str(error))
    log.error("Unexpected error", exc_info=error)
    return Failed(f"Unexpected {type(error).__name__}: {error}")
