"""A `Pass` says what to compute, and an `Executor` runs one routine on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftlight_backend.machine.graphs import Capture
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS
from draftlight_models.network.routine import Routine

ROOT = -1  # the parent of a row that directly follows the cached tokens
ALL_ANCESTORS = -1


@dataclass(frozen=True)
class Pass:
    """One forward pass, with a row for each token. Row r writes its key and value to slot `start + r`.

    A row attends to the first `start` slots, to its ancestors and to itself. Whatever the cache held from
    `start` on is overwritten or masked, so a smaller `start` rewinds it, as far as `Cache.earliest_start`.
    """

    tokens: Tensor | None  # on the step's device
    start: int
    num_scored: int = 0  # how many of the last rows need scores; 0 for a chunk of a prefill
    parents: Sequence[int] | None = None  # an earlier row or ROOT for each row; None makes them a chain
    num_final: int | None = None  # no rewind is expected to go below this; None stands for `start`
    embeddings: Tensor | None = None  # [row][channel]; a model reads these in place of its tokens' own
    rows_ahead: int = 0  # slots past its own that are written already, for a mask that is not causal

    def __post_init__(self) -> None:
        if self.num_scored > self.rows:
            raise ValueError("a pass cannot score more rows than it has")
        if self.parents is not None:
            rows = range(self.rows)
            if not all(ROOT <= parent < row for row, parent in zip(rows, self.parents, strict=True)):
                raise ValueError("a row's parent must come before it")

    @property
    def rows(self) -> int:
        given = self.embeddings if self.tokens is None else self.tokens
        assert given is not None
        return len(given)

    @property
    def positions(self) -> list[int]:
        """Each row's place in the text. Siblings share one, though each has a slot of its own."""
        positions: list[int] = []
        for parent in self._parents():
            positions.append(self.start if parent == ROOT else positions[parent] + 1)
        return positions

    def attention_mask(self, sliding_window: int | None, causal: bool = True) -> NDArray[np.bool_]:
        """Returns a [row][slot] table that is true where the row may look."""
        rows = self.rows
        end = self.start + rows
        mask = np.zeros((rows, end + self.rows_ahead), np.bool_)
        mask[:, : self.start if causal else None] = True
        for row, parent in enumerate(self._parents()):
            if parent != ROOT:
                mask[row] = mask[parent]
            mask[row, self.start + row] = True
        if sliding_window:
            positions = np.array(self.positions)
            position_of_slot = np.concatenate(
                [np.arange(self.start), positions, np.arange(end, end + self.rows_ahead)]
            )
            mask &= position_of_slot > positions[:, None] - sliding_window
        return mask

    def layout(self, rows: int, sliding_window: int | None) -> list[list[int]]:
        """Gives the positions, slots and ancestor bits that `dense_mask` describes, padded to `rows` rows.

        Padding comes last, so no real row sees it, and its slots are overwritten before they are read.
        """
        slots = list(range(self.start, self.start + rows))
        if self.parents is None:
            return [slots, slots, [ALL_ANCESTORS] * rows]
        if self.rows > MAX_TREE_ROWS:
            raise ValueError(f"a tree may have at most {MAX_TREE_ROWS} rows")
        among_rows = replace(self, start=0).attention_mask(sliding_window)
        ancestors = (among_rows @ (1 << np.arange(len(among_rows), dtype=np.int64))).tolist()
        padding = slots[len(ancestors) :]
        return [self.positions + padding, slots, ancestors + [ALL_ANCESTORS] * len(padding)]

    def _parents(self) -> Sequence[int]:
        return range(ROOT, self.rows - 1) if self.parents is None else self.parents


class Scores(NamedTuple):
    """The results for a pass's scored rows. Later passes do not overwrite them."""

    logits: Tensor  # [row][token], in float32
    hidden: Tensor  # [row][channel]: the last layer's output, before the final norm


class Executor(Protocol):
    """`backlog` bounds the logged slots that a routine's recurrent states absorb in this pass."""

    def padded_rows(self, forward: Pass, backlog: tuple[int, int]) -> int:
        """Says how many slots the pass would write."""

    def __call__(
        self, forward: Pass, backlog: tuple[int, int] = (0, 0), prefill: bool = False
    ) -> list[Tensor]:
        """Gives the routine's results, which no later pass overwrites. A `prefill` may skip the first."""


# It takes the routine's kernels, the slots in its caches, and what captures graphs.
NewExecutor = Callable[[Routine, Kernels, int, Capture | None], Executor]


def visible_slots(routine: Routine, forward: Pass) -> int:
    return (
        1 if routine.only_writes else forward.start + forward.rows + forward.rows_ahead - routine.only_reads
    )
