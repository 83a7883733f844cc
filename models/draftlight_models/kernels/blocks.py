"""These are the forms in which a model's files hand a matrix to a set of kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from draftlight_models.config.storage import KERNEL_TYPES, WIDENED_TYPE

WIDENED_AT_ONCE = 1 << 22  # weights

INT8_BLOCK = 32  # weights that share a scale in Q8_0


@dataclass(frozen=True)
class BlockMatrix:
    """This holds quantised weights just as a GGUF file stores them."""

    type: str  # ggml's name for the blocks' layout, such as "Q4_K"
    blocks: Tensor  # uint8 [output][bytes of a row], contiguous and on the CPU
    columns: int

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.columns

    def widen(self, rows: slice = slice(None)) -> Tensor:
        """Gives these rows in float32, which is the reference for every kernel."""
        import gguf

        kind = gguf.GGMLQuantizationType[self.type]
        return torch.from_numpy(gguf.dequantize(self.blocks[rows].numpy(), kind))


@dataclass(frozen=True)
class LazyMatrix:
    """Its rows are read as floats when it is sliced. A vocabulary table can be half of a model."""

    shape: tuple[int, int]
    read_rows: Callable[[slice], Tensor]  # the slice has a start and a stop, both within the matrix

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        return self.read_rows(slice(*rows.indices(len(self))[:2]))


def float_chunks(rows: int, columns: int) -> list[slice]:
    """Divides the rows into runs that take little memory as floats."""
    size = max(WIDENED_AT_ONCE // columns, 1)
    return [slice(first, first + size) for first in range(0, rows, size)]


StoredMatrix = Tensor | BlockMatrix | LazyMatrix


def kept_or_widened(matrix: StoredMatrix, keep_blocks: bool) -> StoredMatrix:
    """Gives blocks of a type that has a kernel if `keep_blocks` is set, and floats if it is not."""
    if not isinstance(matrix, BlockMatrix):
        return matrix
    if keep_blocks:
        return matrix if matrix.type in KERNEL_TYPES else _as_int8(matrix)
    return LazyMatrix(matrix.shape, matrix.widen)


def _as_int8(matrix: BlockMatrix) -> BlockMatrix:
    """In Q8_0, a float16 scale comes before each block's levels."""
    blocks = torch.empty(len(matrix), matrix.columns // INT8_BLOCK, 2 + INT8_BLOCK, dtype=torch.uint8)
    for rows in float_chunks(*matrix.shape):
        weights = matrix.widen(rows).unflatten(1, (-1, INT8_BLOCK))
        scales = (weights.abs().amax(-1, keepdim=True) / 127).half()
        levels = weights.div_(scales.float().clamp(min=1e-12)).round_().clamp_(-127, 127)
        blocks[rows, :, :2] = scales.view(torch.uint8)
        blocks[rows, :, 2:] = levels.to(torch.int8).view(torch.uint8)
    return BlockMatrix(WIDENED_TYPE, blocks.flatten(1), matrix.columns)
