"""This reads tensors by name, from safetensors files."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import EMBEDDING, HEAD
from draftlight_models.errors import DraftlightError
from draftlight_models.files import weight_files
from draftlight_models.kernels.blocks import LazyMatrix, StoredMatrix, float_chunks

# A model that also sees or hears puts its language model under one of these names. The rest is never read.
LANGUAGE_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
OTHER_FILES = {  # by their first bytes
    b"GGUF": "a GGUF file. Give the path of the file itself",
    b"version https://git-lfs": "only a Git LFS pointer. Run `git lfs pull` in its folder",
}
# A mapped tensor keeps a private mapping of its whole file alive, and Windows charges each in full against
# memory. A layer holds several tensors at once. Elsewhere a mapping costs only the pages that are read.
MAPPINGS_COST_MEMORY = sys.platform == "win32"


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> StoredMatrix: ...

    def read_table(self, name: str, rows: int, width: int) -> StoredMatrix:
        """Does as `read` does, but may leave the rows unread until they are wanted."""
        return self.read(name, rows, width)


class Checkpoint(Weights):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file_of: dict[str, Path] = {}
        self._key_of: dict[str, str] = {}
        for name in weight_files(folder):
            with _open(folder / name) as file:
                keys = {LANGUAGE_MODEL.sub("", key): key for key in file.keys()}  # noqa: SIM118 - no mapping
            self._key_of |= keys
            self._file_of |= dict.fromkeys(keys, folder / name)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def tied_table(self) -> str:
        """Of two tied tables, safetensors may have kept either one."""
        return HEAD if HEAD in self._file_of and EMBEDDING not in self._file_of else EMBEDDING

    def has_own_head(self, spec: ModelSpec) -> bool:
        """Says whether an output head is stored that is not just a copy of the embedding."""
        if not self._file_of.keys() >= {EMBEDDING, HEAD}:
            return False
        shape = (spec.vocab_rows, spec.hidden)
        embedding, head = (self.read_table(name, *shape) for name in (EMBEDDING, HEAD))
        chunks = ((embedding[rows], head[rows]) for rows in float_chunks(*shape))
        return not all(torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in chunks)

    def read(self, name: str, *shape: int) -> Tensor:
        with self._opened(name, shape) as file:
            tensor: Tensor = file.get_tensor(self._key_of[name])
        return tensor

    def read_table(self, name: str, rows: int, width: int) -> LazyMatrix:
        """The library can give rows only by mapping the whole file, or by reading the whole tensor."""
        with self._opened(name, (rows, width)) as file:
            dtype = FLOAT_TYPES[file.get_slice(self._key_of[name]).get_dtype()]
        path = self._file_of[name]
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            offset = file.tell() + header[self._key_of[name]]["data_offsets"][0]
        return table_in_file(path, offset, dtype, (rows, width))

    @contextmanager
    def _opened(self, name: str, shape: tuple[int, ...]) -> Iterator[Any]:
        """The file is opened for each read, so that the pages read so far do not pile up in memory."""
        if name not in self._file_of:
            raise DraftlightError(f"The weights in {self.folder} have no tensor {name}.")
        with _open(self._file_of[name]) as file:
            stored = file.get_slice(self._key_of[name])
            if (dtype := stored.get_dtype()) not in FLOAT_TYPES:
                raise DraftlightError(
                    f"{name} in {self.folder} is {dtype}, and weights must be 16- or 32-bit floats. "
                    "Pre-quantised checkpoints are not supported."
                )
            if (found := tuple(stored.get_shape())) != shape:
                raise DraftlightError(
                    f"{name} in {self.folder} has the shape {found}, but config.json implies {shape}."
                )
            yield file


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


def read_token_order(weights: Weights, name: str, size: int) -> Tensor:
    """Reads the one tensor of a Gemma assistant that holds token ids. Random weights keep them in order."""
    if not isinstance(weights, Checkpoint):
        return torch.arange(size)
    for file_name in weight_files(weights.folder):
        with safe_open(weights.folder / file_name, framework="pt") as file:
            if name in file.keys():  # noqa: SIM118 - no mapping
                order: Tensor = file.get_tensor(name).to(torch.int64, copy=True)
                if order.shape == (size,) and order.min() >= 0 and order.max() < size:
                    return order
    raise DraftlightError(f"The weights in {weights.folder} have no {name} with {size} token ids.")
