"""The target's hidden states wait here, from the pass that gave them until a trained drafter reads them."""

import torch
from torch import Tensor

from draftlight_backend.running.prefixes import shared_prefix


class TargetStates:
    """It covers one unbroken stretch of the chat, whose first token has slot 0 in the drafter's cache.

    The target is never made to read a chat again for a drafter's sake. So after a gap, as when it has
    restored another chat's cache, the stretch begins anew. RoPE is relative, so the offset does no harm.
    """

    def __init__(self) -> None:
        self.origin = 0  # the stretch's position in the chat
        self.tokens: list[int] = []
        self.num_read = 0
        self._unread: list[Tensor] = []

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.num_read

    def keep_shared(self, prompt: list[int]) -> None:
        self._truncate(shared_prefix(self.tokens, prompt[self.origin :]))

    def add(self, start: int, tokens: list[int], states: Tensor) -> None:
        if not 0 <= start - self.origin <= len(self.tokens):
            self.origin = start
        self._truncate(start - self.origin)
        self.tokens += tokens
        self._unread.append(states)

    def take(self, count: int) -> Tensor:
        """Gives the first unread states, which then count as read."""
        states = torch.cat(self._unread) if self._unread[1:] else self._unread[0]
        self._unread = [states[count:]] if count < len(states) else []
        self.num_read += count
        return states[:count]

    def drop(self, count: int) -> None:
        """Begins the stretch anew, after the first `count` unread states."""
        self.take(count)
        self.origin += self.num_read
        del self.tokens[: self.num_read]
        self.num_read = 0

    def _truncate(self, length: int) -> None:
        if length < len(self.tokens):
            kept = max(length - self.num_read, 0)
            self._unread = [torch.cat(self._unread)[:kept]] if kept else []
            self.num_read = min(self.num_read, length)
            del self.tokens[length:]
