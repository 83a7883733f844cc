"""An inbox queues a call's replies one after another, and carries their events from the engine's thread."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from fastapi import Request

from draftlight_backend import requests
from draftlight_backend.events import Event, Failed, Finished, Unavailable
from draftlight_backend.serving.line import Job
from draftlight_backend.serving.worker import QueueFull, Worker
from draftlight_models.errors import DraftlightError

from .errors import ApiError
from .traffic import Exchange

# Clients send a request again after a 503, which would undo the Stop.
STOPPED = 400, "The reply was stopped on Draftlight's page.", None, "stopped"


class Inbox:
    """Each reply is queued only when the one before has ended, so that others get their turns between."""

    def __init__(
        self,
        http: Request,
        worker: Worker,
        model: str,
        asked: Iterator[requests.Request],
        exchange: Exchange,
    ) -> None:
        self._worker = worker
        self._model = model
        self._asked = asked
        self._exchange = exchange
        self._steering = exchange.steering
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._first: Event | None = None
        self._submit_next()
        self._watcher = self._loop.create_task(self._cancel_on_disconnect(http))

    async def wait_for_start(self, most_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(most_s):
                self._first = await self._next_event()

    async def events(self) -> AsyncIterator[tuple[int, Event]]:
        """Yields each event with the index of its reply."""
        index = 0
        if self._first:
            yield index, self._first
        while True:
            event = await self._next_event()
            yield index, event
            if isinstance(event, Finished):
                index += 1
                if not self._submit_next():
                    return

    def _submit_next(self) -> bool:
        if (request := next(self._asked, None)) is None:
            return False
        try:
            self._worker.submit(Job(request, self._steering, self._deliver, self._model))
        except QueueFull as error:
            raise ApiError(429, str(error), code="queue_full") from error
        except DraftlightError as error:
            raise ApiError(503, str(error)) from error
        return True

    def _deliver(self, event: Event) -> None:
        with contextlib.suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _next_event(self) -> Event:
        """Raises in place of an event that ends the reply badly."""
        event = await self._events.get()
        self._exchange.note(event)
        match event:
            case Unavailable(message):
                raise ApiError(503, message, code="model_loading")
            case Failed(message):
                raise ApiError(500, message)
            case Finished(reason="cancelled") if self._exchange.was_stopped:
                raise ApiError(*STOPPED)
            case Finished(reason="cancelled"):
                raise ApiError(503, "The reply was cancelled.")
        return event

    async def _cancel_on_disconnect(self, http: Request) -> None:
        # The server also reports a disconnect once the response is complete, which ends this task.
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._steering.cancelled = True
