"""This reads a GGUF model's tensors one at a time, by the names that transformers has."""

import math
import re

import torch
from torch import Tensor

from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.blocks import BlockMatrix, StoredMatrix, as_floats
from draftlight_models.kernels.cpu.arena import untouched_zeros
from draftlight_models.weights.checkpoint import FLOAT_TYPES, Weights, table_in_file

from .architectures import Architecture
from .header import TensorInfo
from .names import GATE_BIAS, GATE_UP_BIAS, UP_BIAS, StoredTensor
from .parts import cut_short


class GgufWeights(Weights):
    def __init__(self, tensors: dict[str, StoredTensor], architecture: Architecture) -> None:
        self.files = sorted({tensor.info.part.path for tensor in tensors.values()})
        self._interleaved_rope = architecture.interleaved_rope
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> StoredMatrix:
        """A convolution is asked for with a dimension of 1, which the file leaves out."""
        if name.endswith(GATE_UP_BIAS):
            names = (name.replace(GATE_UP_BIAS, half) for half in (GATE_BIAS, UP_BIAS))
            halves = [as_floats(self.read(each, shape[0], shape[1] // 2)) for each in names]
            return torch.stack(halves, dim=2).view(shape)
        if name not in self._tensors:
            raise DraftlightError(f"{self.files[0]} has no tensor for {name}.")
        tensor = self._tensors[name]
        info = tensor.info
        assert math.prod(info.shape) == math.prod(shape)
        data = _bytes_of(info)
        if (head := tensor.rotated_head) and self._interleaved_rope:
            # Blocks never span rows, so rows can move without any change to their numbers.
            data = data.view(shape[0] // head, head // 2, 2, -1).transpose(1, 2).flatten()
        stored: StoredMatrix
        if info.type in FLOAT_TYPES:
            stored = data.view(FLOAT_TYPES[info.type]).view(shape)
        else:
            stored = BlockMatrix(info.type, data.view(shape[0] if shape[1:] else 1, -1), shape[-1])
        if name.endswith(".A_log"):  # the file has -exp(A_log)
            return as_floats(stored).view(shape).neg().log()
        return as_floats(stored) + 1 if info.lacks_one else stored

    def read_table(self, name: str, rows: int, width: int) -> StoredMatrix:
        if name not in self._tensors or (info := self._tensors[name].info).type not in FLOAT_TYPES:
            return self.read(name, rows, width)
        assert info.shape == (rows, width)
        return table_in_file(info.part.path, info.offset, FLOAT_TYPES[info.type], (rows, width))


class GgufTower:
    def __init__(self, tensors: dict[str, TensorInfo], width: int) -> None:
        self._tensors = tensors
        # Older converters wrote an MLP's two matrices under each other's names.
        first = tensors.get("v.blk.0.ffn_up.weight")
        self._is_swapped = bool(first and first.shape[-1] != width)

    def __call__(self, name: str) -> Tensor | None:
        if self._is_swapped:
            name = re.sub("ffn_(up|down)", lambda found: "ffn_up" if found[1] == "down" else "ffn_down", name)
        if not (info := self._tensors.get(name)):
            return None
        data = _bytes_of(info)
        if info.type in FLOAT_TYPES:
            tensor = data.view(FLOAT_TYPES[info.type]).view(info.shape)
        else:
            blocks = data.view(math.prod(info.shape[:-1]), -1)
            tensor = as_floats(BlockMatrix(info.type, blocks, info.shape[-1])).view(info.shape)
        second_frame = self(f"{name}.1")  # Qwen takes an image for a film of two equal frames
        return tensor if second_frame is None else tensor.float() + second_frame


def _bytes_of(info: TensorInfo) -> Tensor:
    """The file is read and not mapped, so its pages do not count as memory, and a change cannot crash us."""
    # These pages are quicker to fill than the heap's, and go back to the system as soon as they are dropped.
    data = untouched_zeros(info.size, huge_pages=True)
    try:
        with info.part.path.open("rb") as file:
            size = 0
            starts = info.starts or [info.offset]
            for start, run in zip(starts, data.chunk(len(starts)), strict=True):
                file.seek(start)
                size += file.readinto(run.numpy().data)
    except OSError as error:
        raise DraftlightError(f"Cannot read {info.part.label}: {error.strerror}.") from error
    if size != info.size:
        raise cut_short(info.part.label)
    return data
