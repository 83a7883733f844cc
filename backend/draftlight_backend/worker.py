"""The thread that owns the models. Replies queue for it. Importing this does not import torch."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Progress, Report

from .events import EngineInfo, Event, Failed, Finished, Stats
from .requests import Request, Steering

log = logging.getLogger(__name__)

IDLE_S = 0.2  # between two looks at a background compilation
MAX_QUEUED = 64  # replies waiting or running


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


class Worker:
    def __init__(self, load: Callable[[Report], Replier], on_status: Callable[[Status], None]) -> None:
        self.status: Status = Progress("Starting")
        self.skip_compiling = False  # any thread may set it
        self._load = load
        self._on_status = on_status
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._unfinished: set[Job] = set()
        self._lock = threading.Lock()
        self._loaded = threading.Event()
        self._engine: Replier | None = None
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
            self._unfinished.add(job)
            self._jobs.put(job)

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
        while not self._loaded.wait(IDLE_S):
            pass
        if isinstance(status := self.status, Failed):
            raise DraftlightError(status.message)
        assert isinstance(status, EngineInfo)
        return status

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        if not (engine := self._engine):
            raise DraftlightError("No model is loaded.")
        return engine.whole_prompt(request)

    def close(self, timeout: float) -> bool:
        """Cancels everything. False if the thread is still busy, as it is during a download."""
        with self._lock:
            self._closing = True
            for job in self._unfinished:
                job.steering.cancelled = True
            self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        engine: Replier | Failed
        try:
            self._engine = engine = self._load(self._set_status)
        except Exception as error:
            engine = _failure(error)
        while job := self._next_job(engine):
            self._run(engine, job)
            with self._lock:
                self._unfinished.remove(job)
        self._engine = None

    def _next_job(self, engine: Replier | Failed) -> Job | None:
        while True:
            self._set_status(status := engine if isinstance(engine, Failed) else engine.info)
            self._loaded.set()
            try:
                return self._jobs.get(timeout=IDLE_S if getattr(status, "compiling", None) else None)
            except queue.Empty:
                assert not isinstance(engine, Failed)
                try:
                    engine.advance_compiling(self.skip_compiling)
                except Exception:  # the next reply meets the same fault, and tells its user
                    log.exception("Taking up the compiled steps failed")

    def _run(self, engine: Replier | Failed, job: Job) -> None:
        if isinstance(engine, Failed):
            job.deliver(engine)
        elif job.steering.cancelled:
            job.deliver(Finished("cancelled", (), Stats()))
        else:
            try:
                for event in engine.reply(job.request, job.steering):
                    job.deliver(event)
            except Exception as error:  # one failed reply must not end the thread
                job.deliver(_failure(error))

    def _set_status(self, status: Status) -> None:
        if status != self.status:
            self.status = status
            self._on_status(status)


def _failure(error: Exception) -> Failed:
    if isinstance(error, DraftlightError):
        return Failed(str(error))
    log.error("Unexpected error", exc_info=error)
    return Failed(f"Unexpected {type(error).__name__}: {error}")
