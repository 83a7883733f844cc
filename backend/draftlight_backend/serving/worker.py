"""The thread that owns the models. Replies and switches queue for it. Importing this imports no torch."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from draftlight_backend.events import EngineInfo, Event, Failed, Finished, Stats
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions, Request, Steering
from draftlight_models.errors import DraftlightError

from .slot import CLOSED, POLL_S, Attempt, Load, Slot, Status, failure_of

MAX_QUEUED = 64  # replies waiting or running


class QueueFull(DraftlightError):
    pass


@dataclass(frozen=True, eq=False)
class Job:
    request: Request
    steering: Steering
    deliver: Callable[[Event], None]  # called on the worker's thread, so it must be quick


class Worker:
    def __init__(self, load: Load, on_status: Callable[[Status], None], loader: Loader | None = None) -> None:
        """`load` gives the first pair, and `loader` those that are switched to."""
        self._queue: queue.SimpleQueue[Job | Attempt | None] = queue.SimpleQueue()
        self.slot = Slot(load, loader or Loader(LoadOptions()), on_status, self._queue.put)
        self._unfinished: dict[Job, str | None] = {}  # each with the model that it was sent to
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="draftlight-engine", daemon=True)

    @property
    def status(self) -> Status:
        return self.slot.status

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        """The job's last event is Finished or Failed. Jobs sent during loading wait for it."""
        with self._lock:
            if self.slot.closing:
                raise DraftlightError(CLOSED)
            if sum(not other.steering.cancelled for other in self._unfinished) >= MAX_QUEUED:
                raise QueueFull(f"{MAX_QUEUED} replies are queued already. Try again shortly.")
            self._unfinished[job] = self.slot.model
            self._queue.put(job)

    def events(self, request: Request, steering: Steering) -> Iterator[Event]:
        """Queues a reply and waits for its events. Raises in place of Failed; cancels if it is abandoned."""
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.submit(Job(request, steering, inbox.put))
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    event = inbox.get(timeout=POLL_S)
                    if isinstance(event, Failed):
                        raise DraftlightError(event.message)
                    yield event
                    if isinstance(event, Finished):
                        return
        finally:
            steering.cancelled = True

    def wait_until_loaded(self) -> EngineInfo:
        return self.slot.wait_until_loaded()

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        if not (engine := self.slot.engine):
            raise DraftlightError("No model is loaded.")
        return engine.whole_prompt(request)

    def close(self, timeout: float) -> bool:
        """Cancels everything. False if the thread is still busy, as it is while torch is imported."""
        self.slot.close()
        with self._lock:
            for job in self._unfinished:
                job.steering.cancelled = True
            self._queue.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while work := self._next_work():
            if isinstance(work, Job):
                self.slot.settle()
                self._run(work)
                with self._lock:
                    del self._unfinished[work]
            else:
                self.slot.take_up(work)
        self.slot.engine = None

    def _next_work(self) -> Job | Attempt | None:
        while True:
            is_compiling = getattr(self.slot.settle(), "compiling", None)
            try:
                return self._queue.get(timeout=POLL_S if is_compiling else None)
            except queue.Empty:
                self.slot.advance_compiling()

    def _run(self, job: Job) -> None:
        was_switched = self._unfinished[job] not in (None, self.slot.model)
        if not (engine := self.slot.engine):
            job.deliver(self.slot.why_empty)
        elif job.steering.cancelled:
            job.deliver(Finished("cancelled", (), Stats()))
        elif isinstance(job.request.raw_prompt, tuple) and was_switched:
            job.deliver(Failed("The model was switched after this prompt was tokenised. Send it again."))
        else:
            try:
                for event in engine.reply(job.request, job.steering):
                    job.deliver(event)
            except Exception as error:  # one failed reply must not end the thread
                job.deliver(failure_of(error))
