"""The worker is the thread that owns the models. Replies and switches queue for it. It imports no torch."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from draftlight_backend.events import (
    Closed,
    EngineInfo,
    Event,
    Failed,
    Finished,
    Paused,
    Resumed,
    Stats,
    Unavailable,
)
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import Request, Steering, never
from draftlight_backend.running.prompt_files import ChatFiles
from draftlight_models.errors import Cancelled, DraftlightError

from .line import Job, Quit, Task, Unload, Work, next_in, runs_alone
from .slot import CLOSED, POLL_S, Attempt, Slot, Status, message_of

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

MAX_QUEUED = 64  # replies waiting or running
TURN_S = 1.0
TURN_TO_COPYING = 20  # a turn lasts at least this many times as long as its caches took to come back


class QueueFull(DraftlightError):
    pass


class NoModel(DraftlightError):
    """No model is loaded just now, as in the middle of a switch."""


class Worker:
    def __init__(
        self, loader: Loader, on_status: Callable[[Status], None], idle_s: float | None = None
    ) -> None:
        """After `idle_s` with nothing to do, it frees the models."""
        self._queue: queue.SimpleQueue[Work | str] = queue.SimpleQueue()  # a text names a chat to forget
        self._line: list[Work] = []  # what has left the queue; only the thread touches it
        self._to_forget: set[str] = set()
        self._idle_s = idle_s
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
        """Drops what is held of a chat: its files at once, and all of it when its replies have ended."""
        ChatFiles(chat_id).delete()
        self._queue.put(chat_id)

    def unload(self) -> None:
        """Frees the models once the replies before it have ended. Whatever needs them loads them again."""
        self._queue.put(Unload())

    def wait_until_loaded(self) -> EngineInfo:
        return self.slot.wait_until_loaded()

    def whole_prompt(self, request: Request) -> tuple[int, ...]:
        return self.engine().whole_prompt(request)

    def engine(self) -> "ReplyEngine":
        """Other threads may use its tokenizer and template, but never its models."""
        if engine := self.slot.engine:
            return engine
        self.slot.wake()
        raise NoModel(
            "The model is loading. Try again in a moment." if self.slot.attempt else "No model is loaded."
        )

    def close(self, timeout: float) -> bool:
        """Cancels everything. Returns False if the thread is still busy, as it is while torch is imported."""
        self.slot.close()
        with self._lock:
            for job in self._unfinished:
                job.steering.cancelled = True
            self._queue.put(Quit())
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while not isinstance(work := self._next_work(), Quit):
            if isinstance(work, Attempt):
                self.slot.take_up(work)
            elif isinstance(work, Unload):
                self.slot.unload()
            elif self._take_turn(work):
                with self._lock:
                    self._unfinished.discard(work)
                self.slot.plan_again_if_needed()
            else:
                self._gather()
                self._line.append(work)
        self.slot.engine = None

    def _next_work(self) -> Work:
        while True:
            self.slot.settle()
            self._gather()
            self._forget_ended_chats()
            if work := next_in(self._line):
                self._line.remove(work)
                return work
            try:
                self._line_up(self._queue.get(timeout=self._idle_s))
            except queue.Empty:
                if not self.slot.attempt:
                    return Unload()

    def _gather(self) -> None:
        while not self._queue.empty():
            self._line_up(self._queue.get())

    def _line_up(self, work: Work | str) -> None:
        if isinstance(work, str):
            self._to_forget.add(work)
        elif not isinstance(work, Attempt) or work.downloaded.is_set():  # or it will be queued again
            self._line.append(work)

    def _forget_ended_chats(self) -> None:
        in_use = {work.request.chat_id for work in self._line if isinstance(work, Job)}
        for chat_id in self._to_forget - in_use:
            ChatFiles(chat_id).delete()
            if self.slot.engine:
                self.slot.engine.forget(chat_id)
        self._to_forget &= in_use

    def _take_turn(self, work: Job | Task) -> bool:
        """Says whether the work has ended."""
        if not work.steering.cancelled:
            self.slot.wake()
        self.slot.settle()
        if isinstance(work, Job):
            return self._run_job(work)
        self._run_task(work)
        return True

    def _run_job(self, job: Job) -> bool:
        began = time.monotonic()
        length = TURN_S

        def is_turn_over() -> bool:
            self._gather()
            is_due = time.monotonic() >= began + length
            return is_due and not runs_alone(job) and next_in(self._line, job) is not None

        job.steering.is_turn_over = is_turn_over
        job.events = job.events or self._events_of(job)
        try:
            for event in job.events:
                if isinstance(event, Paused):
                    return False
                if isinstance(event, Resumed):
                    length = max(TURN_S, TURN_TO_COPYING * (time.monotonic() - began))
                else:
                    job.has_finished |= isinstance(event, Finished)
                    job.deliver(event)
        except Exception as error:  # one failed reply must not end the thread
            message = message_of(error)
            if not job.has_finished:
                job.deliver(Failed(message))
        finally:
            job.steering.is_turn_over = never  # a front end may keep the steering, and with it the job
        job.events = None
        return True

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

    def _events_of(self, job: Job) -> Iterator[Event]:
        engine = self.slot.engine
        if not engine and self.slot.closing:
            yield Closed(CLOSED)
        elif job.steering.cancelled and (engine or self.slot.model):
            yield Finished("cancelled", (), Stats())
        elif not engine:
            yield Unavailable(self.slot.why_empty)
        elif job.model not in (None, self.slot.model):
            yield Unavailable("The model was switched while this request waited. Send it again.")
        else:
            yield from engine.reply(job.request, job.steering)
