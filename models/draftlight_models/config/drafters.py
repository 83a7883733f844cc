"""This reads a trained drafter's config, and checks it against a target."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from draftlight_models.errors import DraftlightError

from .layers import AttentionSpec, LayerSpec, MatrixShape
from .spec import ModelSpec, spec_from
from .tensors import EMBEDDING
from .values import Config, count, flag, positive, section, wrong_value

DrafterKind = Literal["mtp", "assistant", "dflash", "dspark"]
TITLES = {"mtp": "MTP head", "assistant": "Gemma assistant", "dflash": "DFlash", "dspark": "DSpark"}

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
BLOCK_CLASSES = ("DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", "Qwen3DSparkModel")
OTHER_DRAFTERS = ("dflash", "dspark", "domino", "eagle", "speculator", "medusa")  # in a class's name
LONGEST_BLOCK = 32
RANK_MULTIPLE = 64  # the kernels quantise rows in groups
MOST_CONV_TAPS = 8

OWN_EMBEDDING = "embed_tokens.weight"  # a block drafter's
MARKOV_TABLES = ("markov_head.markov_w1.weight", "markov_head.markov_w2.weight")
SELECTOR_TABLES = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")
SELECTOR_PROJECTION = "candidate_selector.hidden_projection.weight"
CONVOLVED_PARTS = ("attention_conv", "mlp_conv")

# A setting that was ignored would only lower acceptance, which nobody could trace. So any other is refused.
IDLE_KEYS = re.compile(
    r"_.*|.*(_version|_token_id|dtype|dropout)|.*loss.*|architectures|auto_map|model_type|initializer_range|use_cache"
    r"|num_anchors|tie_word_embeddings|quantization(_config)?"
)
ASSISTANT_KEYS = (
    "text_config backbone_hidden_size use_ordered_embeddings num_centroids centroid_intermediate_top_k"
)
BLOCK_KEYS = """
    vocab_size draft_vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads hidden_act rms_norm_eps attention_bias mlp_bias max_position_embeddings rope_theta
    rope_scaling rope_parameters partial_rotary_factor layer_types sliding_window use_sliding_window
    max_window_layers use_swa swa_window_size is_causal causal dflash_config block_size num_target_layers
    target_layer_ids sample_from_anchor markov_rank enable_confidence_head confidence_head_alpha
    confidence_head_with_markov conv_kernel_size conv_group_size selector_rank selector_top_k
    input_embedding_scale output_multiplier final_logit_softcapping
