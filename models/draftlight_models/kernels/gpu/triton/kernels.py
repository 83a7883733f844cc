"""This puts the Triton kernels behind the network's operations. A Llama layer takes ten launches."""

import torch
import triton
from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec
from draftlight_models.config.spec import ModelSpec

from ...interface import AttentionWeights, DeltaWeights, Matrix, PostNorm
from ...kv_cache import Backlog, DeltaCache, LayerCache, Placement
from ..quantised import Formats, QuantisedKernels, Stack
from . import PREFILL_ROWS, attention, delta_rule, fused, matmul

MOST_DIRECT_ROWS = 128  # past this, widening the weights for cuBLAS costs less than multiplying directly


class TritonKernels(QuantisedKernels):
    needs_window = False
    prefill_rows = PREFILL_ROWS

    def __init__(
        self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, formats: Formats, matrix_units: bool
    ) -> None:
        super().__init__(spec, device, dtype, formats)
        self.matrix_units = matrix_units and dtype != torch.float32
        self.most_direct_rows = MOST_DIRECT_ROWS
        self._arrivals = torch.zeros(matmul.ENOUGH_PROGRAMS, dtype=torch.int32, device=device)
        # These are the input, gain and result of a norm that `add_normed` has already worked out.
        self._normed_ahead: tuple[Tensor | None, ...] = (None, None, None)

    def reference(self) -> QuantisedKernels:
        return QuantisedKernels(self.spec, self.device, self.dtype, self.formats)

    def place(
        self,
        layout: Tensor,
        length: int,
        window: int | None = None,
        ring: int | None = None,
        backlog: Backlog | None = None,
    ) -> Placement:
        return Placement(layout[0], layout[1], layout[2], backlog)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, Tensor):
            return super().linear(x, matrix)
        return self._multiply(x.new_empty((len(x), matrix.outputs)), x, matrix, adds=False)

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
        known_x, known_gain, normed = self._normed_ahead
        self._normed_ahead = (None, None, None)
        if normed is None or known_x is not x or known_gain is not gain:
            normed = fused.rms_norm(x, gain, self.spec.norm_epsilon)
        return self.linear(normed, matrix)

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return fused.gated(gate, up, self.spec.gelu)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, Tensor):
            return residual.addmm_(x, matrix.T)
        return self._multiply(residual, x, matrix, adds=True)

    def add_normed(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: PostNorm) -> Tensor:
        next_input = fused.add_normed(residual, self.linear(x, matrix), norm, self.spec.norm_epsilon)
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
        return attention.attend(qkv, cache, placement, spec, self.matrix_units)

    def delta_rule(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaWeights,
        cache: DeltaCache,
        placement: Placement,
    ) -> Tensor:
        return delta_rule.delta_rule(spec, projected, weights, cache, placement, self.spec.norm_epsilon)

    def _multiply(self, out: Tensor, x: Tensor, matrix: Matrix, adds: bool) -> Tensor:
        if isinstance(matrix, Stack):
            sizes = [part.outputs for part in matrix.parts]
            for columns, part in zip(out.split(sizes, dim=1), matrix.parts, strict=True):
                self._multiply(columns, x, part, adds)
            return out
        if len(x) > self.most_direct_rows:
            matmul.multiply_widened(out, x, matrix, adds)
            return out
        # A matrix unit takes 16 rows in the time of one. Without one, every padding row is paid for.
        smallest, largest = (16, 32) if self.matrix_units else (1, 16)
        row_tile = min(max(triton.next_power_of_2(len(x)), smallest), largest)
        matmul.multiply_directly(out, x, matrix, adds, row_tile, self.matrix_units, self._arrivals)
        return out
