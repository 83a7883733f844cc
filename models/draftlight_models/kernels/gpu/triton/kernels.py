"""This puts the Triton kernels behind the network's operations. A Llama layer takes ten launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec, ExpertsSpec
from draftlight_models.config.spec import ModelSpec

from ...interface import AttentionWeights, DeltaWeights, ExpertWeights, Matrix, Offloaded, PostNorm
from ...kv_cache import Backlog, DeltaCache, LayerCache, MaskSpec, Placement
from ...pytorch import slotted_tensors
from ..quantised import Formats, QuantisedKernels, Stack, can_quantise
from . import PREFILL_ROWS, attention, delta_rule, experts, fused, matmul

MOST_DIRECT_ROWS = 128  # past this, dequantising for cuBLAS costs less than multiplying directly


class TritonKernels(QuantisedKernels):
    needs_window = False
    prefill_rows = PREFILL_ROWS

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        formats: Formats,
        tensor_cores: bool,
        multiprocessors: int,
    ) -> None:
        super().__init__(spec, device, dtype, formats)
        self.tensor_cores = tensor_cores and dtype != torch.float32
        self.most_direct_rows = MOST_DIRECT_ROWS
        self._multiprocessors = multiprocessors
        programs = matmul.PROGRAMS_PER_MULTIPROCESSOR * multiprocessors
        self._arrivals = torch.zeros(programs, dtype=torch.int32, device=device)
        self._all_rows = torch.full([1], 1 << 30, dtype=torch.int32, device=device)
        self._has_whole_tiles = can_quantise(spec)
        # These are the input, gain and result of a norm that `add_normed` has already worked out.
        self._normed_ahead: tuple[Tensor | None, ...] = (None, None, None)

    @property
    def reads_on_host(self) -> bool:
        return not self._has_whole_tiles and super().reads_on_host

    def reference(self) -> QuantisedKernels:
        return QuantisedKernels(self.spec, self.device, self.dtype, self.formats)

    def place(self, layout: Tensor, length: int, mask: MaskSpec, backlog: Backlog | None = None) -> Placement:
        return Placement(layout[0], layout[1], layout[2], backlog, mask)

    def move_slots(self, caches: Sequence[LayerCache | DeltaCache], moves: Tensor) -> None:
        tensors = slotted_tensors(caches)
        for kind in dict.fromkeys((each.shape, each.dtype) for each in tensors):
            fused.move_slots(tuple(each for each in tensors if (each.shape, each.dtype) == kind), moves)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, Tensor):
            return super().linear(x, matrix)
        return self._multiply(x.new_empty((len(x), matrix.outputs)), x, matrix, adds=False)

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(self._normed(x, gain), matrix)

    def logits(self, x: Tensor, gain: Tensor, head: Matrix) -> Tensor:
        """They stay in float32, since bfloat16 would round the likeliest to steps of 0.125."""
        if isinstance(head, Tensor) or len(x) > self.most_direct_rows:
            return super().logits(x, gain, head)
        out = x.new_empty((len(x), head.outputs), dtype=torch.float32)
        return self.capped(self._multiply(out, self._normed(x, gain), head, adds=False))

    def gated(self, gate: Tensor, up: Tensor, clamped: bool = False) -> Tensor:
        return fused.gated(gate, up, self.spec.gelu, clamped)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            residual += bias
        if isinstance(matrix, Tensor):
            return residual.addmm_(x, matrix.T)
        return self._multiply(residual, x, matrix, adds=True)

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
        if not self._has_whole_tiles:
            return super().experts(spec, x, gain, weights, shared, real_rows, offloaded)
        row_tile = matmul.routed_row_tile(len(x), self.tensor_cores)
        real_rows = self._all_rows if real_rows is None else real_rows
        routes, shares, logits = experts.route(spec, x, weights, real_rows, row_tile, self.spec.norm_epsilon)
        if offloaded:
            offloaded.send(self, x, logits)

        def multiply(rows: Tensor, matrix: Matrix, bias: Tensor | None, outputs: int) -> Tensor:
            # No program writes the picks of experts that are not held.
            out = (x.new_empty if weights.places is None else x.new_zeros)((len(shares), outputs))
            matmul.multiply_routed(out, rows, matrix, bias, routes, row_tile, self.tensor_cores)
            return out

        if weights.gate is None:
            results = x.new_zeros(len(shares), x.shape[1])
        else:
            normed = self._normed(x, gain)
            gate = multiply(normed, weights.gate, weights.gate_bias, spec.width)
            up = multiply(normed, weights.up, weights.up_bias, spec.width)
            results = multiply(
                self.gated(gate, up, spec.clamped), weights.down, weights.down_bias, x.shape[1]
            )
        if offloaded:
            results += offloaded.receive(self, len(x)).view_as(results)
        return experts.summed(results, shares, logits, None if spec.normed_apart else x, shared)

    def add_normed(self, residual: Tensor, x: Tensor, norm: PostNorm) -> Tensor:
        next_input = fused.add_normed(residual, x, norm, self.spec.norm_epsilon)
        self._normed_ahead = (residual, norm.next_gain, next_input)
        return residual

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        weights: AttentionWeights,
        rotations: Tensor | None,
        cache: LayerCache,
        placement: Placement,
    ) -> Tensor:
        fused.rotate_and_cache(spec, qkv, weights, rotations, cache, placement, self.spec.norm_epsilon)
        return attention.attend(
            qkv, weights.sinks, cache, placement, spec, self.tensor_cores, self._multiprocessors
        )

    def delta_rule(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaWeights,
        cache: DeltaCache,
        placement: Placement,
    ) -> Tensor:
        return delta_rule.delta_rule(spec, projected, weights, cache, placement, self.spec.norm_epsilon)

    def _normed(self, x: Tensor, gain: Tensor) -> Tensor:
        known_x, known_gain, normed = self._normed_ahead
        self._normed_ahead = (None, None, None)
        if normed is None or known_x is not x or known_gain is not gain:
            return fused.rms_norm(x, gain, self.spec.norm_epsilon)
        return normed

    def _multiply(self, out: Tensor, x: Tensor, matrix: Matrix, adds: bool) -> Tensor:
        if isinstance(matrix, Stack):
            sizes = [part.outputs for part in matrix.parts]
            for columns, part in zip(out.split(sizes, dim=1), matrix.parts, strict=True):
                self._multiply(columns, x, part, adds)
        elif len(x) > self.most_direct_rows:
            matmul.multiply_dequantised(out, x, matrix, adds)
        else:
            matmul.multiply_directly(out, x, matrix, adds, self.tensor_cores, self._arrivals)
        return out
