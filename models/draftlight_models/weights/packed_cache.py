"""Packed weights are kept on disk, so that only a model's first start on the CPU has to quantise it.

A file is a line of JSON, then the tensors' bytes, each with a checksum. One that fails is packed again.
"""

import contextlib
import hashlib
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from draftlight_models.files import weight_files
from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.network.transformer import Layer, Transformer

PACKAGE = Path(__file__).parents[1]
# Whatever decides the packed bytes. Hashing it leaves no version number to forget.
FORMAT_SOURCES = (
    "weights/checkpoint.py",
    "weights/packed_cache.py",
    "network/transformer.py",
    "kernels/cpu/native.py",
    "kernels/cpu/csrc/*.[ch]",
)
SPARE_DISK_BYTES = 2 << 30
LONGEST_HEADER = 1 << 20
CHECKSUM_BYTES = 8
READERS = 4


class PackedCache:
    """Make it before reading the checkpoint: a change during the read then shows at the next start."""

    def __init__(self, source: Path, kernels: NativeKernels) -> None:
        self._kernels = kernels
        self._source = source.resolve()
        name = hashlib.sha256(bytes(self._source)).hexdigest()[:16]
        self.path = cache_folder() / "weights" / f"{name}-int{kernels.bits}.packed"
        files = [(self._source / file).stat() for file in weight_files(self._source)]
        # The change time too, since a copy can keep the modification time of what it replaces.
        stamps = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in files]
        digest = hashlib.sha256(repr((kernels.spec, stamps)).encode())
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
        tensors = _tensors_of(network)
        layout = [None if each is None else [each.dtype.itemsize, *each.shape] for each in tensors]
        header = {"source": str(self._source), "key": self._key, "layout": layout}
        stored = [each for each in tensors if each is not None]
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

    def _read_network(
        self, offset: int, layout: list[list[int] | None], on_layer: Callable[[int], None]
    ) -> Transformer:
        """Reads on several threads, since most of the time goes on the first touch of fresh memory."""
        spec = self._kernels.spec
        fields = len(Layer._fields)
        with ThreadPoolExecutor(READERS) as readers:
            reads: list[Future[Tensor] | None] = []
            for entry in layout:
                if entry is None:
                    reads.append(None)
                    continue
                itemsize, *shape = entry
                data = self._kernels.arena.take(itemsize * torch.Size(shape).numel())
                tensor = data.view(torch.uint8 if itemsize == 1 else torch.float32).view(shape)
                reads.append(readers.submit(self._fill, tensor, offset))
                offset += tensor.nbytes + CHECKSUM_BYTES
            tensors: Iterator[Any] = (read and read.result() for read in reads)
            embedding = next(tensors)
            layers = []
            for index in range(spec.layers):
                on_layer(index)
                layers.append(Layer(*islice(tensors, fields)))
            final_norm, head = tensors
        on_layer(spec.layers)
        return Transformer(
            spec, self._kernels, embedding, layers, final_norm, embedding if head is None else head
        )

    def _fill(self, tensor: Tensor, offset: int) -> Tensor:
        with self.path.open("rb") as file:
            # Another launch may have replaced the file since its header was read.
            is_ours = _header(file).get("key") == self._key
            file.seek(offset)
            file.readinto(tensor.numpy().data)
            if not is_ours or file.read(CHECKSUM_BYTES) != _checksum(tensor):
                raise ValueError("damaged or cut short")
        return tensor


def _tensors_of(network: Transformer) -> list[Tensor | None]:
    head = None if network.head is network.embedding else network.head
    return [
        network.embedding,
        *(part for layer in network.layers for part in layer),
        network.final_norm,
        head,
    ]


def _checksum(tensor: Tensor) -> bytes:
    """A plain sum runs at the speed of memory, and finds the holes that a power cut leaves."""
    return struct.pack("q", int(tensor.numpy().reshape(-1).view("int64").sum()) ^ tensor.nbytes)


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
                in_use = Path(_header(file)["source"]).is_dir()
        except ValueError:
            in_use = False
        if not in_use:
            yield path
