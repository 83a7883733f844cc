"""This protocol says what the network needs from a set of kernels."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from .kv_cache import LayerCache, Placement

Matrix = Any  # each set of kernels has its own form, which only it looks into


class Kernels(Protocol):
    """Activations are [row][channel]. The operations are as coarse as the native kernels fuse them."""

    def store_vector(self, vector: Tensor) -> Tensor:
        """Stores a norm's gain, a bias or the rotation table, in the form that the operations take."""

    def store_matrix(self, *parts: Tensor) -> Matrix:
        """Stacks [output][input] matrices, and stores them in the form that the linear operations take."""

    def store_vocabulary(self, matrix: Tensor) -> Matrix:
        """Stores an embedding or output head, in a form that both `embed` and `norm_linear` take."""

    def store_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Stores two matrices in the form that `norm_gated` takes."""

    def new_cache(self, capacity: int) -> LayerCache: ...

    def move_slots(self, cache: LayerCache, sources: Sequence[int], start: int) -> None:
        """Copies the keys and values in the `sources` slots to consecutive slots from `start` on."""

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor: ...

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
        """Returns matrix(rms_norm(x)), perhaps followed by padding channels."""

    def norm_gated(self, x: Tensor, gain: Tensor, gate_up: Matrix) -> Tensor:
        """Returns silu(gate(n)) * up(n), where n = rms_norm(x)."""

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns residual + matrix(x). It may overwrite `residual`."""

    def attend(
        self,
        qkv: Tensor,
        bias: Tensor | None,
        head_gains: Tensor | None,
        rotations: Tensor,
        cache: LayerCache,
        placement: Placement,
    ) -> Tensor:
        """Adds the bias, norms and rotates each query and key head, fills the cache, attends under the mask.

        May overwrite `qkv`.
        """
