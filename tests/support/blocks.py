"""Random GGUF blocks, for the kernels of either kind of device."""

import pytest
import torch

from draftlight_models.config.block_types import BLOCK_TYPES
from draftlight_models.kernels.blocks import BlockMatrix
from draftlight_models.kernels.widening import kept_or_widened

FILE_KINDS = [name for name in BLOCK_TYPES if name not in ("IQ1", "IQ2")]
# These have every layout that a kernel reads between them.
LAYOUTS = [*FILE_KINDS, "IQ2_XS"]
SCALES_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64], "NVFP4": []}
SCALES_AT |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")} | {"MXFP4": [], "IQ1_M": []}


def random_blocks(name, outputs, byte=None, inputs=512):
    """Every bit is random, so the levels reach ends that a quantiser leaves unused."""
    gguf = pytest.importorskip("gguf")
    span, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = torch.randint(256, (outputs, inputs // span, size), dtype=torch.uint8)
    if byte is not None:
        blocks.fill_(byte)
    for at in SCALES_AT.get(name, [0]):
        scales = torch.randn(*blocks.shape[:2], 1) / 100
        blocks[..., at : at + 2] = (scales if byte is None else scales.fill_(0.01)).half().view(torch.uint8)
    if name == "MXFP4":
        blocks[..., 0] = 118 + blocks[..., 0] % 4
    if name == "IQ1_M":  # the scale's exponent starts here
        blocks[..., -1] &= 0xAF
    if name == "TQ2_0":  # which has no level 3
        blocks[..., :64] &= ~((blocks[..., :64] & 0x55) << 1)
    return BlockMatrix(name, blocks.flatten(1), inputs)


def loadable(matrix):
    return kept_or_widened(matrix, keep_blocks=True)
