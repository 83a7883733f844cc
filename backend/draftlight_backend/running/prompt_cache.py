"""The prompt cache keeps copies of a model's cache in main memory, so that no chat need be read twice.

It also keeps the checkpoints that let a ring or a recurrent state go back to an earlier turn, holds the
replies that wait for their turn, and looks on disk for what memory lacks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from draftlight_backend.planning.budget import MOST_CHATS
from draftlight_backend.steps.cache import Cache, SavedSlots, StateCheckpoint

from .prompt_files import ChatFiles, DamagedEntry
from .stored_prompts import StoredPrefix, StoredPrompts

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
    stored: StoredPrompts | None = None  # set as it is held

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
    def __init__(self, cache: Cache, budget_bytes: float, model_key: str = "", disk_share: float = 1) -> None:
        """`model_key` tells the model and its format from any other. Without one, nothing goes to disk."""
        self._cache = cache
        self._budget_bytes = budget_bytes
        self._model_key = model_key
        self._disk_share = disk_share
        self._scope = ""
        self._stored: StoredPrompts | None = None
        self._live = CachedChat()
        self._saved: list[CachedChat] = []  # the least recently used first
        self._held: list[CachedChat] = []  # of replies that wait for their turn; these are never dropped

    def held_bytes(self) -> int:
        return _bytes_of([self._live, *self._saved, *self._held])

    def can_hold(self, length: int) -> bool:
        return self._cache.segment_bytes(0, length) + _bytes_of(self._held) < self._budget_bytes

    def hold(self, cached: list[int]) -> CachedChat:
        """Copies the present chat, for `resume` to bring back to the bit."""
        self._copy_new_slots(self._live, len(cached))
        held = self._live.up_to(len(cached))
        held.tokens, held.scope, held.stored = list(cached), self._scope, self._stored
        if self._cache.needs_checkpoints:
            held.checkpoints.append(self._cache.save_checkpoint(len(cached)))
        self._held.append(held)
        return held

    def resume(self, held: CachedChat, cached: list[int]) -> list[int]:
        if held.scope != self._scope or len(cached) - shared_prefix(cached, held.tokens) >= WORTH_COPYING:
            self._save(self._live, cached)
        self.release(held)
        self._scope, self._stored = held.scope, held.stored
        self._restore_segments(held.segments, 0, len(held.tokens))
        if self._cache.needs_checkpoints:
            self._cache.restore_checkpoint(held.checkpoints.pop())
        self._live = held.up_to(len(held.tokens))
        return held.tokens

    def release(self, held: CachedChat) -> None:
        self._held = [chat for chat in self._held if chat is not held]

    def use_files(self, files: ChatFiles | None, kernels: str) -> None:
        """Names the files of the chat that comes next, if it may be on disk."""
        key = f"{self._model_key} {kernels}"
        self._stored = None
        if files and self._model_key:
            self._stored = StoredPrompts(self._cache, files, key, self._disk_share)

    def store(self, cached: list[int]) -> Iterator[None]:
        """The next prompt may go on from this one's end, or from the reply's. Yields before each file."""
        if self._stored:
            at_end = [self._cache.save_checkpoint(len(cached))] if self._cache.needs_checkpoints else []
            yield from self._stored.write(list(cached), self._live.checkpoints[-1:] + at_end)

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
        _, length = self._best(cached, wanted, at_most)
        stored = self._longer_on_disk(wanted, length, at_most)
        return stored.length if stored else length

    def switch(self, cached: list[int], wanted: list[int], at_most: int) -> int:
        """Makes the cache hold as many of the wanted tokens as it can without computing. Says how many."""
        source, length = self._best(cached, wanted, at_most)
        live = self._live
        if stored := self._longer_on_disk(wanted, length, at_most):
            return self._switch_to_stored(stored, cached, wanted, at_most)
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

    def _longer_on_disk(self, wanted: list[int], length: int, at_most: int) -> StoredPrefix | None:
        if not self._stored or at_most - length < WORTH_COPYING:
            return None
        stored = self._stored.longest(wanted, at_most)
        return stored if stored.length - length >= WORTH_COPYING else None

    def _switch_to_stored(
        self, stored: StoredPrefix, cached: list[int], wanted: list[int], at_most: int
    ) -> int:
        assert self._stored
        shared = shared_prefix(cached, wanted)
        if len(cached) - shared >= WORTH_COPYING:
            self._save(self._live, cached)
        self._live = CachedChat()
        try:
            self._live.checkpoints = self._stored.restore(wanted, stored, shared)
        except DamagedEntry:
            return self.switch([], wanted, at_most)
        return stored.length

    def _save(self, chat: CachedChat, tokens: list[int]) -> None:
        if not tokens or self._cache.segment_bytes(0, len(tokens)) >= self._budget_bytes:
            return
        self._saved = [
            other
            for other in self._saved
            if other.scope != self._scope or other.tokens != tokens[: len(other.tokens)]
        ]
        self._copy_new_slots(chat, len(tokens))
        chat.tokens = list(tokens)
        chat.scope = self._scope
        if self._cache.needs_checkpoints:
            chat.checkpoints.append(self._cache.save_checkpoint(len(tokens)))
        self._saved.append(chat)

    def _copy_new_slots(self, chat: CachedChat, length: int) -> None:
        self._trim(room=self._cache.segment_bytes(chat.num_copied, length))
        if chat.num_copied < length:
            chat.segments.append(self._cache.save_segment(chat.num_copied, length))
            chat.num_copied = length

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


def _bytes_of(chats: list[CachedChat]) -> int:
    copies: dict[int, list[Tensor]] = {}
    for chat in chats:
        copies |= {id(each.tensors): each.tensors for each in chat.segments}
        copies |= {id(each.tensors): each.tensors for each in chat.checkpoints}
    return sum(tensor.nbytes for tensors in copies.values() for tensor in tensors)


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
