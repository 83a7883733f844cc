"""Ways to run one pass of a network over its cache: native replay, eager PyTorch and fixed shapes."""

from typing import Protocol

import torch
from torch import Tensor

from draftlight_models.network.transformer import Transformer


class Step(Protocol):
    device: torch.device
    network: Transformer
    max_rows: int
    vocab_rows: int

    def __call__(self, ids: Tensor, start: int, outputs: int) -> Tensor | None:
        """Reads `ids` into the cache from slot `start` on.

        Returns float32 logits for the last `outputs` of them, which the caller may keep; None for 0.
        """
