"""The worker is the thread that owns the models. Replies and switches queue for it. It imports no torch."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from draftlight_backend.events import Closed, EngineInfo, Event, Failed, Finished, Stats, Unavailable
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import Request, Speculation, Steering
from draftlight_models.errors import Cancelled, DraftlightError

from .slot import CLOSED, POLL_S, Attempt, Slot, Status, message_of

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

MAX_QUEUED = 64  # replies waiting or running


class QueueFull(DraftlightError):
    pass


class NoModel(DraftlightError):
    """No model is loaded just now, as in the middle of a switch."""


@dataclass(frozen=True, eq=False)
class Job:
    request: Request
    steering: Steering
    deliver: Callable[[Event], None]  # called on the worker's thread, so it must be quick
    model: str | None = None  # the model that must answer, if the request was tokenised for one


@dataclass(frozen=True, eq=False)
class Task:
    """A task is work other than a reply that needs the models. It must heed its steering itself."""

    work: Callable[["ReplyEngine"], None]
    steering: Steering
    result: Future[None]


class Worker:
    def __init__(self, loader: Loader, on_status: Callable[[Status], None]) -> None:
        self._queue: queue.SimpleQueue[Job | Task | Attempt | None] = queue.SimpleQueue()
        self.slot = Slot(loader, on_status, self._queue.put)
        self._unfinished: set[Job | Task] = set()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="draftlight-engine", daemon=True)

    @property
    def status(self) -> Status:
        return self.slot.status

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job | Task) -> None:
        """The job's last event is Finished or Failed. Jobs sent during loading wait for it."""
        with self._lock:
            if self.slot.closing:
                raise DraftlightError(CLOSED)
            if sum(not other.steering.cancelled for other in self._unfinished) >= MAX_QUEUED:
                raise QueueFull(f"{MAX_QUEUED} replies are queued already. Try again shortly.")
            self._unfinished.add(job)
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

    def with_models(self, work: Callable[["ReplyEngine"], None], steering: Steering) -> None:
        """Queues the work behind any replies, and waits until it ends, or is cancelled before its turn."""
        result: Future[None] = Future()
        self.submit(Task(work, steering, result))
        while not (steering.cancelled and result.cancel()):
            with contextlib.suppress(TimeoutError):
                return result.result(POLL_S)
        raise Cancelled("Cancelled.")

    def forget(self, chat_id: str) -> None:
        """Drops what is held of a chat. That waits for the replies before it, since one may be the chat's."""
        self._queue.put(Task(lambda engine: engine.forget(chat_id), Steering(Speculation()), Future()))

    def wait_until_loaded(self) -> EngineInfo:
        return self.slot.wait_until_loaded()

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        return self.engine().whole_prompt(request)

    def engine(self) -> "ReplyEngine":
        """Other threads may use its tokenizer and template, but never its models."""
        if engine := self.slot.engine:
            return engine
        raise NoModel("No model is loaded.")

    def close(self, timeout: float) -> bool:
        """Cancels everything. Returns False if the thread is still busy, as it is while torch is imported."""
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
            if isinstance(work, Attempt):
                self.slot.take_up(work)
                continue
            self.slot.settle()
            if isinstance(work, Job):
                self._run(work)
            else:
                self._run_task(work)
            with self._lock:
                self._unfinished.discard(work)
            self.slot.plan_again_if_needed()
        self.slot.engine = None

    def _next_work(self) -> Job | Task | Attempt | None:
        self.slot.settle()
        return self._queue.get()

    def _run_task(self, task: Task) -> None:
        if not task.result.set_running_or_notify_cancel():
            return
        try:
            if not self.slot.engine:
                raise NoModel(self.slot.why_empty)
            task.work(self.slot.engine)
            task.result.set_result(None)
        except Exception as error:  # only its words go on, since its traceback holds the models
            task.result.set_exception(DraftlightError(message_of(error)))

    def _run(self, job: Job) -> None:
        engine = self.slot.engine
        if not engine and self.slot.closing:
            job.deliver(Closed(CLOSED))
        elif not engine:
            job.deliver(Unavailable(self.slot.why_empty))
        elif job.steering.cancelled:
            job.deliver(Finished("cancelled", (), Stats()))
        elif job.model not in (None, self.slot.model):
            job.deliver(Unavailable("The model was switched while this request waited. Send it again."))
        else:
            try:
                for event in engine.reply(job.request, job.steering):
                    job.deliver(event)
            except Exception as error:  # one failed reply must not end the thread
                job.deliver(Failed(message_of(error)))
