"""The chats of the open tabs, held in memory."""

import threading
from collections import OrderedDict

from draftlight_backend.events import Event, Failed, Finished, Notice, Prefill, Round, Stats, Token
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.worker import Job, Worker
from draftlight_models.errors import DraftlightError
from draftlight_models.message import Message

from ..settings import ReplySettings
from .render import ReplyRenderer

REMEMBERED_TABS = 100


class Turn:
    """A message and its reply. The worker's thread writes; others only read."""

    def __init__(self, message: str, speculation: Speculation) -> None:
        self.message = message
        self.steering = Steering(speculation)
        self.tokens: list[Token] = []
        self.notices: list[str] = []
        self.stats = Stats()
        self.prefill: Prefill | None = None
        self.ending: Finished | Failed | None = None
        self.renderer = ReplyRenderer()

    def receive(self, event: Event) -> None:
        if isinstance(event, Round | Finished):
            self.tokens += event.tokens
            self.stats = event.stats
        elif isinstance(event, Prefill):
            self.prefill = event
        elif isinstance(event, Notice):
            self.notices.append(event.text)
        if isinstance(event, Finished | Failed):
            self.ending = event

    def messages(self) -> list[Message]:
        if reply := "".join(token.text for token in self.tokens):
            return [Message("user", self.message), Message("assistant", reply)]
        # A message that was refused, as too long perhaps, must not spoil the next one.
        return [] if isinstance(self.ending, Failed) else [Message("user", self.message)]


class Chat:
    def __init__(self, worker: Worker) -> None:
        self.turns: list[Turn] = []
        self.problem = ""  # why the last message was not sent
        self._worker = worker
        self._sending = threading.Lock()

    def running(self) -> Turn | None:
        return next((turn for turn in self.turns[-1:] if turn.ending is None), None)

    def send(self, message: str, settings: ReplySettings, speculation: Speculation) -> None:
        with self._sending:
            if (running := self.running()) and not running.steering.cancelled:
                raise DraftlightError("A reply is still being written. Wait for it, or press Stop.")
            history = [earlier for turn in self.turns for earlier in turn.messages()]
            request = settings.request([*history, Message("user", message)], Sampling())
            turn = Turn(message, speculation)
            self._worker.submit(Job(request, turn.steering, turn.receive))
            self.turns.append(turn)

    def steer(self, speculation: Speculation) -> None:
        if turn := self.running():
            turn.steering.speculation = speculation

    def stop(self) -> None:
        if turn := self.running():
            turn.steering.cancelled = True

    def clear(self) -> None:
        self.stop()
        self.turns, self.problem = [], ""


class Chats:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._by_tab: OrderedDict[str, Chat] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, tab: str) -> Chat:
        with self._lock:
            if tab not in self._by_tab:
                self._by_tab[tab] = Chat(self._worker)
            self._by_tab.move_to_end(tab)
            if len(self._by_tab) > REMEMBERED_TABS:
                self._by_tab.popitem(last=False)[1].stop()
            return self._by_tab[tab]
