"""These are the operations in plain PyTorch. They run on any device, and are the reference for the rest."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from draftlight_models.config.layers import CLAMP, SWISH_SLOPE, AttentionSpec, DeltaNetSpec, ExpertsSpec
from draftlight_models.config.spec import ModelSpec

from .blocks import float_chunks
from .delta_rule import delta_rule
from .interface import AttentionWeights, DeltaWeights, ExpertWeights, Matrix, Offloaded, PostNorm
from .kv_cache import (
    LEAST_SCALE,
    MOST_LEVEL,
    Backlog,
    DeltaCache,
    LayerCache,
    MaskSpec,
    Placement,
    dense_mask,
)

# An H100 would otherwise take cuDNN's attention, which builds a plan for every new length.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchKernels:
    needs_window = True  # attention reads a number of slots that is fixed on the host
    prefill_rows = 512  # on a GPU
    rounds_activations = False
    slots_per_line = 1

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.device = device
        self.dtype = dtype

    @property
    def reads_on_host(self) -> bool:
        """Says whether a pass reads which experts its rows have picked. No graph can hold such a pass."""
        return self.spec.experts is not None

    def reference(self) -> "TorchKernels":
        """Gives the plain kernels that take the same weights and cache. They check a faster subclass."""
        return self

    def store_vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.device, self.dtype, copy=True)

    def store_matrix(self, *parts: Tensor, least_bits: Sequence[int] = ()) -> Matrix:
        sizes = [len(part) for part in parts]
        stacked = torch.empty(sum(sizes), parts[0].shape[1], device=self.device, dtype=self.dtype)
        for rows, part in zip(stacked.split(sizes), parts, strict=True):
            for chunk in float_chunks(*part.shape):
                rows[chunk] = part[chunk]
        return stacked

    def store_vocabulary(self, matrix: Tensor) -> Matrix:
        return self.store_matrix(matrix)

    def store_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self.store_matrix(gate, up)

    def borrow(self, matrix: Matrix) -> Matrix:
        raise TypeError("unquantised kernels cannot hold packed weights")

    def to_host(self, buffer: Tensor, x: Tensor) -> None:
        buffer[: len(x)].copy_(x.float(), non_blocking=True)

    def from_host(self, buffer: Tensor) -> Tensor:
        return buffer.to(self.device, non_blocking=True, copy=True).to(self.dtype)

    def new_cache(self, spec: AttentionSpec, capacity: int, int8: bool = False) -> LayerCache:
        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(spec.kv_heads, capacity, width, device=self.device, dtype=dtype)

        keys, values = (zeros(spec.head_dim, torch.int8 if int8 else self.dtype) for _ in range(2))
        return LayerCache(keys, values, zeros(2, torch.float32) if int8 else None)

    def new_delta_cache(self, spec: DeltaNetSpec, capacity: int) -> DeltaCache:
        log = torch.zeros(1, capacity, spec.logged, device=self.device, dtype=self.dtype)
        return DeltaCache(
            log, log.new_zeros(spec.value_heads, spec.key_dim, spec.value_dim, dtype=torch.float32)
        )

    def move_slots(self, caches: Sequence[LayerCache | DeltaCache], moves: Tensor) -> None:
        move_in_rings(slotted_tensors(caches), moves)

    def place(self, layout: Tensor, length: int, mask: MaskSpec, backlog: Backlog | None = None) -> Placement:
        """Turns the rows' positions, slots and ancestors into what a layer takes, to read `length` slots."""
        return Placement(layout[0], layout[1], dense_mask(layout, length, mask), backlog)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = F.embedding(tokens, table) if isinstance(table, Tensor) else table.rows(tokens, self.dtype)
        return rows if scale == 1 else rows * scale

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, self.spec.norm_epsilon)

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix)

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(self.norm(x, gain), matrix)

    def logits(self, x: Tensor, gain: Tensor, head: Matrix) -> Tensor:
        return self.capped(self.norm_linear(x, gain, head))

    def capped(self, logits: Tensor) -> Tensor:
        cap = self.spec.logit_cap
        return logits.float().div_(cap).tanh_().mul_(cap) if cap else logits

    def norm_gated(self, x: Tensor, gain: Tensor | None, gate_up: Matrix) -> Tensor:
        both = self.linear(x, gate_up) if gain is None else self.norm_linear(x, gain, gate_up)
        gate, up = both.chunk(2, dim=-1)
        return self.gated(gate, up)

    def convolve(
        self, x: Tensor, base: Tensor, offsets: Tensor, group: int, residual: Tensor | None
    ) -> Tensor:
        side = int(residual is not None)
        taps = base.shape[1]
        weights = base[side].view(taps, -1, group) + offsets.view(len(x), 2, taps, -1, 1)[:, side]
        earlier = F.pad(x, (0, 0, taps - 1, 0)).unfold(0, taps, 1).flip(2).transpose(1, 2)
        mixed = (weights.flatten(2) * earlier).sum(1)
        return mixed if residual is None else residual + mixed

    def gate_inputs(self, x: Tensor, matrix: Matrix, inputs: Tensor, layer: int) -> Tensor:
        gate = self.linear(x, matrix)
        return self.gated(gate, inputs.narrow(1, layer * gate.shape[1], gate.shape[1]))

    def gated(self, gate: Tensor, up: Tensor, clamped: bool = False) -> Tensor:
        if clamped:
            gate = gate.clamp(max=CLAMP)
            return gate * (SWISH_SLOPE * gate).sigmoid() * (up.clamp(-CLAMP, CLAMP) + 1)
        return (F.gelu(gate, approximate="tanh") if self.spec.gelu else F.silu(gate)) * up

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return (residual if bias is None else residual + bias) + self.linear(x, matrix)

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
        def apply(inputs: Tensor, matrix: Matrix, bias: Tensor | None, expert: int, outputs: int) -> Tensor:
            own = slice(expert * outputs, (expert + 1) * outputs)
            product = self.linear(inputs, matrix[own] if isinstance(matrix, Tensor) else matrix.part(own))
            return product if bias is None else product + bias[own]

        logits = self.router_logits(x, weights)
        if offloaded:
            offloaded.send(self, x, logits)
        # Of equal logits the earlier wins, as in the CPU kernels, which must choose the same.
        ranked = logits[:, : spec.count].sort(descending=True, stable=True)
        tops, chosen = (each[:, : spec.active] for each in ranked)
        shares = tops.softmax(-1) if weights.scales is None else tops.softmax(-1) * weights.scales[chosen]
        places = chosen if weights.places is None else weights.places[chosen]
        picked = 1 + places[: len(x) if real_rows is None else int(real_rows)].flatten().cpu()
        _, *by_expert = picked.argsort().to(x.device).split(picked.bincount().tolist())
        normed = self.norm(x, gain)
        results = x.new_zeros(chosen.numel(), x.shape[1])
        for expert, picks in enumerate(by_expert):
            if len(picks):
                rows = normed[picks // spec.active]
                gate = apply(rows, weights.gate, weights.gate_bias, expert, spec.width)
                up = apply(rows, weights.up, weights.up_bias, expert, spec.width)
                results[picks] = apply(
                    self.gated(gate, up, spec.clamped), weights.down, weights.down_bias, expert, x.shape[1]
                )
        if offloaded:
            results += offloaded.receive(self, len(x)).view_as(results)
        total = torch.bmm(shares[:, None].to(x.dtype), results.unflatten(0, chosen.shape))[:, 0]
        if shared is not None:
            total = total + logits[:, -1:].sigmoid().to(x.dtype) * shared
        return total if spec.normed_apart else x + total

    def router_logits(self, x: Tensor, weights: ExpertWeights) -> Tensor:
        logits = F.linear(self._norm_heads(x.float()), weights.router.float())
        return logits if weights.router_bias is None else logits + weights.router_bias

    def add_normed(self, residual: Tensor, x: Tensor, norm: PostNorm) -> Tensor:
        gain, scale, _ = norm
        groups = x.unflatten(1, (-1, len(gain)))
        total = residual.view_as(groups) + self.norm(groups, gain)
        return (total if scale is None else total * scale).flatten(1)

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        weights: AttentionWeights,
        rotations: Tensor | None,
        cache: LayerCache,
        placement: Placement,
    ) -> Tensor:
        heads = spec.heads
        head_dim = spec.head_dim
        first_value = heads + spec.own_kv_heads
        rows, length = placement.mask.shape
        by_head = (
            (qkv if weights.bias is None else qkv + weights.bias).view(rows, -1, head_dim).transpose(0, 1)
        )
        queries_and_keys = by_head[:first_value]
        if weights.head_gains is not None:
            queries_and_keys = self._norm_heads(queries_and_keys) * weights.head_gains[:, None]
        if rotations is not None:
            queries_and_keys = _rotate(queries_and_keys, rotations[placement.positions])
        if spec.own_kv_heads:
            values = by_head[first_value : first_value + spec.kv_heads]
            places = placement.slots % cache.keys.shape[1] if spec.window else placement.slots
            values = self._norm_heads(values) if spec.value_norm else values
            _write(cache, places, queries_and_keys[heads:], values)
        # Query heads that share a key head become extra rows: with a mask, enable_gqa can pick a slow kernel.
        queries = queries_and_keys[:heads].reshape(1, spec.kv_heads, -1, head_dim)
        keys, values = cache.keys[None, :, :length], cache.values[None, :, :length]
        if cache.scales is not None:
            key_scales, value_scales = cache.scales[:, :length].split(1, dim=-1)
            keys, values = (keys * key_scales).to(qkv.dtype), (values * value_scales).to(qkv.dtype)
        mask = placement.mask.repeat(heads // spec.kv_heads, 1)
        if weights.sinks is None:
            with sdpa_kernel(ATTENTION_BACKENDS):
                attended = F.scaled_dot_product_attention(
                    queries, keys, values, attn_mask=mask, scale=spec.scale
                )
        else:
            sinks = weights.sinks[:, None].expand(-1, rows).reshape(spec.kv_heads, -1, 1)
            by_key_head = zip(queries[0] * spec.scale, keys[0], values[0], sinks, strict=True)
            attended = torch.stack([_attend_with_sinks(*each, mask) for each in by_key_head])
        attended = attended.reshape(heads, rows, head_dim).transpose(0, 1).reshape(rows, -1)
        return attended * qkv[:, -spec.width :].sigmoid() if spec.gated else attended

    def delta_rule(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaWeights,
        cache: DeltaCache,
        placement: Placement,
    ) -> Tensor:
        return delta_rule(spec, projected, weights, cache, placement, self.spec.norm_epsilon)

    def _norm_heads(self, heads: Tensor) -> Tensor:
        return F.rms_norm(heads, heads.shape[-1:], eps=self.spec.norm_epsilon)


def _write(cache: LayerCache, places: Tensor, keys: Tensor, values: Tensor) -> None:
    if cache.scales is not None:
        both = torch.stack([keys, values], dim=2).float()
        scales = both.abs().amax(-1).clamp(min=LEAST_SCALE) / MOST_LEVEL
        cache.scales[:, places] = scales
        keys, values = (both / scales[..., None]).round().to(torch.int8).unbind(2)
    cache.keys[:, places] = keys
    cache.values[:, places] = values


def _attend_with_sinks(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor, mask: Tensor) -> Tensor:
    scores = (queries @ keys.T).masked_fill_(~mask, -torch.inf)
    return torch.cat([scores, sinks], dim=1).softmax(1)[:, :-1] @ values


def slotted_tensors(caches: Sequence[LayerCache | DeltaCache]) -> list[Tensor]:
    return [tensor for cache in caches for tensor in cache.slotted()]


def move_in_rings(tensors: Sequence[Tensor], moves: Tensor) -> None:
    places = {capacity: moves % capacity for capacity in {tensor.shape[1] for tensor in tensors}}
    for tensor in tensors:
        sources, destinations = places[tensor.shape[1]]
        tensor[:, destinations] = tensor[:, sources]


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    cosine, sine = rotations.unbind(1)
    half = cosine.shape[1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], dim=-1)
