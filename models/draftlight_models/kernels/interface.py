"""This protocol says what the network needs from a set of kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec, ExpertsSpec

from .kv_cache import DeltaCache, LayerCache, Placement

Matrix = Any  # each set of kernels has its own form, which only it looks into


class AttentionWeights(NamedTuple):
    bias: Tensor | None = None
    head_gains: Tensor | None = None  # [query heads, key heads][head_dim]
    sinks: Tensor | None = None  # [query head]


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [tap][channel], the oldest token's first
    decay: Tensor  # [rate, bias][value head]; the state shrinks by exp(-rate * softplus(a + bias))
    gain: Tensor  # of the norm on each head's result


class MlpWeights(NamedTuple):
    gate_up: Matrix
    down: Matrix


class ExpertWeights(NamedTuple):
    """Each matrix and bias holds one expert's outputs after another's."""

    router: Tensor  # [output][channel], times the gain of the norm before it
    gate: Matrix
    up: Matrix
    down: Matrix
    router_bias: Tensor | None = None
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    scales: Tensor | None = None  # of each expert's share
    # If only some experts are held, this int32 table gives each one's place among them, or else -1.
    places: Tensor | None = None


class Offloaded(Protocol):
    """This is a feed-forward part that the CPU computes, for a layer that runs on a card."""

    def send(self, kernels: "Kernels", x: Tensor, logits: Tensor | None = None) -> None:
        """Whatever the card is given after this runs while the CPU works."""

    def receive(self, kernels: "Kernels", rows: int) -> Tensor:
        """Gives an MLP's sum with `x`, or [row][rank][channel] of the experts that the card lacks."""

    def streamed(self, rows: int) -> MlpWeights | ExpertWeights | None:
        """Copies all its weights to the card, for one use, if a pass this long is to run there."""


class PostNorm(NamedTuple):
    """Each run of as many channels as `gain` has is normed by itself."""

    gain: Tensor
    scale: Tensor | None = None  # multiplies the sum
    next_gain: Tensor | None = (
        None  # of the norm that reads the sum next, which kernels may do in the same launch
    )


class Kernels(Protocol):
    """Activations are [row][channel]. The operations are as coarse as the native kernels fuse them."""

    rounds_activations: bool
    slots_per_line: int  # how many slots one step along axis 1 of a cache holds

    def store_vector(self, vector: Tensor) -> Tensor:
        """Stores a norm's gain, a bias or a rotation table, in the form that the operations take."""

    def store_matrix(self, *parts: Tensor, least_bits: Sequence[int] = ()) -> Matrix:
        """Stacks [output][input] matrices, and stores them in the form that the linear operations take.

        Kernels that can round each part in its own way give it at least its `least_bits`.
        """

    def store_vocabulary(self, matrix: Tensor) -> Matrix:
        """Stores an embedding or output head, in a form that both `embed` and `logits` take."""

    def store_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Stores two matrices in the form that `norm_gated` takes."""

    def borrow(self, matrix: Matrix) -> Matrix:
        """Copies a matrix of the CPU kernels into its own form, with the same numbers."""

    def to_host(self, buffer: Tensor, x: Tensor) -> None:
        """Starts a copy into the first rows of a float32 buffer in main memory."""

    def from_host(self, buffer: Tensor) -> Tensor: ...

    def new_cache(self, spec: AttentionSpec, capacity: int, int8: bool = False) -> LayerCache: ...

    def new_delta_cache(self, spec: DeltaNetSpec, capacity: int) -> DeltaCache: ...

    def move_slots(self, caches: Sequence[LayerCache | DeltaCache], moves: Tensor) -> None:
        """Copies each slot in `moves[0]` to the one in `moves[1]`. Those are consecutive, and no later."""

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns rms_norm(x), in a buffer that no other operation reuses."""

    def concat(self, *parts: Tensor) -> Tensor:
        """Copies the parts' channels side by side, into a buffer that no other operation reuses."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Returns matrix(x), perhaps followed by padding channels."""

    def norm_linear(self, x: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
        """Returns matrix(rms_norm(x)), perhaps followed by padding channels."""

    def logits(self, x: Tensor, gain: Tensor, head: Matrix) -> Tensor:
        """Does as `norm_linear` does, and then applies the model's soft cap if it has one."""

    def norm_gated(self, x: Tensor, gain: Tensor | None, gate_up: Matrix) -> Tensor:
        """Returns activation(gate(n)) * up(n), where n = rms_norm(x), or x itself if there is no gain."""

    def convolve(
        self, x: Tensor, base: Tensor, offsets: Tensor, group: int, residual: Tensor | None
    ) -> Tensor:
        """Mixes each row with the pass's earlier ones, by `base` [side][tap][channel] plus its own offsets.

        Those are [row][side][tap][group of channels]. A residual takes the second side, and is added to.
        """

    def gate_inputs(self, x: Tensor, matrix: Matrix, inputs: Tensor, layer: int) -> Tensor:
        """Returns activation(matrix(x)) times this layer's share of the channels of `inputs`."""

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """Returns residual + matrix(x) + bias. It may overwrite `residual`."""

    def add_normed(self, residual: Tensor, x: Tensor, norm: PostNorm) -> Tensor:
        """Returns (residual + rms_norm(x)) * scale. It may overwrite `residual`."""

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
        """Sums each row's experts on rms_norm(x) by their shares, and `shared` by its gate.

        Unless they are normed apart, it adds that to `x`, which it may overwrite. Rows past `real_rows` are
        padding, and need no experts. Those that `weights` lacks come from `offloaded`.
        """

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Tensor,
        weights: AttentionWeights,
        rotations: Tensor | None,
        cache: LayerCache,
        placement: Placement,
    ) -> Tensor:
        """Adds the bias, norms and rotates the heads, fills the cache, attends under the mask, and gates.

        A layer with no keys of its own only reads the cache. This may overwrite `qkv`.
        """

    def delta_rule(
        self,
        spec: DeltaNetSpec,
        projected: Tensor,
        weights: DeltaWeights,
        cache: DeltaCache,
        placement: Placement,
    ) -> Tensor:
        """Settles the backlog, gives each row's normed and gated result, and logs the rows.

        A row's result follows from the settled state, the logged slots after it, and the row's ancestors.
        """
