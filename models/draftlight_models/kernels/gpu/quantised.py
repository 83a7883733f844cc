"""These are the PyTorch operations over quantised weights, for GPUs."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftlight_models.config.spec import ModelSpec

from ..pytorch import TorchKernels
from .formats import GROUP, QuantisedMatrix, quantise, reference_linear, rows_of

FEW_ROWS = 32


def can_quantise(spec: ModelSpec) -> bool:
    return not any(size % GROUP for size in (spec.hidden, spec.intermediate, spec.heads * spec.head_dim))


class QuantisedKernels(TorchKernels):
    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, bits: int) -> None:
        super().__init__(spec, device, dtype)
        self.bits = bits
        # A faster kernel goes here once it has passed its check on this device.
        self.few_rows_linear: Callable[[Tensor, QuantisedMatrix], Tensor] = reference_linear

    def store_matrix(self, *parts: Tensor) -> QuantisedMatrix:
        return quantise(torch.cat(parts) if parts[1:] else parts[0], self.bits, self.device)

    def store_vocabulary(self, matrix: Tensor) -> QuantisedMatrix:
        return quantise(matrix, 8, self.device)  # an error in the head goes straight into the logits

    def embed(self, tokens: Tensor, table: QuantisedMatrix) -> Tensor:
        return rows_of(table, tokens, self.dtype)

    def linear(self, x: Tensor, matrix: QuantisedMatrix) -> Tensor:
        return self.few_rows_linear(x, matrix) if len(x) <= FEW_ROWS else reference_linear(x, matrix)
