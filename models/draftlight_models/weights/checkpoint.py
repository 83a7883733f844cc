"""This reads tensors by name, from safetensors files or as random numbers."""

import inspect
import re
import sys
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
from draftlight_models.kernels.blocks import StoredMatrix

# A model that also sees or hears puts its language model under one of these names. The rest is never read.
LANGUAGE_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
ROWS_COMPARED = 8192  # at once
FLOAT_TYPES = ("F32", "BF16", "F16")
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


class RandomWeights:
    """These are scaled so that activations keep their size from layer to layer. Every run gets the same."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._generator.device)
        limit = (3 / shape[-1]) ** 0.5
        return values.uniform_(-limit, limit, generator=self._generator) if shape[1:] else values.fill_(1)


class Checkpoint:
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
        tables = [self.read(name, spec.vocab_rows, spec.hidden) for name in (EMBEDDING, HEAD)]
        chunks = zip(*(table.split(ROWS_COMPARED) for table in tables), strict=True)
        return not all(torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in chunks)

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._file_of:
            raise DraftlightError(f"The weights in {self.folder} have no tensor {name}.")
        # Opened for each tensor, so that the pages read so far do not pile up in this process's memory.
        with _open(self._file_of[name]) as file:
            # Asked first, because PyTorch has no type for some of those that a file can name.
            if (dtype := file.get_slice(self._key_of[name]).get_dtype()) not in FLOAT_TYPES:
                raise DraftlightError(
                    f"{name} in {self.folder} is {dtype}, and weights must be 16- or 32-bit floats. "
                    "Pre-quantised checkpoints are not supported."
                )
            tensor: Tensor = file.get_tensor(self._key_of[name])
        if tensor.shape != shape:
            raise DraftlightError(
                f"{name} in {self.folder} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}."
            )
        return tensor.clone() if MAPPINGS_COST_MEMORY and not _can_read_unmapped() else tensor


def with_stored_head(spec: ModelSpec, weights: Weights) -> ModelSpec:
    """A fine-tune may train a head and leave the config tied. As in transformers, the weights decide."""
    if spec.tied_head and isinstance(weights, Checkpoint) and weights.has_own_head(spec):
        return replace(spec, tied_head=False)
    return spec


def _can_read_unmapped() -> bool:
    """Says whether this safetensors has a choice of backend, which older ones lack."""
    return "backend" in inspect.signature(safe_open).parameters


def _open(path: Path) -> Any:
    try:
        if MAPPINGS_COST_MEMORY and _can_read_unmapped():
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
