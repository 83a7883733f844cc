"""Decode passes in a few static shapes under torch.compile. Prefill stays eager, on the same cache."""

import types
from collections.abc import Sequence

import torch
from torch import Tensor

from draftlight_models.cache import LayerCache, Placement, causal_placement
from draftlight_models.transformer import Transformer, run_layer

from ..requests import MAX_K
from .eager import EagerStep

TARGET_ROWS = (1, 5, MAX_K + 1)
DRAFT_ROWS = (1, 2)  # two, to catch up after a fully accepted round

# Compiled once and reused by every layer of the graph, which takes a quarter of the time.
_shared_layer = torch.compiler.nested_compile_region(run_layer)


def _decode_pass(
    network: Transformer, tokens: Tensor, placement: Placement, rotations: Tensor, cache: list[LayerCache]
) -> Tensor:
    return network.logits(network.hidden_states(tokens, placement, rotations, cache, _shared_layer)).float()


class CompiledStep:
    def __init__(self, eager: EagerStep, row_counts: Sequence[int], backend: str = "inductor") -> None:
        self.max_rows = eager.max_rows
        self.row_counts = row_counts
        self._eager = eager
        # Dynamo limits the shapes of each code object, so every model compiles a copy of its own.
        own_copy = types.FunctionType(_decode_pass.__code__.replace(), globals())
        self._compiled = torch.compile(own_copy, fullgraph=True, dynamic=False, backend=backend)

    def warm_up(self, rows: int) -> None:
        """Compiles one shape. Overwrites the start of the cache."""
        self([0] * rows, 0, 1)

    def __call__(self, tokens: Sequence[int], start: int, outputs: int) -> Tensor | None:
        eager, real = self._eager, len(tokens)
        rows = next((count for count in self.row_counts if count >= real), None)
        if rows is None or not outputs:
            return eager(tokens, start, outputs)
        # Padding rows come last: no real row sees them, and their slots are overwritten before they are read.
        ids = torch.tensor([*tokens, *[0] * (rows - real)], device=eager.device)
        placement = causal_placement(start, rows, len(eager.rotations), eager.device)
        logits: Tensor = self._compiled(eager.network, ids, placement, eager.rotations, eager.cache)
        return logits[real - outputs : real]
