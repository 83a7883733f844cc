"""This drafter copies from earlier in the chat."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from draftlight_backend.requests import MAX_K
from draftlight_backend.running.prompt_cache import shared_prefix

from .copying import NO_COPY, Copy, CopyingDrafter
from .interface import ChatView
from .suffixes import SuffixIndex


class LookupDrafter(CopyingDrafter):
    name = "lookup"

    def __init__(self) -> None:
        self._index = SuffixIndex()
        self._num_suggested = 0  # how many of the index's tokens are not the chat's
        self._num_known = 0  # of the chat's tokens; the index may go on with a path that was not taken

    def begin_reply(self, prompt: list[int], chat: ChatView) -> None:
        self._num_suggested = len(chat.suggested)
        if not chat.suggested:
            self._index.rewind_to(prompt)
        else:
            before_reply = [*prompt[: chat.reply_start], *chat.suggested]
            self._index.rewind_to(before_reply)
            for token in before_reply[len(self._index.tokens) :]:
                self._index.add(token)
        self._num_known = len(self._index.tokens) - self._num_suggested

    @contextmanager
    def paused(self) -> Iterator[None]:
        own = self._index, self._num_suggested, self._num_known
        self._index = SuffixIndex()
        yield
        self._index, self._num_suggested, self._num_known = own

    def copies(self, tokens: list[int], path: Sequence[int] = ()) -> Iterator[Copy]:
        index = self._index
        new = tokens[self._num_known :]
        start = self._num_known + self._num_suggested
        num_kept = shared_prefix(index.tokens[start:], new)
        index.truncate(start + num_kept)
        for token in new[num_kept:]:
            index.add(token)
        self._num_known = len(tokens)
        yield self._copy()
        for token in path:
            index.add(token)
            yield self._copy()

    def _copy(self) -> Copy:
        length, start = self._index.match
        # A match that runs into the end is a repeating pattern.
        return (
            Copy(length, (self._index.tokens[start : start + MAX_K] * MAX_K)[:MAX_K]) if length else NO_COPY
        )
