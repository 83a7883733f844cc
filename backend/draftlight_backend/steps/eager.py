"""A pass in eager PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftlight_models.cache import causal_placement
from draftlight_models.rope import rotation_table
from draftlight_models.transformer import Transformer


class EagerStep:
    def __init__(self, network: Transformer, capacity: int) -> None:
        self.network = network
        self.device = network.embedding.device
        # Stop acts between passes, and a CPU takes seconds over what a GPU reads at once.
        self.max_rows = 64 if self.device.type == "cpu" else 512
        self.rotations = network.kernels.store_vector(rotation_table(network.spec, capacity))
        self.cache = [network.kernels.new_cache(capacity) for _ in network.layers]

    def __call__(self, tokens: Sequence[int], start: int, outputs: int) -> Tensor | None:
        placement = causal_placement(start, len(tokens), start + len(tokens), self.device)
        ids = torch.tensor(tokens, device=self.device)
        hidden = self.network.hidden_states(ids, placement, self.rotations, self.cache)
        return self.network.logits(hidden[-outputs:]).float() if outputs else None
