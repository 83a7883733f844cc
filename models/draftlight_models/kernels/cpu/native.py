"""These are the operations as int8 and int4 CPU kernels. A call only records one, for a program to replay."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from draftlight_models.config.spec import ModelSpec

from ..kv_cache import LayerCache, Placement
from .arena import WeightArena, untouched_zeros
from .pool import Pool, Program

# These mirror csrc/.
MAX_ROWS = 64
MAX_STREAMS = 4
PANEL = 16
GROUP = 32
GROUP_BYTES = {8: 544, 4: 288}  # by bits
BLOCK = 16
BLOCK_BYTES = 24
CACHE_LINE_SLOTS = 16
ATTENTION_TILE = 6
STORE, ADD, GATE = range(3)

PACK_ROWS = 256  # rows widened to float32 at a time: few enough to stay in the CPU's cache


def unsupported_shape(spec: ModelSpec) -> str | None:
    """Says why the kernels cannot run this model, if they cannot."""
    sizes = {
        "hidden size": (spec.hidden, GROUP),
        "intermediate size": (spec.intermediate, GROUP),
        "attention width": (spec.heads * spec.head_dim, GROUP),
        "head size": (spec.head_dim, CACHE_LINE_SLOTS),
    }
    for name, (size, multiple) in sizes.items():
        if size % multiple:
            return f"its {name}, {size}, is not a multiple of {multiple}"
    return None


def packed_bytes(outputs: int, inputs: int, bits: int) -> int:
    return -(-outputs // PANEL) * (inputs // GROUP) * GROUP_BYTES[bits]


def cache_capacity(context: int) -> int:
    """Gives an odd number of lines. With a power of two, every head would land on the same CPU cache sets."""
    return (-(-context // CACHE_LINE_SLOTS) | 1) * CACHE_LINE_SLOTS


def _bits_of(matrix: Tensor) -> int:
    return 8 if matrix.shape[2] == GROUP_BYTES[8] else 4


class NativeKernels:
    """Results live in buffers that every layer reuses: each holds until its operation is next called."""

    def __init__(self, spec: ModelSpec, pool: Pool, bits: int = 8) -> None:
        self.spec = spec
        self.bits = bits
        self.weights_are_finite = True  # noted here, because rounding turns a NaN into an ordinary number
        self._pool = pool
        self.arena = WeightArena()
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._program = pool.new_program()

    @contextmanager
    def recording(self) -> Iterator[Program]:
        self._program = self._pool.new_program()
        yield self._program
        self._program = self._pool.new_program()

    def store_vector(self, vector: Tensor) -> Tensor:
        self.weights_are_finite &= bool(vector.isfinite().all())
        return vector.to(torch.float32, copy=True).contiguous()

    def store_matrix(self, *parts: Tensor, bits: int | None = None) -> Tensor:
        """Packs into [panel][group][GROUP_BYTES], with zero rows to fill each part's last panel."""
        panels = [-(-len(part) // PANEL) for part in parts]
        packed, staging = self._room_for(sum(panels), parts[0].shape[1], bits or self.bits)
        for part, destination in zip(parts, packed.split(panels), strict=True):
            for rows, into in zip(part.split(PACK_ROWS), destination.split(PACK_ROWS // PANEL), strict=True):
                staging[: len(rows)] = rows
                staging[len(rows) :] = 0
                self._pack(staging, into)
        return packed

    def store_vocabulary(self, matrix: Tensor) -> Tensor:
        return self.store_matrix(matrix, bits=8)  # the head's errors reach the logits undamped

    def store_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        """Each panel holds 8 gate channels and their 8 up channels."""
        packed, staging = self._room_for(2 * len(gate) // PANEL, gate.shape[1], self.bits)
        pieces = [matrix.unflatten(0, (-1, PANEL // 2)).split(PACK_ROWS // PANEL) for matrix in (gate, up)]
        for gate_rows, up_rows, into in zip(*pieces, packed.split(PACK_ROWS // PANEL), strict=True):
            halves = staging.unflatten(0, (-1, 2, PANEL // 2))[: len(into)]
            halves[:, 0] = gate_rows
            halves[:, 1] = up_rows
            self._pack(staging, into)
        return packed

    def _room_for(self, panels: int, inputs: int, bits: int) -> tuple[Tensor, Tensor]:
        packed = self.arena.take(packed_bytes(panels * PANEL, inputs, bits))
        return packed.view(panels, -1, GROUP_BYTES[bits]), self._buffer("staging", PACK_ROWS, inputs)

    def _pack(self, staging: Tensor, into: Tensor) -> None:
        self.weights_are_finite &= bool(staging.sum().isfinite())
        program = self._pool.new_program()
        program.add("pack", into, staging, staging.shape[1], _bits_of(into))
        program.run(len(into))

    def new_cache(self, capacity: int) -> LayerCache:
        if capacity % CACHE_LINE_SLOTS:
            raise ValueError(f"the cache must hold a multiple of {CACHE_LINE_SLOTS} slots")
        size = self.spec.kv_heads * capacity * self.spec.head_dim * 2
        return LayerCache(*(untouched_zeros(size).view(torch.float16) for _ in range(2)))

    def move_slots(self, cache: LayerCache, sources: Sequence[int], start: int) -> None:
        """This runs at once and is not recorded. csrc/attention.c describes the two layouts."""
        line = CACHE_LINE_SLOTS
        keys = cache.keys.view(self.spec.kv_heads, -1, self.spec.head_dim, line)
        values = cache.values.view(self.spec.kv_heads, self.spec.head_dim // line, -1, line)
        old = torch.tensor(sources)
        new = torch.arange(start, start + len(sources))
        keys[:, new // line, :, new % line] = keys[:, old // line, :, old % line]
        values[:, :, new] = values[:, :, old]

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        out = self._buffer("embed", MAX_ROWS, self.spec.hidden)
        self._program.add("embed", out, table, tokens, self.spec.hidden)
        return out

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: Tensor) -> Tensor:
        return self._matmul(self._buffer("linear", len(x), len(matrix) * PANEL), x, gain, matrix, STORE)

    def norm_gated(self, x: Tensor, gain: Tensor, gate_up: Tensor) -> Tensor:
        return self._matmul(self._buffer("gated", len(x), len(gate_up) * PANEL // 2), x, gain, gate_up, GATE)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        return self._matmul(residual, x, None, matrix, ADD)

    def attend(
        self,
        qkv: Tensor,
        bias: Tensor | None,
        head_gains: Tensor | None,
        rotations: Tensor,
        cache: LayerCache,
        placement: Placement,
    ) -> Tensor:
        """The mask's rows must be as long as the cache, and are read up to the next multiple of 16 slots."""
        spec = self.spec
        capacity = placement.mask.shape[1]
        out = self._buffer("attend", len(qkv), spec.heads * spec.head_dim)
        scores = self._buffer("scores", self._pool.threads * ATTENTION_TILE, capacity)
        tensors = (out, qkv, bias, head_gains, *cache, rotations, *placement, scores)
        sizes = (spec.heads, spec.kv_heads, spec.head_dim, capacity)
        for kernel in ("write_cache", "attend"):
            self._program.add(kernel, *tensors, *sizes, float(spec.norm_epsilon))
        return out

    def _matmul(self, out: Tensor, x: Tensor, gain: Tensor | None, matrix: Tensor, finish: int) -> Tensor:
        inputs = x.shape[1]
        bits = _bits_of(matrix)
        quantised = self._buffer("quantised", MAX_ROWS, inputs // BLOCK * BLOCK_BYTES // 4)
        # A small matrix gets fewer streams, so that each thread still has 4 units of work.
        streams = min(max(len(matrix) // (4 * self._pool.threads), 1), MAX_STREAMS)
        units = self._buffer("units", MAX_ROWS)
        self._program.add("quantise", quantised, units, x, gain, inputs, bits, float(self.spec.norm_epsilon))
        self._program.add("matmul", out, quantised, units, matrix, inputs, len(matrix), streams, bits, finish)
        return out

    def _buffer(self, name: str, *shape: int) -> Tensor:
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = torch.zeros(shape, dtype=torch.float32)
        return self._buffers[name, shape]
