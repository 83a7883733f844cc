"""This step runs a pass in eager PyTorch. It is the reference that the faster steps are checked against."""

from collections.abc import Sequence

import torch

from draftlight_backend.machine.budget import GPU_PREFILL_ROWS, SPARE_SLOTS
from draftlight_backend.machine.graphs import upload
from draftlight_models.kernels.kv_cache import Placement, causal_placement
from draftlight_models.network.rope import rotation_table
from draftlight_models.network.transformer import Transformer

from .interface import Pass, Scores

CPU_PREFILL_ROWS = 64  # Stop acts between passes, and a CPU takes seconds over what a GPU reads at once


class EagerStep:
    def __init__(self, network: Transformer, context: int, device: torch.device) -> None:
        self.network = network
        self.context = context
        self.device = device
        self.vocab_rows = network.spec.vocab_rows
        self.max_rows = CPU_PREFILL_ROWS if device.type == "cpu" else GPU_PREFILL_ROWS
        self.rotations = network.kernels.store_vector(rotation_table(network.spec, context + SPARE_SLOTS))
        self.cache = [network.kernels.new_cache(context + SPARE_SLOTS) for _ in network.layers]

    def __call__(self, forward: Pass) -> Scores | None:
        placement = self._placement(forward)
        hidden = self.network.hidden_states(forward.tokens, placement, self.rotations, self.cache)
        if not forward.num_scored:
            return None
        scored = hidden[-forward.num_scored :]
        return Scores(self.network.logits(scored).float(), scored)

    def commit(self, start: int, path: Sequence[int]) -> None:
        self.network.keep_path(self.cache, start, path)

    def clear(self) -> None:
        """Zeroes the cache. A NaN from a faulty pass would get through the mask, since 0 times NaN is NaN."""
        for layer in self.cache:
            layer.keys.zero_()
            layer.values.zero_()

    def _placement(self, forward: Pass) -> Placement:
        rows = len(forward.tokens)
        end = forward.start + rows
        sliding_window = self.network.spec.sliding_window
        if forward.parents is None:  # a chain's mask can be made on the device
            return causal_placement(forward.start, rows, end, self.device, sliding_window)
        return Placement(
            positions=upload(forward.positions, self.device),
            slots=torch.arange(forward.start, end, device=self.device),
            mask=torch.from_numpy(forward.attention_mask(sliding_window)).to(self.device),
        )
