"""A shortlist holds the tokens that a draft on the CPU scores, so that it reads only part of its output head.

The other tokens get no probability before the draft draws, so p is still what it really draws from.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from draftlight_backend.backends.native import is_worth_shrinking
from draftlight_backend.running.runner import Runner
from draftlight_backend.steps.drafter import DrafterStep
from draftlight_backend.steps.step import Step
from draftlight_models.kernels.cpu.formats import PANEL

# A tokenizer numbers its merges as it learns them, so the first ids are the most frequent in its corpus.
LEAST_FREQUENT = 16384
FREQUENT_SHARE = 0.25  # of a vocabulary that is larger still
LIKELY_MARGIN = 6.0  # a token this close to the target's top logit may well come up later
MOST_LIKELY = 256  # in one pass; more than these come from a distribution too flat to say anything
# Above this share of recent tokens missing from the list, as in another language, the whole head is read.
MOST_MISSES = 0.07
MISS_MEMORY = 32  # tokens


class Shortlist:
    """It lists the first ids, the chat's own tokens, and those that the target has found likely.

    It depends on nothing from before the reply, so that a seed repeats its text.
    """

    def __init__(self, step: Step | DrafterStep) -> None:
        self._step = step
        self.may_read_all = True
        self._num_frequent = max(LEAST_FREQUENT, int(FREQUENT_SHARE * step.vocab_rows))
        self.clear()
        self.update([])

    def clear(self) -> None:
        self._panels: set[int] = set()  # beyond the frequent ids
        self._likely: list[int] = []
        self._num_seen = 0
        self._miss_rate = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        own = self._panels, self._likely, self._num_seen, self._miss_rate
        yield
        self._panels, self._likely, self._num_seen, self._miss_rate = own

    def note_likely(self, logits: Tensor) -> None:
        """Takes the target's logits. They count from the next `update` on, so never in their own round."""
        values = logits.numpy()
        ids = np.flatnonzero(values > values.max(1, keepdims=True) - LIKELY_MARGIN) % values.shape[1]
        ids = ids[ids >= self._num_frequent]
        self._likely = ids.tolist() if len(ids) <= MOST_LIKELY else []

    def update(self, tokens: list[int]) -> None:
        """Restricts the draft's head for what follows `tokens`, which only grow until `clear`."""
        for token in tokens[self._num_seen :]:
            is_missing = token >= self._num_frequent and token // PANEL not in self._panels
            self._miss_rate += (is_missing - self._miss_rate) / MISS_MEMORY
            if is_missing:
                self._panels.add(token // PANEL)
        self._num_seen = len(tokens)
        self._panels.update(token // PANEL for token in self._likely)
        self._likely = []
        reads_all = self.may_read_all and self._miss_rate > MOST_MISSES
        count = self._step.vocab_rows if reads_all else self._num_frequent
        self._step.head_filter.restrict(count, [panel * PANEL for panel in self._panels])


def has_long_tail(step: Step | DrafterStep) -> bool:
    """Only the CPU kernels can read part of a head, and a small vocabulary leaves too little to skip."""
    return step.head_filter.is_possible and step.vocab_rows > 2 * LEAST_FREQUENT


def shortlist_for(draft: Runner, target: Runner) -> Shortlist | None:
    step = draft.step
    if not has_long_tail(step):
        return None
    return Shortlist(step) if is_worth_shrinking(step.network.spec, target.step.network.spec) else None
