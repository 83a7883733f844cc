"""These are the forms in which a model's files hand a matrix to a set of kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

WIDENED_AT_ONCE = 1 << 22  # weights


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


def as_floats(stored: StoredMatrix) -> Tensor:
    return (stored.widen() if isinstance(stored, BlockMatrix) else stored[:]).float()


@cache
def grid_of(name: str) -> Tensor:
    """Gives uint8 [index][4]: the sizes of the four values that each index of this type stands for."""
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return torch.tensor(kind.grid).view(-1, 4).byte()
