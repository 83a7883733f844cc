"""A layer is a mixer, which lets tokens see each other, and a feed-forward part.

Each kind says its own tensors and cache. Matrices have transformers' names, and are grouped by the field of
the loaded layer that holds them.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .rope_scaling import RopeSpec

EXPERTS = "mlp.experts."
# gpt-oss's activation is (up + 1) * gate * sigmoid(SWISH_SLOPE * gate), with both held within CLAMP.
SWISH_SLOPE = 1.702
CLAMP = 7.0


class MatrixShape(NamedTuple):
    name: str
    outputs: int
    inputs: int
    # At 4 bits, two thirds of the divergence would come from the value and down projections.
    least_bits: int = 4
    experts: int = 1  # whose outputs follow one another
    active: int = 1  # how many of them a token reads


MatrixStack = tuple[MatrixShape, ...]  # matrices that read one input, and are multiplied as one


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    window: int | None = None  # how many tokens each one sees, itself included
    score_scale: float | None = None  # if it is not the usual one
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False  # each head has a score of its own in the softmax, which brings no value
    head_norms: bool = False  # an RMS norm on each query and key head
    value_norm: bool = False  # one with no gain on each value head
    gated: bool = False  # each channel of the result is scaled by the sigmoid of a further projection
    keys_are_values: bool = False  # one projection gives both
    kv_source: int | None = None  # the earlier layer whose cache it reads, if it has no keys of its own

    state_values: ClassVar[int] = 0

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
        return self.width * (1 + self.gated) + self.slot_values

    @property
    def slot_values(self) -> int:
        """Counts what its cache holds for each token."""
        return 2 * self.own_kv_heads * self.head_dim

    @property
    def int8_slot_bytes(self) -> int:
        """Each key and each value has a float32 scale."""
        return self.slot_values + 2 * self.own_kv_heads * 4

    def vector_values(self, hidden: int) -> int:
        return (
            self.qkv_bias * self.projected
            + self.out_bias * hidden
            + self.sinks * self.heads
            + self.head_norms * (self.heads + self.own_kv_heads) * self.head_dim
        )

    def slots_kept(self, capacity: int, spare: int) -> int:
        """`capacity` is enough for a whole chat. A ring needs `spare` slots beyond what it reads."""
        return min(self.window + spare, capacity) if self.window else capacity

    def matrices(self, hidden: int) -> dict[str, MatrixStack]:
        """A gated layer's query projection holds the gates too."""
        inputs = [MatrixShape("self_attn.q_proj.weight", self.width * (1 + self.gated), hidden)]
        if self.own_kv_heads:
            keys = MatrixShape("self_attn.k_proj.weight", self.kv_heads * self.head_dim, hidden)
            name = keys.name if self.keys_are_values else "self_attn.v_proj.weight"
            inputs += [keys, keys._replace(name=name, least_bits=8)]
        return {
            "mixer_in": tuple(inputs),
            "mixer_out": (MatrixShape("self_attn.o_proj.weight", hidden, self.width),),
        }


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

    @property
    def slot_values(self) -> int:
        return self.logged

    @property
    def state_values(self) -> int:
        return self.key_dim * self.width

    def vector_values(self, hidden: int) -> int:
        return self.taps * self.convolved + 2 * self.value_heads + self.value_dim

    def slots_kept(self, capacity: int, spare: int) -> int:
        return self.taps + spare

    def matrices(self, hidden: int) -> dict[str, MatrixStack]:
        """An error in a write strength or a decay stays in the state, and their matrices are tiny."""
        inputs = (
            MatrixShape("linear_attn.in_proj_qkv.weight", self.convolved, hidden),
            MatrixShape("linear_attn.in_proj_b.weight", self.value_heads, hidden, least_bits=8),
            MatrixShape("linear_attn.in_proj_a.weight", self.value_heads, hidden, least_bits=8),
            MatrixShape("linear_attn.in_proj_z.weight", self.width, hidden),
        )
        return {
            "mixer_in": inputs,
            "mixer_out": (MatrixShape("linear_attn.out_proj.weight", hidden, self.width),),
        }


@dataclass(frozen=True)
class MlpSpec:
    width: int

    @property
    def shared(self) -> "MlpSpec":
        """Gives the part that every token goes through."""
        return self

    def activations(self, hidden: int) -> int:
        """Counts the most values that a row holds at once."""
        return 4 * self.width

    def vector_values(self, hidden: int) -> int:
        return 0

    def matrices(self, hidden: int) -> dict[str, MatrixStack]:
        gate, up = (MatrixShape(f"mlp.{part}_proj.weight", self.width, hidden) for part in ("gate", "up"))
        return {
            "gate_up": (gate, up),
            "down": (MatrixShape("mlp.down_proj.weight", hidden, self.width, least_bits=5),),
        }


@dataclass(frozen=True)
class ExpertsSpec:
    """A router picks each token's likeliest experts, which are MLPs, and weighs them by their softmax."""

    count: int
    active: int
    width: int
    shared: MlpSpec | None = None  # every token goes through it; the router's last output is its gate
    # In Gemma 4 the shared part has no gate. Each part has norms of its own, and each expert a scale.
    normed_apart: bool = False
    clamped: bool = False  # gpt-oss has its own activation, and biases on the router and every matrix

    @property
    def router_outputs(self) -> int:
        return self.count + (self.shared is not None and not self.normed_apart)

    def activations(self, hidden: int) -> int:
        return self.active * (3 * self.width + hidden) + (
            self.shared.activations(hidden) if self.shared else 0
        )

    def vector_values(self, hidden: int) -> int:
        biases = self.clamped * self.count * (1 + 2 * self.width + hidden)
        return self.router_outputs * hidden + biases + self.normed_apart * (3 * hidden + self.count)

    def matrices(self, hidden: int) -> dict[str, MatrixStack]:
        stacks = {
            f"experts_{each.name.split('.')[1].removesuffix('_proj')}": (
                each._replace(
                    name=each.name.replace("mlp.", EXPERTS),
                    outputs=self.count * each.outputs,
                    experts=self.count,
                    active=self.active,
                ),
            )
            for stack in MlpSpec(self.width).matrices(hidden).values()
            for each in stack
        }
        return stacks | (self.shared.matrices(hidden) if self.shared else {})


MixerSpec = AttentionSpec | DeltaNetSpec
FeedForwardSpec = MlpSpec | ExpertsSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec
