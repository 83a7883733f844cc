"""The thread that owns the models. Replies queue for it. Importing this does not import torch."""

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


class Replier(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def advance_compiling(self, skip: bool = False) -> None: ...

    def reply(self, request: Request, steering: Steering) -> Iterator[Event]: ...


Status = Progress | EngineInfo | Failed  # loading, ready, or unable to load


@dataclass(frozen=True)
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
        self._current: Job | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="draftlight-engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        """The job's last event is Finished or Failed. Jobs sent during loading wait for it."""
        self._jobs.put(job)

    def close(self, timeout: float) -> bool:
        """Cancels everything. False if the thread is still busy, as it is during a download."""
        self._closing = True
        if job := self._current:
            job.steering.cancelled = True
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        engine: Replier | Failed
        try:
            engine = self._load(self._set_status)
        except Exception as error:
            engine = _failure(error)
        while job := self._next_job(engine):
            self._current = job
            self._run(engine, job)

    def _next_job(self, engine: Replier | Failed) -> Job | None:
        while True:
            self._set_status(status := engine if isinstance(engine, Failed) else engine.info)
            try:
                return self._jobs.get(timeout=IDLE_S if getattr(status, "compiling", None) else None)
            except queue.Empty:
                assert not isinstance(engine, Failed)
                engine.advance_compiling(self.skip_compiling)

    def _run(self, engine: Replier | Failed, job: Job) -> None:
        if isinstance(engine, Failed):
            job.deliver(engine)
        elif job.steering.cancelled or self._closing:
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