"""
PLAIN_VALUES = {  # the only ones that these settings may have
    "markov_head_type": "vanilla",
    "projector_type": "dspark",
    "attention_mode": "gqa",
    "rope_is_neox_style": True,
    "attention_value_scale": 1,
    "pure_draft_prefix_len": 0,
}


@dataclass(frozen=True)
class BlockSpec:
    size: int  # rows: the last token, and then mask tokens
    mask_token: int
    windows: tuple[int | None, ...]  # for each layer
    causal: tuple[bool, ...]
    # Each row predicts the token after its own, so the first drafts too. Otherwise it fills in its own mask.
    predicts_next: bool = False
    markov_rank: int = 0  # of DSpark's bias, which each token puts on the logits of the next
    has_confidence: bool = False
    confidence_reads_token: bool = False
    embedding_scale: float | None = None  # if its config gives one
    # DFlash 2 mixes each row with those before it, by weights that a group of channels shares.
    conv_taps: int = 0
    conv_group: int = 0
    # It then scores a position's likeliest tokens again, by the token before.
    selector_rank: int = 0
    selector_top_k: int = 0

    @property
    def num_drafted(self) -> int:
        return self.size - (not self.predicts_next)


@dataclass(frozen=True, kw_only=True)
class DrafterSpec(ModelSpec):
    """It stands wherever a draft model's spec does. The embedding, and mostly the head, are the target's."""

    kind: DrafterKind
    target_hidden: int
    target_layers: int | None = None  # how many its target has, if the config says
    taps: tuple[int, ...] = (-1,)  # the target's layers whose outputs it reads
    block: BlockSpec | None = None
    num_clusters: int = 0  # if an assistant scores only the tokens of its likeliest clusters
    num_top_clusters: int = 0
    own_tables: int = 0  # how many of an embedding and a head a block drafter's files hold

    @property
    def title(self) -> str:
        return TITLES[self.kind]

    @property
    def tensor_prefix(self) -> str:
        """Starts the names of its layers and its final norm."""
        return {"mtp": "mtp.", "assistant": "model."}.get(self.kind, "")

    def further_matrices(self) -> list[MatrixShape]:
        """Lists the matrices outside its layers."""
        if self.kind == "mtp":
            return [MatrixShape("fc.weight", self.hidden, 2 * self.hidden)]
        if self.kind == "assistant":
            return [
                MatrixShape("pre_projection.weight", self.hidden, 2 * self.target_hidden),
                MatrixShape("post_projection.weight", self.target_hidden, self.hidden),
                MatrixShape(EMBEDDING, self.vocab_rows, self.hidden),
            ]
        block = self.block
        assert block
        matrices = [MatrixShape("fc.weight", self.hidden, len(self.taps) * self.hidden)]
        for tables, rank in ((MARKOV_TABLES, block.markov_rank), (SELECTOR_TABLES, block.selector_rank)):
            matrices += [MatrixShape(name, self.vocab_rows, rank) for name in tables if rank]
        if block.selector_rank:
            matrices.append(MatrixShape(SELECTOR_PROJECTION, block.selector_rank, self.hidden))
        for index in range(len(self.layers) if block.conv_taps else 0):
            outputs = 2 * block.conv_taps * self.hidden // block.conv_group
            names = (f"layers.{index}.{part}.kernel_projection.weight" for part in CONVOLVED_PARTS)
            matrices += [MatrixShape(name, outputs, self.hidden) for name in names]
        return matrices


def is_drafter_config(config: Config) -> bool:
    """That holds also for the kinds that Draftlight cannot run, so that they are refused by name."""
    names = str([config.get("architectures"), config.get("speculators_model_type")]).lower()
    return config.get("model_type") in ASSISTANT_TYPES or any(word in names for word in OTHER_DRAFTERS)


def drafter_spec_from(config: Config) -> DrafterSpec:
    if config.get("model_type") in ASSISTANT_TYPES:
        _refuse_unknown(config, ASSISTANT_KEYS)
        return _assistant(config)
    if config.get("speculators_model_type"):
        raise DraftlightError("Drafters in the format of the speculators package are not supported.")
    classes = config.get("architectures")
    if classes not in [[name] for name in BLOCK_CLASSES]:
        raise DraftlightError(
            f"The drafter {classes!r:.80} is not supported; Draftlight runs {', '.join(BLOCK_CLASSES)} "
            "and Gemma 4's assistants."
        )
    config = config | section(config, "dflash_config")
    _refuse_unknown(config, BLOCK_KEYS)
    return block_drafter(_qwen3_layers(config), config)


def _refuse_unknown(config: Config, known: str) -> None:
    for name, value in config.items():
        is_idle = value is None or IDLE_KEYS.fullmatch(name) or PLAIN_VALUES.get(name) == value
        if not is_idle and name not in known.split():
            raise DraftlightError(f"A drafter with {name:.80} set to {value!r:.40} is not supported.")


def for_target(drafter: DrafterSpec, target: ModelSpec) -> DrafterSpec:
    """A block drafter that names no scale or cap was trained with Gemma's, on the tables that they share."""
    if not drafter.block:
        return drafter
    scale = drafter.block.embedding_scale or (target.embedding_scale if target.post_norms else 1.0)
    return replace(drafter, embedding_scale=scale, logit_cap=drafter.logit_cap or target.logit_cap)


