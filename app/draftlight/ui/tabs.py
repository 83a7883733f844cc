"""This tracks what each browser tab has open. Tabs that open the same chat share it."""

import contextlib
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakSet, WeakValueDictionary

from draftlight.api.traffic import Traffic
from draftlight.chats.conversation import Conversation
from draftlight.chats.records import ChatRecord, Turn, new_id
from draftlight.chats.storage.keeper import Keeper
from draftlight.chats.storage.store import ChatGone, StoreError
from draftlight.lab.experiment import Experiment
from draftlight_backend.serving.worker import Worker

from .preferences import Preferences, TabSettings

MAX_TABS = 100
TURNS_AT_A_TIME = 25  # a long chat opens as quickly as a short one


@dataclass
class Tab:
    conversation: Conversation
    settings: TabSettings
    turns_shown: int = TURNS_AT_A_TIME
    experiments: dict[str, Experiment] = field(default_factory=dict)  # the latest of each kind
    steers: WeakSet[Conversation] = field(default_factory=WeakSet)  # the chats in which it began a reply
    written: dict[tuple[str, str], int] = field(default_factory=dict)  # the stamp of its last text, by box
    shown_exchange: int | None = None  # while the API view is open: the request whose reply it shows, or 0
    streams: int = 0  # of patches, one of which a page on show always follows
    is_hidden: bool = False  # such a page is still there, though it follows none
    has_left: bool = False  # a page is also hidden as it closes, and may say that last

    @property
    def is_present(self) -> bool:
        return bool(self.streams) or (self.is_hidden and not self.has_left)

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        self.has_left = False
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1

    def show(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.turns_shown = TURNS_AT_A_TIME

    def reveal(self, turn: Turn) -> None:
        """Shows this turn, though it be an old one or in another version."""
        if turn not in self.conversation.shown():
            self.conversation.show_version(turn)
        branch = self.conversation.shown()
        self.turns_shown = max(self.turns_shown, len(branch) - branch.index(turn))

    def change_setting(self, name: str, entered: object, edit: str | None = None) -> None:
        """A change of the speculation reaches the reply on show, and those that this tab began."""
        before = self.settings.speculation()
        self.settings.change(name, entered, edit, self.conversation)
        if (speculation := self.settings.speculation()) != before:
            for conversation in {self.conversation, *self.steers}:
                conversation.steer(speculation)

    def begin(self, experiment: Experiment) -> None:
        self.cancel_experiments()
        self.experiments = self.experiments | {experiment.KIND: experiment}
        experiment.start()

    def cancel_experiments(self) -> None:
        for experiment in self.experiments.values():
            experiment.cancel()


class Tabs:
    def __init__(self, worker: Worker, keeper: Keeper, preferences: Preferences) -> None:
        self.traffic = Traffic()
        self.worker = worker
        self.keeper = keeper
        self.preferences = preferences
        self._by_id: OrderedDict[str, Tab] = OrderedDict()
        self.launch = new_id()
        # A running reply's job holds on to its conversation, so a chat goes on with no tab on it.
        self._open: WeakValueDictionary[str, Conversation] = WeakValueDictionary()
        self._lock = threading.RLock()

    def of(self, tab_id: str) -> Tab:
        with self._lock:
            if tab_id not in self._by_id:
                self._by_id[tab_id] = Tab(self.new_chat(), TabSettings(self.preferences))
            self._by_id.move_to_end(tab_id)
            if len(self._by_id) > MAX_TABS:
                self._by_id.popitem(last=False)[1].cancel_experiments()
            return self._by_id[tab_id]

    def new_chat(self) -> Conversation:
        """A new chat that was left with an unsent message is in no list, so it is the next new chat."""
        with self._lock:
            on_show = {tab.conversation.record.id for tab in self._by_id.values() if tab.is_present}
            for chat_id in self.keeper.unstarted():
                with contextlib.suppress(StoreError):
                    if chat_id not in on_show and not (left := self.open(chat_id)).is_started():
                        self.preferences.renew(left)
                        return left
            return self._register(self.preferences.new_record())

    def open(self, chat_id: str) -> Conversation:
        with self._lock:
            if conversation := self._open.get(chat_id):
                return conversation
            conversation = self._register(self.keeper.unsaved(chat_id) or self.keeper.store.open(chat_id))
            conversation.wait_again()
            return conversation

    def open_or_begin(self, chat_id: str) -> Conversation:
        """A page can outlive the app with a new chat open, which had nothing to store until now."""
        with self._lock:
            try:
                return self.open(chat_id)
            except ChatGone:
                if not re.fullmatch("[0-9a-f]{16}", chat_id) or self.keeper.store.is_taken(chat_id):
                    raise
                return self._register(replace(self.preferences.new_record(), id=chat_id))

    def delete(self, chat_id: str) -> None:
        with self._lock:
            self.keeper.delete(chat_id)
            if conversation := self._open.pop(chat_id, None):
                conversation.stop()
            self.worker.forget(chat_id)
            for tab in self._by_id.values():
                if tab.conversation is conversation:
                    tab.show(self.new_chat())

    def _register(self, record: ChatRecord) -> Conversation:
        self._open[record.id] = conversation = Conversation(record, self.worker, self.keeper)
        return conversation
