"""Random weights stand in for a model's files, to time a shape or check a device without a download."""

from collections.abc import Mapping

import torch
from torch import Tensor

from draftlight_models.config.storage import Matrices
from draftlight_models.kernels.blocks import BlockMatrix, LazyMatrix, StoredMatrix
from draftlight_models.kernels.gpu.ggml import BLOCK_TYPES

from .checkpoint import Weights

USUAL_FACTOR = 64  # about what the random factors of a K type multiply a weight by


class RandomWeights(Weights):
    """These are scaled so that activations keep their size from layer to layer. Every run gets the same."""

    def __init__(self, device: torch.device, quantised: Mapping[str, Matrices] | None = None) -> None:
        """The matrices that `quantised` names come as a GGUF file's blocks."""
        self._generator = torch.Generator(device).manual_seed(0)
        self._quantised = quantised or {}

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, *shape: int) -> StoredMatrix:
        if name in self._quantised:
            return self.blocks(self._quantised[name].type, *shape)
        return self.floats(*shape)

    def read_table(self, name: str, rows: int, width: int) -> StoredMatrix:
        if name in self._quantised:
            return self.read(name, rows, width)
        return LazyMatrix((rows, width), lambda part: self.floats(part.stop - part.start, width))

    def floats(self, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        limit = (3 / shape[-1]) ** 0.5
        return values.uniform_(-limit, limit, generator=self._generator) if shape[1:] else values.fill_(1)

    def blocks(self, name: str, outputs: int, inputs: int) -> BlockMatrix:
        """Every bit is random but the scales'."""
        kind = BLOCK_TYPES[name]
        shape = (outputs, inputs // kind.span, kind.block_bytes // 2)
        halves = torch.empty(shape, dtype=torch.int16, device=self._generator.device)
        halves = halves.random_(-(1 << 15), 1 << 15, generator=self._generator).view(torch.float16)
        scale = (3 / inputs) ** 0.5 / kind.middle / (USUAL_FACTOR if kind.has_factors else 1)
        halves[..., -1 if name == "Q6_K" else 0] = scale
        if kind.has_minimum:  # which the K types subtract
            halves[..., 1] = scale * (kind.middle - 0.5) * (1 if kind.has_factors else -1)
        return BlockMatrix(name, halves.view(torch.uint8).flatten(1).cpu(), inputs)
