"""Packed weights are kept on disk, so that only a model's first start on the CPU has to quantise it.

A file is a line of JSON, then the tensors' bytes, each with a checksum. One that fails is packed again.
"""

import contextlib
import hashlib
import json
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from draftlight_models.files import stamps, weight_files
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.formats import Segment
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights, ExpertWeights, MlpWeights
from draftlight_models.network.transformer import Layer, MixtureWeights, PerLayerEmbedding, Transformer

PACKAGE = Path(__file__).parents[1]
# Whatever decides the packed bytes. Hashing it leaves no version number to forget.
FORMAT_SOURCES = (
    "config/layers.py",
    "config/tensors.py",
    "weights/assembly.py",
    "weights/checkpoint.py",
    "weights/layouts.py",
    "weights/packed_cache.py",
    "config/block_types.py",
    "kernels/blocks.py",
    "kernels/widening.py",
    "readers/gguf/*.py",
    "network/transformer.py",
    "kernels/cpu/formats.py",
    "kernels/cpu/packing.py",
    "kernels/cpu/native.py",
    "kernels/cpu/csrc/*pack.c",
    "kernels/cpu/csrc/formats.h",
    "kernels/cpu/csrc/simd.h",
)
SPARE_DISK_BYTES = 2 << 30
LONGEST_HEADER = 1 << 20
CHECKSUM_BYTES = 8
READERS = 4
GROUPS = {
    kind.__name__: kind
    for kind in (
        Layer,
        AttentionWeights,
        DeltaWeights,
        MlpWeights,
        ExpertWeights,
        MixtureWeights,
        PerLayerEmbedding,
    )
}


class PackedCache:
    """Make it before reading the checkpoint: a change during the read then shows at the next start."""

    def __init__(self, source: Path, kernels: NativeKernels, files: Sequence[Path] = ()) -> None:
        """`source` is a model's folder or file. `files` hold its weights, unless they are safetensors."""
        self._kernels = kernels
        self._source = source.resolve()
        name = hashlib.sha256(bytes(self._source)).hexdigest()[:16]
        self.path = cache_folder() / "weights" / f"{name}-int{kernels.bits}.packed"
        files = files or [self._source / name for name in weight_files(self._source)]
        digest = hashlib.sha256(repr((kernels.spec, stamps(files))).encode())
        for pattern in FORMAT_SOURCES:
            paths = sorted(PACKAGE.glob(pattern))
            if not paths:  # or a change to the moved file would go unnoticed
                raise RuntimeError(f"FORMAT_SOURCES names {pattern}, which does not exist")
            for path in paths:
                digest.update(path.read_bytes())
        self._key = digest.hexdigest()

    def read(self, on_layer: Callable[[int], None]) -> Transformer | None:
        with contextlib.suppress(OSError, ValueError), self.path.open("rb") as file:
            header = _header(file)
            if header.get("key") == self._key:
                return self._read_network(file.tell(), header["layout"], on_layer)
        return None

    def write(self, network: Transformer) -> None:
        """Raises OSError if there is no room. Two launches at once leave the work to the first."""
        stored: list[Tensor] = []
        head = None if network.head is network.embedding else network.head
        parts = (network.embedding, network.final_norm, head, network.per_layer, *network.layers)
        layout = [_describe(part, stored) for part in parts]
        header = {"source": str(self._source), "key": self._key, "layout": layout}
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        # One name for every unfinished file, so that what a kill leaves is overwritten by the next write.
        unfinished = folder / "unfinished"
        with contextlib.suppress(Timeout), FileLock(folder / "lock", timeout=0):
            try:
                for stale in (self.path, unfinished, *orphans(folder)):
                    stale.unlink(missing_ok=True)
                if shutil.disk_usage(folder).free < sum(each.nbytes for each in stored) + SPARE_DISK_BYTES:
                    raise OSError(None, "the disk is nearly full")
                with unfinished.open("wb") as file:
                    file.write(_digest(header).encode() + json.dumps(header).encode() + b"\n")
                    for tensor in stored:
                        file.write(tensor.numpy().data)
                        file.write(_checksum(tensor))
                unfinished.replace(self.path)
            finally:
                unfinished.unlink(missing_ok=True)

    def _read_network(self, offset: int, layout: list[Any], on_layer: Callable[[int], None]) -> Transformer:
        """Reads on several threads, since most of the time goes on the first touch of fresh memory."""
        reads: list[Future[None]] = []

        def start_reading(dtype: torch.dtype, shape: list[int]) -> Tensor:
            nonlocal offset
            data = self._kernels.arena.take(dtype.itemsize * torch.Size(shape).numel())
            reads.append(readers.submit(self._fill, data, offset))
            offset += data.nbytes + CHECKSUM_BYTES
            return data.view(dtype).view(shape)

        def restore(entry: dict[str, Any] | None) -> Any:
            if entry is None:
                return None
            if "group" in entry:
                return GROUPS[entry["group"]](*map(restore, entry["parts"]))
            if "vector" in entry:
                return start_reading(torch.float32, entry["vector"])
            return tuple(Segment(name, start_reading(torch.uint8, shape)) for name, shape in entry["matrix"])

        with ThreadPoolExecutor(READERS) as readers:
            embedding, final_norm, head, per_layer, *layers = map(restore, layout)
            for index, read in enumerate(reads):
                on_layer(index * len(layers) // len(reads))
                read.result()
        on_layer(len(layers))
        spec = self._kernels.spec
        return Transformer(spec, self._kernels, embedding, layers, final_norm, head or embedding, per_layer)

    def _fill(self, tensor: Tensor, offset: int) -> None:
        with self.path.open("rb") as file:
            # Another launch may have replaced the file since its header was read.
            is_ours = _header(file).get("key") == self._key
            file.seek(offset)
            file.readinto(tensor.numpy().data)
            if not is_ours or file.read(CHECKSUM_BYTES) != _checksum(tensor):
                raise ValueError("damaged or cut short")


def _describe(part: Any, stored: list[Tensor]) -> dict[str, Any] | None:
    """Gives a part's entry in the header, and adds its tensors to `stored`."""
    if part is None:
        return None
    if isinstance(part, Tensor):
        stored.append(part)
        return {"vector": part.shape}
    if type(part).__name__ in GROUPS:
        return {"group": type(part).__name__, "parts": [_describe(each, stored) for each in part]}
    stored += [segment.panels for segment in part]
    return {"matrix": [(segment.format, segment.panels.shape) for segment in part]}


def _checksum(tensor: Tensor) -> bytes:
    """A plain sum runs at the speed of memory, and finds the holes that a power cut leaves."""
    words = tensor.numpy().reshape(-1).view("int32" if tensor.nbytes % 8 else "int64")
    return struct.pack("q", int(words.sum()) ^ tensor.nbytes)


def _digest(header: object) -> str:
    return hashlib.sha256(json.dumps(header).encode()).hexdigest()


def _header(file: BinaryIO) -> dict[str, Any]:
    digest = file.read(64).decode()
    header: dict[str, Any] = json.loads(file.readline(LONGEST_HEADER))
    if digest != _digest(header):
        raise ValueError("damaged")
    return header


def orphans(folder: Path) -> Iterator[Path]:
    """Yields files that are unreadable, or whose model is gone."""
    for path in folder.glob("*.packed"):
        try:
            with path.open("rb") as file:
                in_use = Path(_header(file)["source"]).exists()
        except ValueError:
            in_use = False
        if not in_use:
            yield path
