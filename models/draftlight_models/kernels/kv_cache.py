"""These types hold the static key-value cache, and say where a pass's rows go in it."""

from typing import NamedTuple

import torch
from torch import Tensor


class LayerCache(NamedTuple):
    """This holds one layer's keys and values, by slot. The kernels that allocate it choose its layout."""

    keys: Tensor
    values: Tensor


class Placement(NamedTuple):
    positions: Tensor  # [row]: the position that RoPE encodes
    slots: Tensor  # [row]: where the row's key and value are written
    mask: Tensor  # [row][slot]: true where the row may look


def causal_placement(
    start: int | Tensor, rows: int, window: int, device: torch.device, sliding_window: int | None = None
) -> Placement:
    """Places rows one after another behind `start` cached tokens. They look at the first `window` slots."""
    positions = torch.arange(rows, device=device) + start
    slots = torch.arange(window, device=device)
    mask = slots <= positions[:, None]
    if sliding_window:
        mask = mask & (slots > positions[:, None] - sliding_window)
    return Placement(positions, positions, mask)
