"""This drafter copies from earlier replies, which may belong to other chats. They are held in memory only."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from draftlight_backend.requests import MAX_K

from .copying import NO_COPY, Copy, CopyingDrafter
from .suffixes import LONGEST_MATCH

HISTORY = "history"
PLACE_BITS = 18
MOST_TOKENS = 2**PLACE_BITS - 2 * LONGEST_MATCH  # in one scope; each takes 16 bytes
MOST_PLACES = 256  # of the latest that end in the same three tokens, which are then compared further back
# So much text holds most pairs of tokens by chance, so they say nothing and do not count in a match's length.
CHANCE_MATCH = 2
BORDER = -1  # between two replies
LOOK_BACK = np.arange(1, LONGEST_MATCH + 1)

Ids = TypeVar("Ids", int, NDArray[np.int64])


def _key(first: Ids, second: Ids, third: Ids) -> Ids:
    """Leaves room for a place in its low bits. A collision costs only a comparison."""
    return (((first * 1_000_003 + second) * 1_000_003 + third) & (2**44 - 1)) << PLACE_BITS


class ReplyIndex:
    """Holds the latest replies end to end, with their places sorted by the three tokens before each."""

    def __init__(self) -> None:
        self._replies: deque[tuple[str, NDArray[np.int32]]] = deque()  # each with its chat
        self._rebuild()

    def add(self, chat: str, reply: Sequence[int]) -> None:
        self._replies.append((chat, np.array([*reply[-MOST_TOKENS + 1 :], BORDER], np.int32)))
        excess = sum(len(tokens) for _, tokens in self._replies) - MOST_TOKENS
        while excess > 0:
            excess -= len(self._replies.popleft()[1])
        self._rebuild()

    def forget(self, chat: str) -> None:
        self._replies = deque(each for each in self._replies if each[0] != chat)
        self._rebuild()

    def copy_after(self, ending: list[int]) -> Copy:
        """Takes the longest match, and the latest of equals."""
        if len(ending) <= CHANCE_MATCH:
            return NO_COPY
        key = _key(*ending[-3:])
        first, end = self._sorted.searchsorted([key, key + 2**PLACE_BITS])
        if first == end:
            return NO_COPY
        places = self._sorted[max(first, end - MOST_PLACES) : end][::-1] - key
        backwards = ending[: -LONGEST_MATCH - 1 : -1]
        agrees = self._tokens[places[:, None] - LOOK_BACK[: len(backwards)]] == backwards
        lengths = agrees.cumprod(1).sum(1)
        best = lengths.argmax()
        copied = [*self._tokens[places[best] :][:MAX_K].tolist(), BORDER]
        length = int(lengths[best]) - CHANCE_MATCH
        return Copy(length, copied[: copied.index(BORDER)]) if length > 0 else NO_COPY

    def _rebuild(self) -> None:
        margin = np.full(LONGEST_MATCH, BORDER, np.int32)
        self._tokens = np.concatenate([margin, *(tokens for _, tokens in self._replies)])
        places = np.flatnonzero(self._tokens != BORDER)
        wide = self._tokens.astype(np.int64)
        self._sorted = np.sort(_key(wide[places - 3], wide[places - 2], wide[places - 1]) + places)


class HistoryDrafter(CopyingDrafter):
    """Each scope has an index of its own, or a reply's speed would tell one client what another was told."""

    name = HISTORY
    quotes_other_chats = True

    def __init__(self) -> None:
        self._indexes: defaultdict[str, ReplyIndex] = defaultdict(ReplyIndex)
        self._scope: str | None = None

    def enter_scope(self, scope: str | None) -> None:
        """With None it neither drafts nor keeps anything."""
        self._scope = scope

    @contextmanager
    def paused(self) -> Iterator[None]:
        scope = self._scope
        yield
        self._scope = scope

    def keep(self, chat: str, reply: Sequence[int]) -> None:
        if self._scope is not None and len(reply) > CHANCE_MATCH + 1:
            self._indexes[self._scope].add(chat, reply)

    def forget(self, chat: str) -> None:
        for index in self._indexes.values():
            index.forget(chat)

    def copies(self, tokens: list[int], path: Sequence[int] = ()) -> Iterator[Copy]:
        index = None if self._scope is None else self._indexes[self._scope]
        for depth in range(len(path) + 1):
            yield index.copy_after([*tokens[-LONGEST_MATCH:], *path[:depth]]) if index else NO_COPY
