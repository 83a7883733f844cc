"""This reads a GGUF header into the same checked description of a model that config.json gives."""

from dataclasses import replace
from functools import cache

from draftlight_models.config.experts import experts_spec
from draftlight_models.config.families import Family
from draftlight_models.config.layer_settings import MOST_LAYERS, check_heads, with_shared_keys
from draftlight_models.config.layers import (
    AttentionSpec,
    DeltaNetSpec,
    FeedForwardSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
)
from draftlight_models.config.rope_scaling import LARGEST_HEAD
from draftlight_models.config.spec import (
    ModelSpec,
    as_gemma,
    as_granite,
    stretched_context,
    within_original_context,
)
from draftlight_models.config.values import count, flag, positive, wrong_value
from draftlight_models.errors import DraftlightError

from .header import Header
from .names import EMBEDDING_IN_FILE, HEAD_IN_FILE, has_prediction_head
from .rope import read_rope

SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}

# A file that lists no pattern has an odd layer out at this interval.
GLOBAL_INTERVAL = 6
NO_ROPE_INTERVAL = 4
ATTENTION_INTERVAL = 4
# Only Gemma 3 27B scales its scores by another size than its heads'. No key says so: its depth tells it.
GEMMA3_27B_LAYERS = 62


def spec_of(header: Header, family: Family) -> ModelSpec:
    """Where a checkpoint stores a norm's gain less one, the converter has added the one already."""
    metadata = header.metadata
    name = metadata["general.architecture"]
    if EMBEDDING_IN_FILE not in header.tensors:
        raise DraftlightError("The file lacks the model's weights.")
    spec = layered_spec(header, family, header.tensors[EMBEDDING_IN_FILE].shape[0])
    if metadata.get(f"{name}.attention.temperature_scale"):
        spec = within_original_context(spec)
    if family.multipliers:
        scales = (
            positive(metadata, f"{name}.{part}_scale", 1) for part in ("embedding", "residual", "logit")
        )
        spec = as_granite(spec, *scales)
    if family.gemma:
        width = count(metadata, f"{name}.embedding_length_per_layer_input", 0, least=0)
        cap = f"{name}.final_logit_softcapping"
        spec = as_gemma(spec, family, width, positive(metadata, cap) if metadata.get(cap) else None)
    # A file may count a head that was stripped from it, and the model runs as well without.
    return spec if has_prediction_head(header, spec, family) else replace(spec, mtp_layers=0)


def layered_spec(header: Header, family: Family, vocab_rows: int) -> ModelSpec:
    metadata = header.metadata
    name = metadata["general.architecture"]
    blocks = count(metadata, f"{name}.block_count")
    mtp_layers = count(metadata, f"{name}.nextn_predict_layers", 0, least=0)
    if mtp_layers >= blocks:
        raise DraftlightError("The file lacks the model's weights.")
    layers = read_layers(header, family, blocks, blocks - mtp_layers)
    return ModelSpec(
        vocab_rows=vocab_rows,
        hidden=count(metadata, f"{name}.embedding_length"),
        layers=layers,
        max_context=stretched_context(layers, count(metadata, f"{name}.context_length")),
        norm_epsilon=positive(metadata, f"{name}.attention.layer_norm_rms_epsilon"),
        tied_head=HEAD_IN_FILE not in header.tensors,
        mtp_layers=mtp_layers,
    )


def read_layers(header: Header, family: Family, blocks: int, layers: int) -> tuple[LayerSpec, ...]:
    """The file's blocks are the model's layers, and then those of its prediction head."""
    reader = _LayerReader(header, family, blocks)
    shared = reader.count("attention.shared_kv_layers", default=0, least=0) if family.gemma == 4 else 0
    mixers = with_shared_keys([reader.mixer(index) for index in range(layers)], shared)
    return tuple(LayerSpec(mixer, reader.feed_forward(index)) for index, mixer in enumerate(mixers))


