"""These are the PyTorch operations over weights that may be quantised, for GPUs."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import all_stacks

from ..blocks import BlockMatrix, StoredMatrix
from ..cpu.formats import PackedMatrix
from ..interface import Matrix
from ..pytorch import TorchKernels
from .formats import GROUP, WeightFormat
from .panels import tiles_from_panels
from .tiles import store_tiles


def can_quantise(spec: ModelSpec) -> bool:
    return not any(each.inputs % GROUP for stack in all_stacks(spec) for each in stack)


class Formats(NamedTuple):
    """These say how one model's matrices are stored. None keeps them in floating point."""

    layers: WeightFormat | None = None
    vocabulary: WeightFormat | None = None  # the embedding and the output head


class Stack(NamedTuple):
    """A GGUF file may give its own type to each of the matrices that we stack."""

    parts: tuple[Matrix, ...]
    outputs: int

    def linear(self, x: Tensor) -> Tensor:
        return torch.cat([part.linear(x) for part in self.parts], dim=1)


class QuantisedKernels(TorchKernels):
    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, formats: Formats) -> None:
        super().__init__(spec, device, dtype)
        self.formats = formats

    def store_matrix(self, *parts: StoredMatrix, least_bits: Sequence[int] = ()) -> Matrix:
        return self._store(self.formats.layers, *parts)

    def store_vocabulary(self, matrix: StoredMatrix) -> Matrix:
        return self._store(self.formats.vocabulary, matrix)

    def borrow(self, matrix: PackedMatrix) -> Matrix:
        parts = tuple(tiles_from_panels(segment, self.device) for segment in matrix)
        return Stack(parts, sum(part.outputs for part in parts)) if parts[1:] else parts[0]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return super().linear(x, matrix) if isinstance(matrix, Tensor) else matrix.linear(x)

    def _store(self, form: WeightFormat | None, *parts: Matrix) -> Matrix:
        """Blocks keep their own type, so `form` is for floats alone."""
        if not form:
            return super().store_matrix(*parts)
        runs = groupby(parts, key=lambda part: part.type if isinstance(part, BlockMatrix) else None)
        stored = tuple(self._store_alike(form, list(run)) for _, run in runs)
        return Stack(stored, sum(map(len, parts))) if stored[1:] else stored[0]

    def _store_alike(self, form: WeightFormat, parts: list[Matrix]) -> Matrix:
        first = parts[0]
        if isinstance(first, BlockMatrix):
            blocks = BlockMatrix(first.type, _joined([part.blocks for part in parts]), first.columns)
            return store_tiles(first.type, blocks, self.device, self.dtype)
        return form.store(_joined(parts), self.device, self.dtype)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part[:] for part in parts]) if parts[1:] else parts[0]
