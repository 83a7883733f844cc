"""Random weights stand in for a model's files, to time a shape or check a device without a download."""

import math
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES, K_SPAN
from draftlight_models.config.layers import MatrixStack
from draftlight_models.config.storage import Matrices
from draftlight_models.kernels.blocks import BlockMatrix, LazyMatrix, StoredMatrix
from draftlight_models.kernels.gpu.tiles import PANEL, store_tiles

from .checkpoint import Weights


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

    def read_stack(self, prefix: str, stack: MatrixStack) -> list[StoredMatrix]:
        read = self.read_table if stack[0].experts > 1 else self.read
        return [read(prefix + each.name, each.outputs, each.inputs) for each in stack]

    def read_table(self, name: str, rows: int, width: int) -> StoredMatrix:
        if name in self._quantised:
            return self.read(name, rows, width)
        return LazyMatrix((rows, width), lambda part: self.floats(part.stop - part.start, width))

    def floats(self, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        limit = (3 / shape[-1]) ** 0.5
        return values.uniform_(-limit, limit, generator=self._generator) if shape[1:] else values.fill_(1)

    def blocks(self, name: str, outputs: int, inputs: int) -> BlockMatrix:
        return _random_blocks(name, outputs, inputs, inputs**-0.5 / _spread(name), self._generator)


def _random_blocks(
    name: str, outputs: int, inputs: int, scale: float, generator: torch.Generator
) -> BlockMatrix:
    """Every bit is random but the scales'."""
    kind = BLOCK_TYPES[name]
    size = outputs * inputs // kind.span * kind.block_bytes
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=generator.device)
    data = words.random_(-(1 << 63), None, generator=generator).view(torch.uint8)
    blocks = data[:size].view(-1, kind.block_bytes).cpu()
    minimum = scale * (kind.middle - 0.5) * (1 if kind.factor_bytes else -1)  # the K types subtract it
    header = torch.tensor([scale, minimum][: 1 + kind.has_minimum]).half().view(torch.uint8)
    if kind.has_exponent:
        header = torch.tensor([127 + round(math.log2(scale))])
    blocks[:, kind.scale_at : kind.scale_at + len(header)] = header
    return BlockMatrix(name, blocks.view(outputs, -1), inputs)


@cache
def _spread(name: str) -> float:
    """Gives that of random blocks whose scale is 1."""
    sample = _random_blocks(name, PANEL, K_SPAN, 1, torch.Generator().manual_seed(0))
    tiles = store_tiles(name, sample, sample.blocks.device, torch.float32)
    return float(tiles.rows(torch.arange(PANEL), torch.float32).std())