class _LayerReader:
    def __init__(self, header: Header, family: Family, blocks: int) -> None:
        self._header = header
        self._family = family
        self._blocks = blocks
        self._prefix = f"{header.metadata['general.architecture']}."
        if blocks > MOST_LAYERS:
            raise wrong_value(f"{self._prefix}block_count", f"at most {MOST_LAYERS}", blocks)
        self._rope = cache(lambda *settings: read_rope(header, *settings))  # it may read from the hub

        # Of the families whose every layer may slide, only Phi's files say whether they do.
        intervals = {"gemma": GLOBAL_INTERVAL, "gpt-oss": 2, "mistral": blocks + 1}
        self._window = (
            self.count("attention.sliding_window", default=0, least=0) if family.pattern in intervals else 0
        )
        self._is_windowed = self._is_recurrent = [False] * blocks
        self._is_rotated = [True] * blocks
        if self._window:
            key = "attention.sliding_window_pattern"
            self._is_windowed = self._pattern(key, intervals[family.pattern], interval_key=key)
        if family.pattern == "deltanet":
            key = "attention.recurrent_layers"
            self._is_recurrent = self._pattern(key, ATTENTION_INTERVAL, "full_attention_interval")
        if family.pattern == "smollm3":
            self._is_rotated = self._pattern("attention.rope_pattern", NO_ROPE_INTERVAL)

    def count(self, key: str, layer: int | None = None, default: int | None = None, least: int = 1) -> int:
        """Where a layer is named, the key may hold one number for all layers or a list with one for each."""
        name = self._prefix + key
        value = self._header.metadata.get(name)
        if layer is not None and isinstance(value, tuple):
            value = self._list(name)[layer]
        return count({name: value}, name, default, least)

    def mixer(self, layer: int) -> MixerSpec:
        if self._is_recurrent[layer]:
            return self._delta_net()
        attention = self._attention(layer)
        return attention if self._is_rotated[layer] else replace(attention, rope=None)

    def feed_forward(self, layer: int) -> FeedForwardSpec:
        family = self._family
        if not (number := self.count("expert_count", default=0, least=0)):
            return MlpSpec(self.count("feed_forward_length", layer))
        width = self.count(f"{'' if family.experts == 'granite' else 'expert_'}feed_forward_length", layer)
        shared = 0
        if family.experts in ("qwen3.5", "gemma"):
            shared = self.count(f"{'' if family.gemma else 'expert_shared_'}feed_forward_length", layer)
        return experts_spec(family, number, self.count("expert_used_count"), width, shared)

    def _list(self, name: str) -> tuple[object, ...]:
        values: tuple[object, ...] = self._header.metadata[name]
        if len(values) != self._blocks:
            raise wrong_value(name, f"one value, or a list of {self._blocks}", values)
        return values

    def _pattern(self, key: str, interval: int, interval_key: str = "") -> list[bool]:
        """Marks the layers that `key` lists, or else all but the last of each interval."""
        if isinstance(self._header.metadata.get(self._prefix + key), tuple):
            return [bool(each) for each in self._list(self._prefix + key)]
        if interval_key:
            interval = self.count(interval_key, default=interval)
        return [bool((index + 1) % interval) for index in range(self._blocks)]

    def _attention(self, layer: int) -> AttentionSpec:
        family = self._family
        is_windowed = self._is_windowed[layer]
        hidden = self.count("embedding_length")
        heads = self.count("attention.head_count", layer)
        kv_heads = self.count("attention.head_count_kv", layer, heads)
        head_dim = self.count("attention.key_length", default=hidden // heads)
        if is_windowed:
            head_dim = self.count("attention.key_length_swa", default=head_dim)
        if head_dim > LARGEST_HEAD:
            raise wrong_value(f"{self._prefix}attention.key_length", f"at most {LARGEST_HEAD}", head_dim)
        check_heads(heads, kv_heads, head_dim)
        score_scale = 1.0 if family.gemma == 4 else None
        if family.multipliers:
            score_scale = positive(self._header.metadata, f"{self._prefix}attention.scale", head_dim**-0.5)
        if family.gemma == 3:
            score_scale = (hidden / heads if self._blocks == GEMMA3_27B_LAYERS else head_dim) ** -0.5
        return AttentionSpec(
            heads,
            kv_heads,
            head_dim,
            self._rope(head_dim, is_windowed and bool(family.gemma), family.partial_rope),
            window=self._window if is_windowed else None,
            score_scale=score_scale,
            qkv_bias=family.qkv_bias,
            out_bias=family.sinks,
            sinks=family.sinks,
            head_norms=family.head_norms,
            value_norm=family.gemma == 4,
            gated=family.gated_attention,
            keys_are_values=family.gemma == 4 and not is_windowed and not self._global_layers_have_values(),
        )

    def _global_layers_have_values(self) -> bool:
        """No key says so. The first of them tells, since later ones may share its cache."""
        block = f"blk.{self._is_windowed.index(False)}"
        return any(f"{block}.{name}.weight" in self._header.tensors for name in ("attn_v", "attn_qkv"))

    def _delta_net(self) -> DeltaNetSpec:
        """Its sizes are stored under the names of Mamba's."""
        value_heads = self.count("ssm.time_step_rank")
        spec = DeltaNetSpec(
            key_heads=self.count("ssm.group_count"),
            value_heads=value_heads,
            key_dim=self.count("ssm.state_size"),
            value_dim=self.count("ssm.inner_size", least=value_heads) // value_heads,
            taps=self.count("ssm.conv_kernel"),
            tiled_heads=flag(self._header.metadata, f"{self._prefix}ssm.v_head_reordered", True),
        )
        check_heads(spec.value_heads, spec.key_heads, spec.key_dim)
        return spec
