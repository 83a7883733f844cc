"""Each layer has a spec of its own. Its mixer, which lets tokens see each other, is attention or DeltaNet."""

from dataclasses import dataclass
from typing import ClassVar

from .rope_scaling import RopeSpec


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    window: int | None = None  # how many tokens each one sees, itself included
    score_scale: float | None = None  # if it is not the usual one
    qkv_bias: bool = False
    head_norms: bool = False  # an RMS norm on each query and key head
    value_norm: bool = False  # one with no gain on each value head
    gated: bool = False  # each channel of the result is scaled by the sigmoid of a further projection
    keys_are_values: bool = False  # one projection gives both
    kv_source: int | None = None  # the earlier layer whose cache it reads, if it has no keys of its own

    @property
    def scale(self) -> float:
        return self.score_scale or self.head_dim**-0.5

    @property
    def width(self) -> int:
        """Counts the channels of the result."""
        return self.heads * self.head_dim

    @property
    def own_kv_heads(self) -> int:
        return self.kv_heads if self.kv_source is None else 0

    @property
    def projected(self) -> int:
        """Counts the channels of the queries, keys, values and gates, which come in that order."""
        return self.width * (1 + self.gated) + 2 * self.own_kv_heads * self.head_dim


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet (Yang et al., 2024) keeps a matrix for each head, in place of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution over the queries, keys and values
    # Value head h reads key head h % key_heads, as in a GGUF file. Otherwise neighbours share a key head.
    tiled_heads: bool = False

    rope: ClassVar[None] = None
    window: ClassVar[None] = None
    kv_source: ClassVar[None] = None

    @property
    def width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def logged(self) -> int:
        """Counts the channels that change the state: the convolved ones, write strengths and decays."""
        return self.convolved + 2 * self.value_heads

    @property
    def projected(self) -> int:
        """The output's gates come last."""
        return self.logged + self.width


MixerSpec = AttentionSpec | DeltaNetSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    intermediate: int  # the width of the MLP
