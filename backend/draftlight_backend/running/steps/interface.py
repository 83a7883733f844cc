"""Every way of running a network takes a `Pass` and returns its `Scores`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS
from draftlight_models.network.transformer import Transformer

from .cache import Cache

ROOT = -1  # the parent of a row that directly follows the cached tokens
ALL_ANCESTORS = -1


@dataclass(frozen=True)
class Pass:
    """One forward pass, with a row for each token. Row r writes its key and value to slot `start + r`.

    A row attends to the first `start` slots, to its ancestors and to itself. Whatever the cache held from
    `start` on is overwritten or masked, so a smaller `start` rewinds it, as far as `Cache.earliest_start`.
    """

    tokens: Tensor  # on the step's device
    start: int
    num_scored: int  # how many of the last rows need scores; 0 for a chunk of a prefill
    parents: Sequence[int] | None = None  # an earlier row or ROOT for each row; None makes them a chain
    num_final: int | None = None  # no rewind is expected to go below this; None stands for `start`

    def __post_init__(self) -> None:
        if self.num_scored > len(self.tokens):
            raise ValueError("a pass cannot score more rows than it has")
        if self.parents is not None:
            rows = range(len(self.tokens))
            if not all(ROOT <= parent < row for row, parent in zip(rows, self.parents, strict=True)):
                raise ValueError("a row's parent must come before it")

    @property
    def positions(self) -> list[int]:
        """Each row's place in the text. Siblings share one, though each has a slot of its own."""
        positions: list[int] = []
        for parent in self._parents():
            positions.append(self.start if parent == ROOT else positions[parent] + 1)
        return positions

    def attention_mask(self, sliding_window: int | None) -> NDArray[np.bool_]:
        """Returns a [row][slot] table that is true where the row may look."""
        rows = len(self.tokens)
        mask = np.zeros((rows, self.start + rows), np.bool_)
        mask[:, : self.start] = True
        for row, parent in enumerate(self._parents()):
            if parent != ROOT:
                mask[row] = mask[parent]
            mask[row, self.start + row] = True
        if sliding_window:
            positions = np.array(self.positions)
            position_of_slot = np.concatenate([np.arange(self.start), positions])
            mask &= position_of_slot > positions[:, None] - sliding_window
        return mask

    def layout(self, rows: int, sliding_window: int | None) -> list[list[int]]:
        """Gives the positions, slots and ancestor bits that `dense_mask` describes, padded to `rows` rows.

        Padding comes last, so no real row sees it, and its slots are overwritten before they are read.
        """
        slots = list(range(self.start, self.start + rows))
        if self.parents is None:
            return [slots, slots, [ALL_ANCESTORS] * rows]
        if len(self.tokens) > MAX_TREE_ROWS:
            raise ValueError(f"a tree may have at most {MAX_TREE_ROWS} rows")
        among_rows = replace(self, start=0).attention_mask(sliding_window)
        ancestors = (among_rows @ (1 << np.arange(len(among_rows), dtype=np.int64))).tolist()
        padding = slots[len(ancestors) :]
        return [self.positions + padding, slots, ancestors + [ALL_ANCESTORS] * len(padding)]

    def _parents(self) -> Sequence[int]:
        return range(ROOT, len(self.tokens) - 1) if self.parents is None else self.parents


class Scores(NamedTuple):
    """The results for a pass's scored rows. Later passes do not overwrite them."""

    logits: Tensor  # [row][token], in float32
    hidden: Tensor  # [row][channel]: the last layer's output, before the final norm


class Step(Protocol):
    device: torch.device
    network: Transformer
    cache: Cache
    max_rows: int
    vocab_rows: int

    @property
    def tapped(self) -> Tensor:
        """Gives the tapped layers' outputs side by side, for every row of the last pass. It is a copy."""

    def __call__(self, forward: Pass) -> Scores | None:
        """Runs the pass and fills the cache. Returns None if no row was to be scored."""

    def commit(self, start: int, path: Sequence[int]) -> None:
        """Keeps the slots `start + offset`, for each offset in `path`, as the ones that follow `start`."""