def reading_its_target(assistant: ModelSpec) -> ModelSpec:
    layers = (replace(layer, mixer=replace(attention_of(layer), kv_source=0)) for layer in assistant.layers)
    return replace(assistant, layers=tuple(layers))


def mtp_spec(target: ModelSpec) -> DrafterSpec:
    """Qwen's head is one more layer like the target's last attention layer, which it runs for each token."""
    attending = [layer for layer in target.layers if isinstance(layer.mixer, AttentionSpec)]
    own = replace(target, layers=tuple(attending[-1:]), mtp_layers=0, storage=None)
    return extended(own, kind="mtp", target_hidden=target.hidden)


def attention_of(layer: LayerSpec) -> AttentionSpec:
    assert isinstance(layer.mixer, AttentionSpec)
    return layer.mixer


def shared_layer(mixer: AttentionSpec, target: ModelSpec) -> int | None:
    """Finds the layer whose cache an assistant's layer reads: the target's last of the same kind."""

    def kind(each: AttentionSpec) -> tuple[object, ...]:
        return each.window, each.kv_heads, each.head_dim

    mixers = reversed(list(enumerate(target.mixers)))
    return next(
        (at for at, each in mixers if isinstance(each, AttentionSpec) and kind(each) == kind(mixer)), None
    )


def mismatch(drafter: DrafterSpec, target: ModelSpec) -> str:
    """Says how the target differs from the one that the drafter was made for, if the configs show that."""
    num_layers = len(target.layers)
    sizes = [
        ("a hidden size of {}", drafter.target_hidden, target.hidden),
        ("a vocabulary of {}", drafter.vocab_rows, target.vocab_rows),
        ("{} layers", drafter.target_layers or num_layers, num_layers),
    ]
    for words, wanted, found in sizes:
        if wanted != found:
            return f"it needs {words.format(wanted)}, not {found}"
    if max(drafter.taps) >= num_layers:
        return f"it reads layer {max(drafter.taps)}, and there are only {num_layers}"
    if drafter.kind == "assistant" and any(
        shared_layer(attention_of(layer), target) is None for layer in drafter.layers
    ):
        return "it reads the target's keys and values, and those have another shape or window"
    return ""


def extended(spec: ModelSpec, **settings: Any) -> DrafterSpec:
    return DrafterSpec(**{each.name: getattr(spec, each.name) for each in fields(ModelSpec)}, **settings)


def _assistant(config: Config) -> DrafterSpec:
    """None of its layers has keys of its own, whatever num_kv_shared_layers says."""
    settings = {
        "model_type": config["model_type"].removesuffix("_assistant"),
        "architectures": None,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": None,
        "tie_word_embeddings": flag(config, "tie_word_embeddings", True),
    }
    quantisation = {name: config.get(name) for name in ("quantization", "quantization_config")}
    own = spec_from(section(config, "text_config") | quantisation | settings)
    clusters = count(config, "num_centroids", 2048) if flag(config, "use_ordered_embeddings") else 0
    if clusters and own.vocab_rows % clusters:
        raise wrong_value("num_centroids", "a divisor of the vocabulary's size", clusters)
    return extended(
        reading_its_target(own),
        kind="assistant",
        target_hidden=count(config, "backbone_hidden_size"),
        num_clusters=clusters,
        num_top_clusters=min(count(config, "centroid_intermediate_top_k", 32), clusters),
    )


def _qwen3_layers(config: Config) -> ModelSpec:
    """A block drafter's layers are Qwen3's, whatever the target is."""
    config = config | {"sliding_window": config.get("swa_window_size") or config.get("sliding_window")}
    if flag(config, "use_swa"):
        config |= {"layer_types": None, "max_window_layers": 0}
    has_windows = bool((config.get("layer_types") or config.get("use_swa")) and config["sliding_window"])
    return spec_from(
        config | {"model_type": "qwen3", "architectures": None, "use_sliding_window": has_windows}
    )


