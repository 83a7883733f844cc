"""This turns the CPU kernels' panels into tiles, on the card, and changes none of their numbers.

So main memory holds an offloaded matrix once, and the card can still borrow it. cpu/csrc/formats.h has the
layout.
"""

import torch
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES, GROUP

from ..cpu.formats import PANEL, Segment, span_bytes
from .formats import row_chunks
from .ggml import Numbers, bit_fields
from .tiles import Tiles, empty_tiles, fill_tiles


def tiles_from_panels(segment: Segment, device: torch.device) -> Tiles:
    """The outputs must fill whole tiles."""
    name, panels, _ = segment
    outputs = len(panels) * PANEL
    inputs = panels.shape[1] // (PANEL * span_bytes(name)) * BLOCK_TYPES[name].span
    tiles = empty_tiles(name, outputs, inputs, device)
    for rows in row_chunks(outputs, inputs):
        fill_tiles(tiles, rows, _numbers(name, panels[rows.start // PANEL : rows.stop // PANEL].to(device)))
    return tiles


def _numbers(name: str, panels: Tensor) -> Numbers:
    kind = BLOCK_TYPES[name]
    spans = panels.unflatten(1, (-1, PANEL * span_bytes(name)))
    header_bytes = PANEL * (1 if kind.has_exponent else 2 * (1 + kind.has_minimum))
    header = spans[..., :header_bytes].contiguous()
    scales = header.short() << 7 if kind.has_exponent else header.view(torch.float16)
    groups = spans[..., header_bytes:].unflatten(2, (kind.span // GROUP, -1))
    factors = groups[..., : kind.factor_bytes * PANEL]
    lines = groups[..., kind.factor_bytes * PANEL :].unflatten(3, (kind.bits, 4 * PANEL))

    def quads(part: Tensor, bits: int) -> Tensor:
        return bit_fields(part, bits).flatten(3, 4)

    def by_channel(values: Tensor, run: int) -> Tensor:
        """Takes [panel][span][...][channel][run], and gives [output][the rest]."""
        return values.reshape(len(panels), -1, PANEL, run).transpose(1, 2).reshape(len(panels) * PANEL, -1)

    indices = None
    if kind.grid_bits:
        indices = by_channel(lines[..., :2, :], 4)
        levels = quads(lines[..., 2:, :], 1)
    else:
        levels = quads(lines[..., : kind.low_bits, :], kind.low_bits)
        if kind.high_bits:
            levels |= quads(lines[..., kind.low_bits :, :], kind.high_bits) << kind.low_bits
    own_factors = by_channel(factors, 1) if kind.factor_bytes else None
    return Numbers(by_channel(levels, 4), by_channel(scales, 1), own_factors, indices)
