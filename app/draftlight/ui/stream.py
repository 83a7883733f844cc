"""Server-sent patches that keep a tab current. Gradio's own queue falls behind a fast reply on a busy CPU."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from draftlight_backend.events import EngineInfo
from draftlight_backend.worker import Status, Worker

from .chat import Chat, Chats, Turn
from .view import model_label, status_banner, turn_pieces

FRAME_S = 0.05


class Screen:
    """What one connection has been sent, so that only changes follow."""

    def __init__(self) -> None:
        self._state: dict[str, object] = {}
        self._pieces: dict[Turn, list[str]] = {}
        self._complete: set[Turn] = set()

    def patch(self, chat: Chat, status: Status) -> dict[str, object]:
        turns = list(chat.turns)
        state = {
            "count": len(turns),
            "busy": chat.running() is not None,
            "problem": chat.problem,
            "banner": status_banner(status),
            "model": model_label(status),
            "ready": isinstance(status, EngineInfo),
        }
        patch = {name: value for name, value in state.items() if self._state.get(name) != value}
        self._state = state
        self._complete.intersection_update(turns)
        self._pieces = {turn: self._pieces.get(turn, []) for turn in turns}
        changes = [
            change for index, turn in enumerate(turns) if (change := self._change(index, turn, status))
        ]
        return patch | {"turns": changes} if changes else patch

    def _change(self, index: int, turn: Turn, status: Status) -> dict[str, object] | None:
        if turn in self._complete:
            return None
        if turn.ending:
            self._complete.add(turn)
        old, new = self._pieces[turn], turn_pieces(turn, status)
        if old == new:
            return None
        self._pieces[turn] = new
        changed = {place: piece for place, piece in enumerate(new) if old[place : place + 1] != [piece]}
        return {"index": index, "length": len(new), "pieces": changed}


async def patches(chats: Chats, tab: str, worker: Worker, closing: Callable[[], bool]) -> AsyncIterator[str]:
    screen = Screen()
    while not closing():
        if patch := screen.patch(chats.of(tab), worker.status):
            yield f"data: {json.dumps(patch)}\n\n"
        await asyncio.sleep(FRAME_S)
