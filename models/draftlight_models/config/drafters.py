"""This reads a trained drafter's config, and checks it against a target."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from draftlight_models.errors import DraftlightError

from .layers import AttentionSpec, LayerSpec, MatrixShape
from .spec import ModelSpec, spec_from
from .tensors import EMBEDDING
from .values import Config, count, flag, section, wrong_value

DrafterKind = Literal["mtp", "assistant", "dflash", "dspark"]
TITLES = {"mtp": "MTP head", "assistant": "Gemma assistant", "dflash": "DFlash", "dspark": "DSpark"}

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
BLOCK_CLASSES = ("DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel")
OTHER_DRAFTERS = ("dflash", "dspark", "domino", "eagle", "speculator", "medusa")  # in a class's name
LONGEST_BLOCK = 32
RANK_MULTIPLE = 64  # the kernels quantise rows in groups
# A block drafter's variants are refused unless these settings have their plain values.
PLAIN_BLOCK = {
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
    "input_embedding_scale": (1,),
    "output_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "conv_kernel_size": (0,),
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
        rank = self.block.markov_rank if self.block else 0
        markov = [
            MatrixShape(f"markov_head.markov_w{n}.weight", self.vocab_rows, rank) for n in (1, 2) if rank
        ]
        return [MatrixShape("fc.weight", self.hidden, len(self.taps) * self.hidden), *markov]


def is_drafter_config(config: Config) -> bool:
    """That holds also for the kinds that Draftlight cannot run, so that they are refused by name."""
    names = str([config.get("architectures"), config.get("speculators_model_type")]).lower()
    return config.get("model_type") in ASSISTANT_TYPES or any(word in names for word in OTHER_DRAFTERS)


def drafter_spec_from(config: Config) -> DrafterSpec:
    if config.get("model_type") in ASSISTANT_TYPES:
        return _assistant(config)
    if config.get("speculators_model_type"):
        raise DraftlightError("Drafters in the format of the speculators package are not supported.")
    classes = config.get("architectures")
    if classes not in [[name] for name in BLOCK_CLASSES]:
        raise DraftlightError(
            f"The drafter {classes!r:.80} is not supported; Draftlight runs {', '.join(BLOCK_CLASSES)} "
            "and Gemma 4's assistants."
        )
    return _block_drafter(config | section(config, "dflash_config"))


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
    layers = tuple(replace(layer, mixer=replace(attention_of(layer), kv_source=0)) for layer in own.layers)
    clusters = count(config, "num_centroids", 2048) if flag(config, "use_ordered_embeddings") else 0
    if clusters and own.vocab_rows % clusters:
        raise wrong_value("num_centroids", "a divisor of the vocabulary's size", clusters)
    return extended(
        replace(own, layers=layers),
        kind="assistant",
        target_hidden=count(config, "backbone_hidden_size"),
        num_clusters=clusters,
        num_top_clusters=min(count(config, "centroid_intermediate_top_k", 32), clusters),
    )


def _block_drafter(config: Config) -> DrafterSpec:
    """Its layers are Qwen3's, whatever the target is."""
    for name, plain in PLAIN_BLOCK.items():
        if config.get(name) not in (None, *plain):
            raise DraftlightError(
                f"A block drafter with {name} set to {config[name]!r:.40} is not supported."
            )
    has_windows = bool(config.get("layer_types") and config.get("sliding_window"))
    plain_layers = {"model_type": "qwen3", "architectures": None, "use_sliding_window": has_windows}
    own = spec_from(config | plain_layers)
    if count(config, "draft_vocab_size", own.vocab_rows) != own.vocab_rows:
        raise DraftlightError("A block drafter with a reduced vocabulary is not supported.")
    target_layers = count(config, "num_target_layers", 0, least=0) or None
    block = _block(config, own)
    # The windows are applied by masks alone, so each layer's cache holds the whole chat.
    layers = tuple(replace(layer, mixer=replace(attention_of(layer), window=None)) for layer in own.layers)
    return extended(
        replace(own, layers=layers),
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
    rank = count(config, "markov_rank", 0, least=0)
    if rank % RANK_MULTIPLE:
        raise wrong_value("markov_rank", f"a multiple of {RANK_MULTIPLE}", rank)
    is_dspark = bool(rank) or "DSpark" in config["architectures"][0]
    windows = tuple(mixer.window for mixer in own.mixers)
    return BlockSpec(
        size,
        mask_token,
        windows,
        causal=tuple(flag(config, "is_causal", default=bool(window)) for window in windows),
        predicts_next=flag(config, "sample_from_anchor", default=is_dspark),
        markov_rank=rank,
        has_confidence=flag(config, "enable_confidence_head", bool(config.get("confidence_head_alpha"))),
        confidence_reads_token=bool(rank) and flag(config, "confidence_head_with_markov"),
    )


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
