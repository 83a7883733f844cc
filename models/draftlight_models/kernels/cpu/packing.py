"""This packs matrices for the CPU kernels: floats are rounded, and GGUF blocks are rearranged."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES

from ..blocks import BlockMatrix, LazyMatrix, StoredMatrix
from .arena import WeightArena
from .formats import PANEL, PackedMatrix, Segment, format_number, packed_bytes
from .pool import Pool

PACK_ROWS = 256  # rows widened to float32 at a time: few enough to stay in the CPU's cache


class Packer:
    def __init__(self, pool: Pool) -> None:
        self.arena = WeightArena()
        self.saw_only_finite = True  # noted here, because rounding turns a NaN into an ordinary number
        self._pool = pool
        self._staging = torch.empty(0)

    def pack(self, parts: Sequence[StoredMatrix], float_formats: Sequence[str]) -> PackedMatrix:
        """Stacks the parts, each padded to whole panels. A block matrix keeps its own format."""
        named = [
            (part.type if isinstance(part, BlockMatrix) else name, part)
            for part, name in zip(parts, float_formats, strict=True)
        ]
        runs = itertools.groupby(named, key=lambda pair: pair[0])
        return tuple(self._segment(name, [part for _, part in run]) for name, run in runs)

    def _segment(self, name: str, parts: Sequence[StoredMatrix]) -> Segment:
        counts = [-(-len(part) // PANEL) for part in parts]
        size = packed_bytes(sum(counts) * PANEL, parts[0].shape[1], name)
        panels = self.arena.take(size).view(sum(counts), -1)
        for part, into in zip(parts, panels.split(counts), strict=True):
            if isinstance(part, BlockMatrix):
                self._repack(part, into)
            else:
                self._round(part, name, into)
        return Segment(name, panels)

    def _round(self, matrix: Tensor | LazyMatrix, name: str, panels: Tensor) -> None:
        inputs = matrix.shape[1]
        if len(self._staging) < PACK_ROWS * inputs:
            self._staging = torch.empty(PACK_ROWS * inputs, dtype=torch.float32)
        staging = self._staging[: PACK_ROWS * inputs].view(PACK_ROWS, inputs)
        for first, into in zip(
            range(0, len(matrix), PACK_ROWS), panels.split(PACK_ROWS // PANEL), strict=True
        ):
            rows = matrix[first : first + PACK_ROWS]
            staging[: len(rows)] = rows
            staging[len(rows) :] = 0
            self.saw_only_finite &= bool(staging.sum().isfinite())
            program = self._pool.new_program()
            program.add("pack", into, staging, format_number(name), inputs)
            program.run(len(into))

    def _repack(self, matrix: BlockMatrix, panels: Tensor) -> None:
        _, span, block_bytes, scale_at, *_ = BLOCK_TYPES[matrix.type]
        # The kernel checks nothing, so a row of the wrong length must not reach it.
        if matrix.columns % span or matrix.blocks.shape[1] != matrix.columns // span * block_bytes:
            raise ValueError(f"{matrix.blocks.shape[1]} bytes are not {matrix.columns} {matrix.type} weights")
        program = self._pool.new_program()
        sizes = (matrix.columns, len(matrix), block_bytes, scale_at)
        are_finite = torch.ones(1, dtype=torch.int64)
        program.add("repack", panels, are_finite, matrix.blocks, format_number(matrix.type), *sizes)
        program.run(len(panels))
        self.saw_only_finite &= bool(are_finite)
