"""These types hold what a layer remembers of earlier tokens, and say where a pass's rows go in it.

Every token has a slot. A layer that needs only recent ones has a ring, where slot s lies at s % capacity.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MOST_LEVEL = 127  # of an int8 cache
LEAST_SCALE = 1e-25  # keeps a head of zeros clear of division by zero
MAX_TREE_ROWS = 32  # a row's ancestors are the bits of one 32-bit number
MOST_UNSETTLED = 32  # slots between a recurrent state and a pass's first row; a ring has as many to spare


class LayerCache(NamedTuple):
    """This holds one layer's keys and values. The kernels choose the layout, but slots run along axis 1."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # if those are int8: a float32 for each key and each value of each head

    def slotted(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


class DeltaCache(NamedTuple):
    """A state cannot give back a token that it has absorbed, so each waits in the log until it is final."""

    log: Tensor  # [1][slot][channel]: a ring of the layer's inputs
    state: Tensor  # float32 [value head][key channel][value channel]

    def slotted(self) -> list[Tensor]:
        return [self.log]


class Backlog(NamedTuple):
    """These are the logged slots before a pass that the recurrent states have yet to absorb."""

    bounds: Tensor  # the first of them, and the first that is not to be absorbed for good
    # These are upper limits, for kernels whose shapes are fixed on the host.
    most_settled: int
    most_replayed: int


class MaskSpec(NamedTuple):
    """This says where the rows of one layer may look."""

    window: int | None = None
    ring: int | None = None  # the capacity of the cache, if that is a ring
    causal: bool = True  # otherwise a row also sees the later rows of its pass


class Placement(NamedTuple):
    positions: Tensor  # [row]: the position that RoPE encodes
    slots: Tensor  # [row]: where the row's key and value are written; they are consecutive
    mask: Tensor  # says where each row may look, in the form that the kernels take
    backlog: Backlog | None = None
    spec: MaskSpec = MaskSpec()  # for kernels whose `mask` holds only the ancestors
    real_rows: Tensor | None = None  # counts those that are not padding, in a mixture's fixed shapes


def dense_mask(layout: Tensor, length: int, spec: MaskSpec) -> Tensor:
    """Gives a table over the first `length` slots, or over a whole ring, that is true where a row may look.

    `layout` holds the rows' positions, slots and ancestors. Bit r of a row's ancestors is set if it may look
    at row r of its own pass. In a chain all bits are set, so a chain may have any length.
    """
    positions, own_slots, ancestors = layout[:, :, None]
    window, ring, causal = spec
    slots = torch.arange(ring or length, device=layout.device)
    if ring:  # each place holds the latest slot that falls on it
        slots = own_slots[-1] - (own_slots[-1] - slots) % ring
    offsets = slots - own_slots[0]
    bits = ancestors.int() >> offsets.clamp(0, MAX_TREE_ROWS - 1).int() & 1
    mask: Tensor = (slots <= (own_slots if causal else own_slots[-1])) & ((offsets < 0) | bits.bool())
    return mask & (slots > (positions - window).clamp(min=-1)) if window else mask
