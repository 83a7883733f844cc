"""Server-sent patches keep a tab current. Gradio's own queue falls behind a fast reply on a busy CPU."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from starlette.concurrency import run_in_threadpool

from draftlight.chats.records import Turn
from draftlight.chats.storage.keeper import Keeper
from draftlight_backend.events import EngineInfo

from ..tabs import Tab, Tabs
from ..texts import stamps_of, texts_of
from ..views.models.activity import activity
from ..views.reply_text import ReplyText
from ..views.surroundings import (
    context_meter,
    model_label,
    note,
    status_banner,
    waiting_for,
)
from ..views.traffic import TrafficView
from ..views.turn import Pieces, Place, TurnView
from ..views.unsent import Boxes
from .pacing import pace_for

Patch = dict[str, object]


@dataclass
class Drawn:
    view: TurnView
    text: ReplyText
    pieces: Pieces = field(default_factory=dict)
    state: object = None  # what the pieces were made from
    has_figures: bool = False  # until then the footer may say that the turn waits


class Screen:
    """A screen holds what one connection has been sent, so that only changes follow."""

    def __init__(self, tabs: Tabs) -> None:
        self._tabs = tabs
        self._state: Patch = {}
        self._drawn: dict[Turn, Drawn] = {}
        self._boxes = Boxes()
        self._traffic = TrafficView(tabs.traffic)
        self._tree: object = None
        self._branch: list[Turn] = []
        self._versions: dict[str | None, list[str]] = {}
        self._frames = 0  # since the figures were drawn
        self._activity: tuple[object, Patch] = (None, {})  # with what it was made from

    def patch(self, tab: Tab) -> Patch:
        conversation = tab.conversation
        status = self._tabs.worker.status
        keeper = self._tabs.keeper
        running = conversation.running  # read first, since an ended reply must be whole
        record = conversation.record
        if (tree := (record, record.leaf, len(record.turns))) != self._tree:
            self._tree = tree
            self._branch = conversation.shown()
            self._versions = defaultdict(list)
            for turn in list(record.turns.values()):
                self._versions[turn.parent].append(turn.id)
        turns = self._branch[-tab.turns_shown :]
        earlier = len(self._branch) - len(turns)
        state: Patch = {
            "launch": self._tabs.launch,
            "chat": {"id": record.id, "saved": bool(turns), "title": record.title},
            "preset": record.preset,
            "typed": {"chat": record.id, "stamps": stamps_of(texts_of(conversation))},
            "order": [turn.id for turn in turns],
            "earlier": earlier,
            "busy": running is not None,
            "banner": status_banner(status) + (note(keeper.problem, "dl-error") if keeper.problem else ""),
            "model": model_label(status),
            "ready": status.model if isinstance(status, EngineInfo) else None,
            "models": self._models(),
            "context": context_meter(self._branch, status),
            "unsent": {"chat": record.id, "boxes": self._boxes.of(conversation, status)},
            "api": self._traffic.html(tab.shown_exchange),
            "api-busy": sum(not each.status for each in self._tabs.traffic.exchanges),
            "listed": keeper.changes,
            "lab": {kind: experiment.html() for kind, experiment in tab.experiments.items()},
        }
        is_same_reply = all(self._state.get(name) == state[name] for name in ("order", "busy"))
        self._frames = (self._frames + 1) % pace_for(running, status).figures_every if is_same_reply else 0
        if self._frames:
            state["context"] = self._state["context"]
        self._drawn = {
            turn: self._drawn.get(turn) or Drawn(TurnView(turn), ReplyText(turn)) for turn in turns
        }

        changes = {}
        left_out = turns[-1].left_out if turns else 0
        for index, turn in enumerate(turns, start=earlier):
            waiting = waiting_for(running, status) if running and running.turn is turn else ""
            place = Place(waiting, tuple(self._versions[turn.parent]), turn is turns[-1], index < left_out)
            if change := _change(self._drawn[turn], turn, place, keeper, text_only=bool(self._frames)):
                changes[turn.id] = change
        state["chosen-k"] = self._drawn[turns[-1]].view.timeline.auto_k() if turns else None
        patch: Patch = {name: value for name, value in state.items() if self._state.get(name, ...) != value}
        self._state = state
        return patch | {"turns": changes} if changes else patch

    def _models(self) -> Patch:
        """It reads the disk, so it is made again only when the slot changes, or each second with no model."""
        slot = self._tabs.worker.slot
        attempt = slot.attempt
        second = isinstance(slot.status, EngineInfo) or int(time.monotonic())
        source = (
            slot.status,
            slot.loader.machine is None,
            attempt,
            attempt and attempt.progress,
            slot.error,
            slot.overrides,
            second,
        )
        if source != self._activity[0]:
            self._activity = (source, activity(slot))
        return self._activity[1]


def _change(drawn: Drawn, turn: Turn, place: Place, keeper: Keeper, text_only: bool) -> Patch:
    state = (place, turn.ending, turn.stats, len(turn.tokens), len(turn.rounds), len(turn.notices))
    if state == drawn.state:
        return {}
    if text_only and drawn.has_figures and not turn.ending:
        return {**drawn.text.changes(keeper.marks(turn))}
    drawn.has_figures = turn.stats.decode_tok_s is not None
    old = drawn.pieces
    new = drawn.view.pieces(place)
    drawn.pieces = new
    drawn.state = state
    change: Patch = {**drawn.text.changes(keeper.marks(turn))}
    for name, pieces in new.items():
        if (before := old.get(name)) != pieces:
            changed = {at: piece for at, piece in enumerate(pieces) if (before or [])[at : at + 1] != [piece]}
            change[name] = [len(pieces), changed]
    return change


def _event(screen: Screen, tab: Tab) -> bytes:
    if not (patch := screen.patch(tab)):
        return b""
    # Unlike `dumps`, this lets other threads run while it writes a long chat.
    return f"data: {''.join(json.JSONEncoder().iterencode(patch))}\n\n".encode()


async def patches(tabs: Tabs, tab_id: str, closing: Callable[[], bool]) -> AsyncIterator[bytes]:
    """Renders in a thread, so that the server goes on answering however long a chat takes to draw."""
    screen = Screen(tabs)
    with tabs.of(tab_id).followed():
        while not closing():
            if event := await run_in_threadpool(_event, screen, tab := tabs.of(tab_id)):
                yield event
            await asyncio.sleep(pace_for(tab.conversation.running, tabs.worker.status).frame_s)