def block_drafter(own: ModelSpec, config: Config) -> DrafterSpec:
    if count(config, "draft_vocab_size", own.vocab_rows) != own.vocab_rows:
        raise DraftlightError("A block drafter with a reduced vocabulary is not supported.")
    target_layers = count(config, "num_target_layers", 0, least=0) or None
    block = _block(config, own)
    # The windows are applied by masks alone, so each layer's cache holds the whole chat.
    layers = tuple(replace(layer, mixer=replace(attention_of(layer), window=None)) for layer in own.layers)
    return extended(
        replace(
            own,
            layers=layers,
            logit_scale=positive(config, "output_multiplier", 1),
            logit_cap=_if_given(config, "final_logit_softcapping"),
        ),
        kind="dspark" if block.markov_rank else "dflash",
        target_hidden=own.hidden,
        target_layers=target_layers,
        taps=_taps(config, target_layers, len(layers)),
        block=block,
    )


def _block(config: Config, own: ModelSpec) -> BlockSpec:
    size = count(config, "block_size", 16, least=2)
    if size > LONGEST_BLOCK:
        raise wrong_value("block_size", f"at most {LONGEST_BLOCK}", size)
    mask_token = count(config, "mask_token_id", least=0)
    if mask_token >= own.vocab_rows:
        raise wrong_value("mask_token_id", "within the vocabulary", mask_token)
    rank, selector_rank = (count(config, name, 0, least=0) for name in ("markov_rank", "selector_rank"))
    for name, value in (("markov_rank", rank), ("selector_rank", selector_rank)):
        if value % RANK_MULTIPLE:
            raise wrong_value(name, f"a multiple of {RANK_MULTIPLE}", value)
    top_k = count(config, "selector_top_k") if selector_rank else 0
    if top_k > min(LONGEST_BLOCK, own.vocab_rows):
        raise wrong_value("selector_top_k", f"at most {LONGEST_BLOCK}", top_k)
    conv_taps = count(config, "conv_kernel_size", 0, least=0)
    if conv_taps > MOST_CONV_TAPS:
        raise wrong_value("conv_kernel_size", f"at most {MOST_CONV_TAPS}", conv_taps)
    conv_group = count(config, "conv_group_size") if conv_taps else 0
    if conv_taps and (conv_group % 8 or own.hidden % conv_group):
        raise wrong_value("conv_group_size", "a multiple of 8 that divides the hidden size", conv_group)
    is_dspark = bool(rank) or "DSpark" in config["architectures"][0]
    windows = tuple(mixer.window for mixer in own.mixers)
    return BlockSpec(
        size,
        mask_token,
        windows,
        causal=tuple(flag(config, "is_causal", flag(config, "causal", bool(window))) for window in windows),
        predicts_next=flag(config, "sample_from_anchor", default=is_dspark),
        markov_rank=rank,
        has_confidence=flag(config, "enable_confidence_head", bool(config.get("confidence_head_alpha"))),
        confidence_reads_token=bool(rank) and flag(config, "confidence_head_with_markov"),
        embedding_scale=_if_given(config, "input_embedding_scale"),
        conv_taps=conv_taps,
        conv_group=conv_group,
        selector_rank=selector_rank,
        selector_top_k=top_k,
    )


def _if_given(config: Config, name: str) -> float | None:
    return positive(config, name) if config.get(name) else None


def _taps(config: Config, target_layers: int | None, own_layers: int) -> tuple[int, ...]:
    listed = config.get("target_layer_ids")
    if listed is None and target_layers:  # DFlash then spreads them from the second layer to the third last
        if own_layers == 1:
            return (target_layers // 2,)
        listed = [round(1 + at * (target_layers - 4) / (own_layers - 1)) for at in range(own_layers)]
    if (
        not isinstance(listed, list)
        or not listed
        or any(type(each) is not int or each < 0 for each in listed)
    ):
        raise wrong_value("target_layer_ids", "a list of the target's layers", listed)
    return tuple(listed)
