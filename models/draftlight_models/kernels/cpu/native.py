"""These are the operations as quantised CPU kernels. A call only records one, for a program to replay."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_models.config.block_types import BLOCK_TYPES, GROUP
from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec, ExpertsSpec
from draftlight_models.config.spec import ModelSpec

from ..blocks import StoredMatrix
from ..handoff import dividing
from ..interface import AttentionWeights, DeltaWeights, ExpertWeights, Offloaded, PostNorm
from ..kv_cache import DeltaCache, LayerCache, Placement
from ..pytorch import move_in_rings
from .arena import untouched_zeros
from .formats import (
    PANEL,
    VOCABULARY_FORMAT,
    PackedMatrix,
    Segment,
    codebook,
    format_number,
    rounded_format,
    span_bytes,
)
from .limits import CACHE_LINE_SLOTS, MAX_ROWS, cache_capacity, logged_channels
from .packing import Packer
from .pool import Argument, Pool, Program
from .variants import core_family

# These mirror csrc/.
MAX_STREAMS = {"INTEL": 4, "ZEN3": 3, "ZEN4": 2}[core_family()]
ACTIVATION_BYTES = 64  # for a group
ATTENTION_TILE = 12  # queries, at most
ROUTES_BYTES = 32 << 10
STORE, ADD, SILU_GATE, GELU_GATE, CLAMPED_GATE, GELU_TIMES, SOFT_CAP = range(7)


class Routing(NamedTuple):
    routes: Tensor | None = None
    experts: int = 1
    active: int = 1


DENSE = Routing()


def _outputs(matrix: PackedMatrix) -> int:
    return sum(len(segment.panels) for segment in matrix) * PANEL


def _cache_fields(cache: LayerCache) -> tuple[Argument, ...]:
    kv_heads, lines, head_dim, _ = cache.keys.shape
    return (*cache, kv_heads, head_dim, lines * CACHE_LINE_SLOTS)


class NativeKernels:
    """Results live in buffers that every layer reuses: each holds until its operation is next called."""

    rounds_activations = True
    slots_per_line = CACHE_LINE_SLOTS

    def __init__(self, spec: ModelSpec, pool: Pool, bits: int = 8) -> None:
        self.spec = spec
        self.bits = bits  # for matrices that come as floats
        self._pool = pool
        self._packer = Packer(pool)
        self.arena = self._packer.arena
        self._vectors_are_finite = True
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._program = pool.new_program()

    @property
    def weights_are_finite(self) -> bool:
        return self._vectors_are_finite and self._packer.saw_only_finite

    @contextmanager
    def recording(self) -> Iterator[Program]:
        self._program = self._pool.new_program()
        with dividing(self._program.add_handoff):
            yield self._program
        self._program = self._pool.new_program()

    def store_vector(self, vector: Tensor) -> Tensor:
        self._vectors_are_finite &= bool(vector.isfinite().all())
        return vector.to(torch.float32, copy=True).contiguous()

    def store_matrix(self, *parts: StoredMatrix, least_bits: Sequence[int] = ()) -> PackedMatrix:
        formats = [rounded_format(self.bits, least) for least in least_bits or [0] * len(parts)]
        return self._packer.pack(parts, formats)

    def store_vocabulary(self, matrix: StoredMatrix) -> PackedMatrix:
        return self._packer.pack([matrix], [VOCABULARY_FORMAT])

    def store_gated(self, gate: StoredMatrix, up: StoredMatrix) -> PackedMatrix:
        """The two stay a segment each, since their formats may differ."""
        return self.store_matrix(gate) + self.store_matrix(up)

    def borrow(self, matrix: PackedMatrix) -> PackedMatrix:
        return tuple(
            Segment(name, self.arena.take(panels.nbytes).view_as(panels).copy_(panels))
            for name, panels, _ in matrix
        )

    def to_host(self, buffer: Tensor, x: Tensor) -> None:
        width = x.shape[1]
        self._program.add("copy_channels", buffer, x, None, 0, width, width, 0, 0, width)

    def from_host(self, buffer: Tensor) -> Tensor:
        self.to_host(out := self._buffer("from the host", *buffer.shape), buffer)
        return out

    def new_cache(self, spec: AttentionSpec, capacity: int, int8: bool = False) -> LayerCache:
        """Rounds the capacity up. Axis 1 counts lines of slots, in the layout that attention.h describes."""
        lines = cache_capacity(capacity) // CACHE_LINE_SLOTS

        def zeros(dtype: torch.dtype, heads: int, width: int) -> Tensor:
            shape = (heads, lines, width, CACHE_LINE_SLOTS)
            return untouched_zeros(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

        dtype = torch.int8 if int8 else torch.float16
        return LayerCache(
            zeros(dtype, spec.kv_heads, spec.head_dim),
            zeros(dtype, spec.kv_heads * spec.head_dim // CACHE_LINE_SLOTS, CACHE_LINE_SLOTS),
            zeros(torch.float32, spec.kv_heads, 2) if int8 else None,
        )

    def new_delta_cache(self, spec: DeltaNetSpec, capacity: int) -> DeltaCache:
        log = torch.zeros(1, capacity, logged_channels(spec), dtype=torch.float32)
        return DeltaCache(
            log, torch.zeros(spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32)
        )

    def move_slots(self, caches: Sequence[LayerCache | DeltaCache], moves: Tensor) -> None:
        """This runs at once and is not recorded."""
        sources, (start, *_) = moves.tolist()
        if not all(0 <= new <= old for new, old in enumerate(sources, start)):  # the kernel copies in order
            raise ValueError("a slot is out of range, or would move forwards")
        program = self._pool.new_program()
        for cache in caches:
            if isinstance(cache, DeltaCache):
                move_in_rings([cache.log], moves)
            else:
                program.add("move_slots", *_cache_fields(cache), moves[0], start)
        program.run(len(sources))

    def embed(self, tokens: Tensor, table: PackedMatrix, scale: float = 1.0) -> Tensor:
        ((name, panels, _),) = table
        width = panels.shape[1] // (PANEL * span_bytes(name)) * BLOCK_TYPES[name].span
        out = self._buffer(f"embed times {scale}", MAX_ROWS, width)
        self._program.add(
            "embed", out, panels, codebook(name), tokens, format_number(name), width, float(scale)
        )
        return out

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        return self._linear(self._buffer("plain linear", len(x), _outputs(matrix)), x, None, matrix, STORE)

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: PackedMatrix) -> Tensor:
        return self._linear(self._buffer("linear", len(x), _outputs(matrix)), x, gain, matrix, STORE)

    def logits(self, x: Tensor, gain: Tensor, head: PackedMatrix) -> Tensor:
        out = self._buffer("logits", len(x), _outputs(head))
        return self._linear(out, x, gain, head, SOFT_CAP if self.spec.logit_cap else STORE)

    def convolve(
        self, x: Tensor, base: Tensor, offsets: Tensor, group: int, residual: Tensor | None
    ) -> Tensor:
        out = self._buffer("convolved", *x.shape) if residual is None else residual
        sizes = (x.shape[1], offsets.shape[1], base.shape[1], group, out is residual)
        self._program.add("convolve_rows", out, x, base, offsets, *sizes)
        return out

    def norm_gated(self, x: Tensor, gain: Tensor | None, gate_up: PackedMatrix) -> Tensor:
        gate, up = gate_up
        out = self._linear(self._buffer("gated", len(x), _outputs((gate,))), x, gain, (gate,), STORE)
        self._matmul(out, 0, x.shape[1], up, GELU_GATE if self.spec.gelu else SILU_GATE)
        return out

    def gate_inputs(self, x: Tensor, matrix: PackedMatrix, inputs: Tensor, layer: int) -> Tensor:
        width = _outputs(matrix)
        out = self._buffer("gated inputs", len(x), width)
        self._program.add(
            "copy_channels", out, inputs, None, 0, width, inputs.shape[1], 0, layer * width, width
        )
        return self._linear(out, x, None, matrix, GELU_TIMES)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        out = self.concat(torch.zeros_like(x))
        sizes = (len(weight), len(weight))
        self._program.add("add_normed", out, x, weight, None, *sizes, float(self.spec.norm_epsilon))
        return out

    def concat(self, *parts: Tensor) -> Tensor:
        """A prefill runs at least this far, since a drafter may read the result."""
        widths = [part.shape[1] for part in parts]
        out = parts[0].new_zeros(len(parts[0]), sum(widths))
        for index, (part, width) in enumerate(zip(parts, widths, strict=True)):
            self._program.add(
                "copy_channels", out, part, None, 0, sum(widths), width, sum(widths[:index]), 0, width
            )
        self._program.mark()
        return out

    def add_linear(
        self, residual: Tensor, x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None
    ) -> Tensor:
        return self._linear(residual, x, None, matrix, ADD, bias)

    def add_normed(self, residual: Tensor, x: Tensor, norm: PostNorm) -> Tensor:
        gain, scale, _ = norm
        sizes = (residual.shape[1], len(gain))
        self._program.add("add_normed", residual, x, gain, scale, *sizes, float(self.spec.norm_epsilon))
        return residual

    def experts(
        self,
        spec: ExpertsSpec,
        x: Tensor,
        gain: Tensor,
        weights: ExpertWeights,
        shared: Tensor | None = None,
        real_rows: Tensor | None = None,
        offloaded: Offloaded | None = None,
    ) -> Tensor:
        sizes = (x.shape[1], len(weights.router))
        logits = self._buffer("router", MAX_ROWS, len(weights.router))
        epsilon = float(self.spec.norm_epsilon)
        self._program.add("score_experts", logits, x, weights.router, weights.router_bias, *sizes, epsilon)
        if offloaded:
            offloaded.send(self, x, logits)
        picks = self._run_picks(spec, x, gain, weights, logits)
        elsewhere = offloaded.receive(self, len(x)) if offloaded else None
        out = self._buffer("experts", *x.shape) if spec.normed_apart else x
        self._program.add(
            "sum_experts", out, *picks, elsewhere, shared, logits, *sizes, spec.active, out is x
        )
        return out

    def experts_for_card(
        self,
        out: Tensor,
        spec: ExpertsSpec,
        x: Tensor,
        gain: Tensor,
        weights: ExpertWeights,
        logits: Tensor,
        uses: Tensor,
    ) -> None:
        """Follows the card's own logits, and writes what `Offloaded.receive` gives. `uses` counts picks."""
        picks = self._run_picks(spec, x, gain, weights, logits, uses)
        self._program.add("unsort_picks", out, *picks, x.shape[1], spec.active)

    def _run_picks(
        self,
        spec: ExpertsSpec,
        x: Tensor,
        gain: Tensor,
        weights: ExpertWeights,
        logits: Tensor,
        uses: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Gives the routes, and each pick's result."""
        hidden = x.shape[1]
        routes = self._buffer("routes", ROUTES_BYTES // 4)
        sizes = (logits.shape[1], spec.count, spec.active)
        self._program.add("route", routes, logits, weights.scales, weights.places, uses, *sizes)
        gated = self._buffer("experts' gates", MAX_ROWS * spec.active, spec.width)
        results = self._buffer("experts' results", len(gated), hidden)
        if weights.gate is not None:
            routing = Routing(routes, _outputs(weights.gate) // spec.width, spec.active)
            gate = CLAMPED_GATE if spec.clamped else GELU_GATE if self.spec.gelu else SILU_GATE
            self._quantise(x, gain, routing)
            self._matmul(gated, 0, hidden, weights.gate[0], STORE, weights.gate_bias, routing)
            self._matmul(gated, 0, hidden, weights.up[0], gate, weights.up_bias, routing)
            self._quantise(gated, None, routing, reads_picks=True)
            self._matmul(results, 0, spec.width, weights.down[0], STORE, weights.down_bias, routing)
        return routes, results

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        weights: AttentionWeights,
        rotations: Tensor | None,
        cache: LayerCache,
        placement: Placement,
    ) -> Tensor:
        """The mask has a column for each slot of the chat, and is read up to the next multiple of 16."""
        threads = self._pool.threads
        mask_width = placement.mask.shape[1]
        out = self._buffer("attend", len(qkv), spec.width)
        scores = self._buffer("scores", threads * ATTENTION_TILE, mask_width)
        arguments = (
            *_cache_fields(cache),
            *(out, qkv, *weights, rotations, placement.positions, placement.slots, placement.mask, scores),
            *(spec.heads, spec.rope.dims if spec.rope else 0, mask_width, threads),
            *(bool(spec.own_kv_heads), spec.value_norm, spec.gated),
            *(float(spec.scale), float(self.spec.norm_epsilon)),
        )
        self._program.add("write_cache", *arguments)
        if spec.own_kv_heads:
            self._program.mark()  # a prefill needs nothing past the last keys and values
        self._program.add("attend", *arguments)
        return out

    def delta_rule(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaWeights,
        cache: DeltaCache,
        placement: Placement,
    ) -> Tensor:
        assert placement.backlog
        _, capacity, logged = cache.log.shape
        out = self._buffer("delta", len(projected), spec.width)
        branches = self._buffer("branches", self._pool.threads, 1 + MAX_ROWS, spec.key_dim, spec.value_dim)
        self._program.add(
            "delta_rule",
            *(
                out,
                projected,
                *weights,
                *cache,
                placement.slots,
                placement.backlog.bounds,
                placement.mask,
                branches,
            ),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps, spec.tiled_heads),
            *(logged, capacity, placement.mask.shape[1], float(self.spec.norm_epsilon)),
        )
        widths = (logged, projected.shape[1])
        self._program.add(
            "copy_channels", cache.log, projected, placement.slots, capacity, *widths, 0, 0, logged
        )
        self._program.mark()
        return out

    def _linear(
        self,
        out: Tensor,
        x: Tensor,
        gain: Tensor | None,
        matrix: PackedMatrix,
        finish: int,
        bias: Tensor | None = None,
    ) -> Tensor:
        self._quantise(x, gain)
        for index, segment in enumerate(matrix):
            self._matmul(out, _outputs(matrix[:index]), x.shape[1], segment, finish, bias)
        return out

    def _quantise(
        self, x: Tensor, gain: Tensor | None, routing: Routing = DENSE, reads_picks: bool = False
    ) -> None:
        inputs = x.shape[1]
        tensors = (*self._activations(inputs, routing), x, gain, routing.routes)
        self._program.add("quantise", *tensors, inputs, reads_picks, float(self.spec.norm_epsilon))

    def _matmul(
        self,
        out: Tensor,
        first_output: int,
        inputs: int,
        segment: Segment,
        finish: int,
        bias: Tensor | None = None,
        routing: Routing = DENSE,
    ) -> None:
        """Multiplies the activations that were quantised last."""
        name, weights, chosen = segment
        panels = len(weights) // routing.experts
        # A small matrix gets fewer streams, so that each thread still has 4 units of work.
        streams = min(max(panels // (4 * self._pool.threads), 1), MAX_STREAMS)
        if routing is not DENSE:  # an expert's streams would end before the CPU's prefetcher was up to speed
            streams = 1
        cap = float(self.spec.logit_cap or 0)
        tensors = (
            out,
            *self._activations(inputs, routing),
            weights,
            codebook(name),
            chosen,
            bias,
            routing.routes,
        )
        sizes = (inputs, panels, streams, out.shape[1], first_output)
        self._program.add("matmul", *tensors, format_number(name), *sizes, finish, cap)

    def _activations(self, inputs: int, routing: Routing) -> tuple[Tensor, Tensor]:
        """Gives the room for quantised rows, and for their units."""
        rows = MAX_ROWS * routing.active
        return self._buffer("quantised", rows, inputs // GROUP * ACTIVATION_BYTES // 4), self._buffer(
            "units", rows
        )

    def _buffer(self, name: str, *shape: int) -> Tensor:
        if (name, shape) not in self._buffers:
            pages = untouched_zeros(4 * math.prod(shape))  # most passes use few of the rows
            self._buffers[name, shape] = pages.view(torch.float32).view(shape)
        return self._buffers[name, shape]
