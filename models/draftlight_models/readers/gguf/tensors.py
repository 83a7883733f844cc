"""This reads a GGUF model's tensors one at a time, in the order of rows that transformers has."""

from pathlib import Path

import torch
from torch import Tensor

from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.blocks import BlockMatrix, StoredMatrix
from draftlight_models.kernels.cpu.arena import untouched_zeros

from .header import TensorInfo
from .names import Architecture, tensor_roles
from .parts import cut_short

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufWeights:
    def __init__(self, tensors: dict[str, TensorInfo], spec: ModelSpec, architecture: Architecture) -> None:
        self.files: list[Path] = sorted({tensor.part.path for tensor in tensors.values()})
        self._head_dim = getattr(spec.mixers[0], "head_dim", 0)
        self._interleaved_rope = architecture.interleaved_rope
        self._tensors = {role.name: (tensors[name], role) for name, role in tensor_roles(spec).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> StoredMatrix:
        info, role = self._tensors[name]
        assert shape == info.shape
        data = _bytes_of(info)
        if role.is_rotated and self._interleaved_rope:
            # Blocks never span rows, so rows can move without any change to their numbers.
            pairs = data.view(shape[0] // self._head_dim, self._head_dim // 2, 2, -1)
            data = pairs.transpose(1, 2).flatten()
        if info.type in DTYPES:
            return data.view(DTYPES[info.type]).view(shape)
        return BlockMatrix(info.type, data.view(shape[0] if shape[1:] else 1, -1), shape[-1])


def _bytes_of(info: TensorInfo) -> Tensor:
    """The file is read and not mapped, so its pages do not count as memory, and a change cannot crash us."""
    # These pages are quicker to fill than the heap's, and go back to the system as soon as they are dropped.
    data = untouched_zeros(info.size, huge_pages=True)
    try:
        with info.part.path.open("rb") as file:
            file.seek(info.offset)
            size = file.readinto(data.numpy().data)
    except OSError as error:
        raise DraftlightError(f"Cannot read {info.part.label}: {error.strerror}.") from error
    if size != info.size:
        raise cut_short(info.part.label)
    return data
