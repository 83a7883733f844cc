"""This reads tensors by name, from safetensors files."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftlight_models.config.layers import MatrixStack
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import EMBEDDING, HEAD, layer_stacks
from draftlight_models.errors import DraftlightError
from draftlight_models.files import weight_files
from draftlight_models.kernels.blocks import LazyMatrix, StoredMatrix, float_chunks

from .layouts import find_stack, our_name

FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
OTHER_FILES = {  # by their first bytes
    b"GGUF": "a GGUF file. Give the path of the file itself",
    b"version https://git-lfs": "only a Git LFS pointer. Run `git lfs pull` in its folder",
}
MAPPINGS_COST_MEMORY = sys.platform == "win32"  # which charges a private mapping of a file in full


class Weights(Protocol):
    files: Sequence[Path] = ()

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> StoredMatrix: ...

    def read_table(self, name: str, rows: int, width: int) -> StoredMatrix:
        """Does as `read` does, but may leave the rows unread until they are wanted."""
        return self.read(name, rows, width)

    def read_stack(self, prefix: str, stack: MatrixStack) -> list[StoredMatrix]:
        return [self.read(prefix + each.name, each.outputs, each.inputs) for each in stack]

    def read_ids(self, name: str, count: int) -> Tensor:
        """Only a Gemma assistant has a tensor of token ids. Random weights keep them in order."""
        return torch.arange(count)


class _Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Checkpoint(Weights):
    """The library checks each file. It gives rows only by mapping a whole one, so we read them ourselves."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, _Entry] = {}
        self.files = [folder / name for name in weight_files(folder)]
        for path in self.files:
            with _open(path) as checked, path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for key in checked.keys():  # noqa: SIM118 - no mapping
                    entry = header[key]
                    offset = file.tell() + entry["data_offsets"][0]
                    self._entries[our_name(key)] = _Entry(path, entry["dtype"], tuple(entry["shape"]), offset)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def tied_table(self) -> str:
        """Of two tied tables, safetensors may have kept either one."""
        return HEAD if HEAD in self and EMBEDDING not in self else EMBEDDING

    def has_own_head(self, spec: ModelSpec) -> bool:
        """Says whether an output head is stored that is not just a copy of the embedding."""
        if not self._entries.keys() >= {EMBEDDING, HEAD}:
            return False
        shape = (spec.vocab_rows, spec.hidden)
        embedding, head = (self.read_table(name, *shape) for name in (EMBEDDING, HEAD))
        chunks = ((embedding[rows], head[rows]) for rows in float_chunks(*shape))
        return not all(torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in chunks)

    def check_layers(self, spec: ModelSpec) -> None:
        """Refuses matrices that disagree with the spec, before any is read."""
        for index, layer in enumerate(spec.layers):
            for stack in layer_stacks(spec, layer).values():
                find_stack(self, f"model.layers.{index}.", stack)

    def read(self, name: str, *shape: int) -> Tensor:
        return self.rows_of(name, *shape)[:].view(shape)

    def read_table(self, name: str, rows: int, width: int) -> LazyMatrix:
        return self.rows_of(name, rows, width)

    def read_stack(self, prefix: str, stack: MatrixStack) -> list[StoredMatrix]:
        return [read() for read in find_stack(self, prefix, stack)]

    def read_ids(self, name: str, count: int) -> Tensor:
        path, dtype, shape, offset = self._entry(name)
        if shape == (count,) and (kind := {"I32": torch.int32, "I64": torch.int64}.get(dtype)):
            ids = table_in_file(path, offset, kind, (1, count))[:][0].long()
            if ids.min() >= 0 and ids.max() < count:
                return ids
        raise DraftlightError(f"The weights in {self.folder} have no {name} with {count} token ids.")

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def rows_of(self, name: str, *shape: int, of_bytes: bool = False) -> LazyMatrix:
        path, dtype, found, offset = self._entry(name)
        if not (kind := ({"U8": torch.uint8} if of_bytes else FLOAT_TYPES).get(dtype)):
            raise DraftlightError(
                f"{name} in {self.folder} is {dtype}, and weights must be 16- or 32-bit floats. "
                "Pre-quantised checkpoints are not supported."
            )
        if found != shape:
            raise DraftlightError(
                f"{name} in {self.folder} has the shape {found}, but config.json implies {shape}."
            )
        return table_in_file(path, offset, kind, (math.prod(shape[:-1]), shape[-1] if shape else 1))

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise DraftlightError(f"The weights in {self.folder} have no tensor {name}.")
        return self._entries[name]


def table_in_file(path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, int]) -> LazyMatrix:
    def read_rows(part: slice) -> Tensor:
        rows = torch.empty(part.stop - part.start, shape[1], dtype=dtype)
        try:
            with path.open("rb") as file:
                file.seek(offset + part.start * shape[1] * dtype.itemsize)
                size = file.readinto(rows.view(torch.uint8).numpy().data)
        except OSError as error:
            raise DraftlightError(f"Cannot read {path}: {error.strerror}.") from error
        if size != rows.nbytes:
            raise DraftlightError(f"{path} is cut short. Download it again.")
        return rows

    return LazyMatrix(shape, read_rows)


def with_stored_head(spec: ModelSpec, weights: Weights) -> ModelSpec:
    """A fine-tune may train a head and leave the config tied. As in transformers, the weights decide."""
    if spec.tied_head and isinstance(weights, Checkpoint) and weights.has_own_head(spec):
        return replace(spec, tied_head=False)
    return spec


def _open(path: Path) -> Any:
    try:
        if MAPPINGS_COST_MEMORY:
            return safe_open(path, framework="pt", backend="pread")
        return safe_open(path, framework="pt")
    except FileNotFoundError as error:
        raise DraftlightError(f"{path} is missing.") from error
    except OSError as error:
        raise DraftlightError(f"Cannot read {path}: {error}.") from error
    except SafetensorError as error:
        with path.open("rb") as file:
            first_bytes = file.read(64)
        for start, kind in OTHER_FILES.items():
            if first_bytes.startswith(start):
                raise DraftlightError(f"{path} is {kind}.") from error
        raise DraftlightError(f"{path} is damaged or cut short ({error}). Download it again.") from error
