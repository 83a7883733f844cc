"""The prompt cache keeps copies of a model's cache in main memory, so that no chat need be read twice.

It also keeps the checkpoints that let a ring or a recurrent state go back to an earlier turn.
"""

from dataclasses import dataclass, field

from torch import Tensor

from draftlight_backend.planning.budget import MOST_CHATS
from draftlight_backend.steps.cache import Cache, SavedSlots, StateCheckpoint

MOST_CHECKPOINTS = 8  # for one chat
WORTH_COPYING = 32  # tokens; fewer are read again in a pass


@dataclass(eq=False)
class CachedChat:
    """Chats that begin alike share their segments and checkpoints."""

    tokens: list[int] = field(default_factory=list)  # empty for the present chat, whose tokens the runner has
    segments: list[SavedSlots] = field(default_factory=list)  # each holds until the next one's first slot
    num_copied: int = 0  # slots that the segments hold
    checkpoints: list[StateCheckpoint] = field(default_factory=list)
    scope: str = ""  # set as it is saved

    def up_to(self, length: int) -> "CachedChat":
        return CachedChat(
            [],
            [segment for segment in self.segments if segment.first < length],
            min(self.num_copied, length),
            [
                each._replace(length=min(each.length, length))
                for each in self.checkpoints
                if each.earliest <= length
            ],
        )


class PromptCache:
    def __init__(self, cache: Cache, budget_bytes: float) -> None:
        self._cache = cache
        self._budget_bytes = budget_bytes
        self._scope = ""
        self._live = CachedChat()
        self._saved: list[CachedChat] = []  # the least recently used first

    def held_bytes(self) -> int:
        copies: dict[int, list[Tensor]] = {}
        for chat in (self._live, *self._saved):
            copies |= {id(each.tensors): each.tensors for each in chat.segments}
            copies |= {id(each.tensors): each.tensors for each in chat.checkpoints}
        return sum(tensor.nbytes for tensors in copies.values() for tensor in tensors)

    def clear(self) -> None:
        self._live = CachedChat()
        self._saved = []

    def enter_scope(self, scope: str, cached: list[int]) -> list[int]:
        """Puts the chats of every other scope out of reach, and gives what is left of `cached`.

        A reply's cached share, and its speed, would otherwise tell one client what another has sent.
        """
        if scope == self._scope:
            return cached
        self.switch(cached, [], 0)
        self._scope = scope
        return []

    def reusable(self, cached: list[int], wanted: list[int], at_most: int) -> int:
        """Says how many of the wanted tokens `switch` would keep, where the cache now holds `cached`."""
        return self._best(cached, wanted, at_most)[1]

    def switch(self, cached: list[int], wanted: list[int], at_most: int) -> int:
        """Makes the cache hold as many of the wanted tokens as it can without computing. Says how many."""
        source, length = self._best(cached, wanted, at_most)
        live = self._live
        if source is live and length == len(cached):
            return length
        needs_state = source is not live or length < self._cache.earliest_start
        checkpoint = _checkpoint_for(source, length) if needs_state and length else None
        shared = shared_prefix(cached, wanted)
        if len(cached) - shared >= WORTH_COPYING:
            self._save(live, cached)
        self._live = source.up_to(length)
        if source is not live:
            self._saved = [chat for chat in self._saved if chat is not source]
            if len(source.tokens) - length >= WORTH_COPYING:
                self._saved.append(source)
            self._restore_segments(source.segments, min(shared, length), length)
        if checkpoint:
            self._cache.restore_checkpoint(checkpoint)
        self._trim()
        return length

    def checkpoint(self, length: int, least_gap: int) -> None:
        """Keeps the rings and states after `length` tokens, unless the last checkpoint is too near."""
        checkpoints = self._live.checkpoints
        latest = checkpoints[-1].length if checkpoints else 0
        if self._cache.needs_checkpoints and length - latest >= least_gap:
            checkpoints.append(self._cache.save_checkpoint(length))
            self._trim()

    def _best(self, cached: list[int], wanted: list[int], at_most: int) -> tuple[CachedChat, int]:
        source = self._live
        best = min(shared_prefix(cached, wanted), at_most)
        if best < self._cache.earliest_start:
            best = _served(source, best)
        for chat in self._saved if at_most - best >= WORTH_COPYING else ():
            length = min(shared_prefix(chat.tokens, wanted), at_most) if chat.scope == self._scope else 0
            length = _served(chat, length) if self._cache.needs_checkpoints else length
            if length > best and (source is not self._live or length - best >= WORTH_COPYING):
                source = chat
                best = length
        return source, best

    def _save(self, chat: CachedChat, tokens: list[int]) -> None:
        """Copies only the slots that an earlier save has not."""
        if self._cache.segment_bytes(0, len(tokens)) >= self._budget_bytes:
            return
        self._saved = [
            other
            for other in self._saved
            if other.scope != self._scope or other.tokens != tokens[: len(other.tokens)]
        ]
        self._trim(room=self._cache.segment_bytes(chat.num_copied, len(tokens)))
        chat.tokens = list(tokens)
        chat.scope = self._scope
        if chat.num_copied < len(tokens):
            chat.segments.append(self._cache.save_segment(chat.num_copied, len(tokens)))
            chat.num_copied = len(tokens)
        if self._cache.needs_checkpoints:
            chat.checkpoints.append(self._cache.save_checkpoint(len(tokens)))
        self._saved.append(chat)

    def _restore_segments(self, segments: list[SavedSlots], num_present: int, length: int) -> None:
        first = max(sum(segment.first <= num_present for segment in segments) - 1, 0)
        for segment in segments[first:]:
            if segment.first < length:
                self._cache.restore_segment(segment)

    def _trim(self, room: int = 0) -> None:
        """Drops the oldest chats first. The present chat's latest checkpoint stays, whatever the budget."""
        live = self._live
        del self._saved[:-MOST_CHATS]
        while len(live.checkpoints) > MOST_CHECKPOINTS:
            _thin(live.checkpoints)
        while self.held_bytes() + room > self._budget_bytes:
            if self._saved:
                del self._saved[0]
            elif live.segments:
                live.segments = []
                live.num_copied = 0
            elif live.checkpoints[1:]:
                _thin(live.checkpoints)
            else:
                return


def _served(chat: CachedChat, length: int) -> int:
    """Gives the longest length, up to this one, that a checkpoint serves."""
    return max((min(each.length, length) for each in chat.checkpoints if each.earliest <= length), default=0)


def _checkpoint_for(chat: CachedChat, length: int) -> StateCheckpoint | None:
    return next((each for each in chat.checkpoints if each.earliest <= length <= each.length), None)


def _thin(checkpoints: list[StateCheckpoint]) -> None:
    """Drops the one that leaves the smallest gap for its age, since edits are mostly to recent turns."""
    lengths = [0, *(each.length for each in checkpoints)]

    def loss(index: int) -> float:
        return (lengths[index + 1] - lengths[index]) / (lengths[-1] - lengths[index + 1] + 1)

    del checkpoints[min(range(len(checkpoints) - 1), key=loss)]


def shared_prefix(a: list[int], b: list[int]) -> int:
    """Finds the common prefix's length by bisection. Comparing slices is far quicker than a loop."""
    low = 0
    high = min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
