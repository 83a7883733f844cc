"""A pass in eager PyTorch: the reference that the faster steps are checked against."""

import torch
from torch import Tensor

from draftlight_models.kernels.kv_cache import causal_placement
from draftlight_models.network.rope import rotation_table
from draftlight_models.network.transformer import Transformer

GPU_PREFILL_ROWS = 512
# Room for a static pass's padding rows and rounded window, and for that window never to be the whole cache:
# the compiler would treat that as another shape.
SPARE_SLOTS = 48


class EagerStep:
    def __init__(self, network: Transformer, context: int, device: torch.device) -> None:
        self.network = network
        self.context = context
        self.device = device
        self.vocab_rows = network.spec.vocab_rows
        # Stop acts between passes, and a CPU takes seconds over what a GPU reads at once.
        self.max_rows = 64 if device.type == "cpu" else GPU_PREFILL_ROWS
        self.rotations = network.kernels.store_vector(rotation_table(network.spec, context + SPARE_SLOTS))
        self.cache = [network.kernels.new_cache(context + SPARE_SLOTS) for _ in network.layers]

    def __call__(self, ids: Tensor, start: int, outputs: int) -> Tensor | None:
        sliding_window = self.network.spec.sliding_window
        placement = causal_placement(start, len(ids), start + len(ids), self.device, sliding_window)
        hidden = self.network.hidden_states(ids, placement, self.rotations, self.cache)
        return self.network.logits(hidden[-outputs:]).float() if outputs else None

    def clear(self) -> None:
        """A NaN left by a faulty pass would get through the mask, since 0 times NaN is NaN."""
        for layer in self.cache:
            layer.keys.zero_()
            layer.values.zero_()
