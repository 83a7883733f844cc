"""This reads the spec of each layer from config.json, as transformers would for that family."""

from dataclasses import replace

from draftlight_models.errors import DraftlightError

from .experts import read_feed_forward
from .families import Family
from .layers import AttentionSpec, DeltaNetSpec, LayerSpec, MixerSpec
from .rope_scaling import read_rope
from .values import Config, count, flag, positive, section, wrong_value

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
MOST_LAYERS = 1024


def read_layers(config: Config, family: Family) -> tuple[LayerSpec, ...]:
    number = count(config, "num_hidden_layers")
    if number > MOST_LAYERS:
        raise wrong_value("num_hidden_layers", f"at most {MOST_LAYERS}", number)
    rotated = _rotated_layers(config, family, number)
    kinds = _layer_kinds(config, family, rotated)
    shared = count(config, "num_kv_shared_layers", 0, least=0) if family.gemma == 4 else 0
    mixers: list[MixerSpec] = []
    for index, kind in enumerate(kinds):
        if kind == LINEAR:
            mixers.append(_delta_net(config))
        else:
            attention = _attention(_settings_of_layer(config, family, index, kind), family, kind)
            mixers.append(attention if rotated[index] else replace(attention, rope=None))
    widening = 2 if flag(config, "use_double_wide_mlp") else 1
    return tuple(
        LayerSpec(mixer, read_feed_forward(config, family, index, 1 if mixer.kv_source is None else widening))
        for index, mixer in enumerate(with_shared_keys(mixers, shared))
    )


def with_shared_keys(mixers: list[MixerSpec], shared: int) -> list[MixerSpec]:
    """Makes each of the last `shared` layers read the cache of the latest layer of its kind before them."""
    first = max(len(mixers) - shared, 0)
    sources = {mixer: index for index, mixer in enumerate(mixers[:first])}
    sharing: list[MixerSpec] = []
    for mixer in mixers[first:]:
        if not isinstance(mixer, AttentionSpec) or mixer not in sources:
            raise DraftlightError("A layer shares its keys and values, but no earlier layer is of its kind.")
        sharing.append(replace(mixer, kv_source=sources[mixer]))
    return mixers[:first] + sharing


def _rotated_layers(config: Config, family: Family, number: int) -> list[bool]:
    if family.pattern != "smollm3":
        return [True] * number
    if (listed := config.get("no_rope_layers")) is None:
        interval = count(config, "no_rope_layer_interval")
        return [bool((index + 1) % interval) for index in range(number)]
    # Despite the name, 1 marks a layer that has RoPE.
    if not isinstance(listed, list) or len(listed) < number or any(each not in (0, 1) for each in listed):
        raise wrong_value("no_rope_layers", f"a list of {number} zeros and ones", listed)
    return [bool(each) for each in listed[:number]]


def _layer_kinds(config: Config, family: Family, rotated: list[bool]) -> list[str]:
    number = len(rotated)
    kinds = config.get("layer_types")
    if kinds is None:
        other = LINEAR if family.pattern == "deltanet" else SLIDING
        kinds = [FULL if _is_full(config, family, *layer) else other for layer in enumerate(rotated)]
    if not isinstance(kinds, list) or len(kinds) != number:
        raise wrong_value("layer_types", f"a list of {number} names", kinds)
    for kind in kinds:
        if kind not in (FULL, LINEAR if family.pattern == "deltanet" else SLIDING):
            raise DraftlightError(f"The kind of layer {kind!r} in layer_types is not supported.")
    if SLIDING in kinds and not _window(config, family):
        raise DraftlightError("layer_types asks for sliding attention, but no sliding_window is in use.")
    return [*kinds[:-1], FULL] if family.gemma == 4 else kinds


def _is_full(config: Config, family: Family, index: int, is_rotated: bool) -> bool:
    if family.pattern == "deltanet":
        return (index + 1) % count(config, "full_attention_interval") == 0
    if not _window(config, family):
        return True
    if family.pattern in ("gemma", "gpt-oss"):
        return (index + 1) % count(config, "sliding_window_pattern") == 0
    if family.pattern == "qwen":
        return index < count(config, "max_window_layers", least=0)
    return family.pattern == "smollm3" and is_rotated


def _window(config: Config, family: Family) -> int | None:
    has_switch = family.pattern in ("qwen", "smollm3")
    is_on = (
        flag(config, "use_sliding_window")
        if has_switch
        else family.pattern in ("mistral", "gemma", "gpt-oss")
    )
    return count(config, "sliding_window") if is_on and config.get("sliding_window") is not None else None


def _settings_of_layer(config: Config, family: Family, index: int, kind: str) -> Config:
    """Gemma's windowed and global layers differ in their RoPE, and in Gemma 4 in their heads too."""
    if not family.gemma:
        return config
    rope = section(section(config, "rope_parameters"), kind)
    if kind == FULL:
        own = {"rope_parameters": rope | section(config, "rope_scaling")}
    else:
        own = {"rope_parameters": rope, "rope_theta": config["rope_local_base_freq"]}
    if family.gemma == 4 and config.get("per_layer_config") is not None:
        by_layer = section(config, "per_layer_config")
        for key in by_layer:
            own |= section(by_layer, key) if key.lstrip("0") == str(index).lstrip("0") else {}
    elif family.gemma == 4 and kind == FULL:
        own["head_dim"] = config["global_head_dim"]
        if flag(config, "attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
    return config | {"rope_scaling": None} | own


def _attention(config: Config, family: Family, kind: str) -> AttentionSpec:
    heads = count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", heads)
    head_dim = count(config, "head_dim", count(config, "hidden_size") // heads)
    check_heads(heads, kv_heads, head_dim)
    score_scale = positive(config, "attention_multiplier", 1) if family.multipliers else None
    if family.gemma:
        score_scale = positive(config, "query_pre_attn_scalar") ** -0.5 if family.gemma == 3 else 1.0
    return AttentionSpec(
        heads,
        kv_heads,
        head_dim,
        read_rope(config, head_dim, may_be_partial=family.partial_rope),
        window=_window(config, family) if kind == SLIDING else None,
        score_scale=score_scale,
        qkv_bias=family.qkv_bias,
        out_bias=family.sinks,
        sinks=family.sinks,
        head_norms=family.head_norms,
        value_norm=family.gemma == 4,
        gated=family.gated_attention,
        keys_are_values=family.gemma == 4 and kind == FULL and flag(config, "attention_k_eq_v"),
    )


def check_heads(heads: int, kv_heads: int, head_dim: int) -> None:
    if heads % kv_heads or head_dim % 2:
        raise DraftlightError(f"{heads} heads of size {head_dim} cannot share {kv_heads} key heads.")


def _delta_net(config: Config) -> DeltaNetSpec:
    spec = DeltaNetSpec(
        key_heads=count(config, "linear_num_key_heads"),
        value_heads=count(config, "linear_num_value_heads"),
        key_dim=count(config, "linear_key_head_dim"),
        value_dim=count(config, "linear_value_head_dim"),
        taps=count(config, "linear_conv_kernel_dim"),
    )
    check_heads(spec.value_heads, spec.key_heads, spec.key_dim)
    return spec
