"""This reads a trained drafter's GGUF header into the spec that config.json gives, and finds its tensors."""

from dataclasses import replace

from draftlight_models.config.drafters import (
    CONVOLVED_PARTS,
    MARKOV_TABLES,
    OWN_EMBEDDING,
    SELECTOR_PROJECTION,
    SELECTOR_TABLES,
    DrafterSpec,
    attention_of,
    block_drafter,
    extended,
    mtp_spec,
    reading_its_target,
)
from draftlight_models.config.families import Family
from draftlight_models.config.spec import ModelSpec
from draftlight_models.config.tensors import EMBEDDING, HEAD
from draftlight_models.config.values import Config, count, wrong_value
from draftlight_models.errors import DraftlightError

from .architectures import ASSISTANT, BLOCK_DRAFTER
from .header import Header
from .names import (
    EMBEDDING_IN_FILE,
    HEAD_IN_FILE,
    StoredTensor,
    Wanted,
    head_tensors,
    layer_tensors,
    matched,
    unfused,
)
from .settings import layered_spec, spec_of
from .vocabulary import PREFIX, strings

# Each gives config.json's name for a key of the file.
BLOCK_KEYS = {
    "block_size": "block_size",
    "conv_kernel_size": "conv_kernel_size",
    "conv_group_size": "conv_group_size",
    "selector_rank": "selector_rank",
    "selector_top_k": "selector_top_k",
    "sample_from_anchor": "sample_from_anchor",
    "attention.causal": "is_causal",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
}
OTHER_BLOCK_KEYS = (  # by how they start; these are read elsewhere, or say what a tensor says too
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size", "rope."),
    *("attention.head_count", "attention.key_length", "attention.value_length", "attention.sliding_window"),
    *("attention.layer_norm_rms_epsilon", "target_layers", "has_confidence_head"),
)
# Each gives the file's name for a checkpoint's.
FURTHER_NAMES = {
    "fc.weight": "fc.weight",
    "pre_projection.weight": "nextn.pre_projection.weight",
    "post_projection.weight": "nextn.post_projection.weight",
    EMBEDDING: EMBEDDING_IN_FILE,
    **dict(zip(MARKOV_TABLES, ("markov_w1.weight", "markov_w2.weight"), strict=True)),
    **dict(zip(SELECTOR_TABLES, ("selector_predecessor.weight", "selector_successor.weight"), strict=True)),
    SELECTOR_PROJECTION: "selector_hidden.weight",
}
OWN_TABLES = {OWN_EMBEDDING: EMBEDDING_IN_FILE, HEAD: HEAD_IN_FILE}


def holds_drafter(header: Header) -> bool:
    name = header.metadata["general.architecture"]
    is_lone_head = (
        header.metadata.get(f"{name}.nextn_predict_layers") and "blk.0.attn_norm.weight" not in header.tensors
    )
    return name in (ASSISTANT, BLOCK_DRAFTER) or bool(is_lone_head)


def read_drafter(header: Header, family: Family) -> tuple[DrafterSpec, dict[str, StoredTensor]]:
    name = header.metadata["general.architecture"]
    if name not in (ASSISTANT, BLOCK_DRAFTER):
        return _lone_head(header, family)
    spec = _assistant(header, family) if name == ASSISTANT else _block_drafter(header, family)
    prefix = spec.tensor_prefix
    wanted = {f"{prefix}norm.weight": Wanted("output_norm.weight", (spec.hidden,))}
    for index, layer in enumerate(spec.layers):
        wanted |= layer_tensors(spec, family, layer, f"{prefix}layers.{index}.", index)
    further = {each.name: each[1:3] for each in spec.further_matrices()}
    wanted |= {key: Wanted(FURTHER_NAMES[key], further[key]) for key in further.keys() & FURTHER_NAMES}
    wanted |= _block_tensors(header, spec, further)
    # An assistant's whole head serves in place of its clusters.
    return spec, matched(unfused(header, spec.layers), wanted, lambda name: name.startswith("masked_embd"))


def _lone_head(header: Header, family: Family) -> tuple[DrafterSpec, dict[str, StoredTensor]]:
    """The file has its model's settings, and copies of that model's tables, which are not read."""
    target = spec_of(header, family)
    if not target.mtp_layers:
        raise DraftlightError("The file holds neither a model nor a whole prediction head.")
    spec = replace(mtp_spec(target), target_layers=len(target.layers))
    stored = unfused(header, [*target.layers, *spec.layers])
    return spec, matched(stored, head_tensors(target, family), lambda name: True)


def _assistant(header: Header, family: Family) -> DrafterSpec:
    metadata = header.metadata
    own_keys = ("attention.shared_kv_layers", "embedding_length_per_layer_input", "final_logit_softcapping")
    plain = metadata | {f"{ASSISTANT}.{key}": 0 for key in (*own_keys, "nextn_predict_layers")}
    own = reading_its_target(spec_of(replace(header, metadata=plain), family))
    return extended(own, kind="assistant", target_hidden=count(metadata, f"{ASSISTANT}.embedding_length_out"))


def _block_drafter(header: Header, family: Family) -> DrafterSpec:
    metadata = header.metadata
    given = {
        key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{BLOCK_DRAFTER}.")
    }
    if unknown := [key for key in given if key not in BLOCK_KEYS and not key.startswith(OTHER_BLOCK_KEYS)]:
        raise DraftlightError(f"A block drafter with the setting {unknown[0]!r:.80} is not supported.")
    if not isinstance(taps := given.get("target_layers"), tuple):
        raise wrong_value(f"{BLOCK_DRAFTER}.target_layers", "a list of the target's layers", taps)
    markov, confidence = (header.tensors.get(name) for name in ("markov_w1.weight", "conf_proj.weight"))
    own = layered_spec(header, family, strings(metadata, "tokens").count)
    config: Config = {ours: given.get(key) for key, ours in BLOCK_KEYS.items()} | {
        "architectures": [BLOCK_DRAFTER],
        "mask_token_id": metadata.get(f"{PREFIX}mask_token_id"),
        "target_layer_ids": [each - 1 for each in taps],  # the file counts the embedding as the first
        "markov_rank": markov and markov.shape[-1],
        "enable_confidence_head": bool(confidence),
        "confidence_head_with_markov": bool(confidence and confidence.shape[-1] > own.hidden),
    }
    tables = sum(name in header.tensors for name in OWN_TABLES.values())
    return replace(block_drafter(_with_windows(own, given), config), own_tables=tables)


def _with_windows(spec: ModelSpec, given: Config) -> ModelSpec:
    window = count(given, "attention.sliding_window", 0, least=0)
    slides = given.get("attention.sliding_window_pattern") or (True,) * len(spec.layers)
    if not isinstance(slides, tuple) or len(slides) != len(spec.layers):
        raise wrong_value("attention.sliding_window_pattern", f"a list of {len(spec.layers)}", slides)
    layers = (
        replace(layer, mixer=replace(attention_of(layer), window=window if window and is_sliding else None))
        for layer, is_sliding in zip(spec.layers, slides, strict=True)
    )
    return replace(spec, layers=tuple(layers))


def _block_tensors(
    header: Header, spec: DrafterSpec, further: dict[str, tuple[int, int]]
) -> dict[str, Wanted]:
    if not (block := spec.block):
        return {}
    hidden = spec.hidden
    wanted = {"hidden_norm.weight": Wanted("enc.output_norm.weight", (hidden,))}
    wanted |= {
        key: Wanted(name, (spec.vocab_rows, hidden))
        for key, name in OWN_TABLES.items()
        if name in header.tensors
    }
    if block.has_confidence:
        inputs = hidden + block.markov_rank * block.confidence_reads_token
        wanted["confidence_head.proj.weight"] = Wanted("conf_proj.weight", (1, inputs))
        wanted["confidence_head.proj.bias"] = Wanted("conf_proj.bias", (1,))
    for index in range(len(spec.layers) if block.conv_taps else 0):
        for part, in_file in zip(CONVOLVED_PARTS, ("attn", "ffn"), strict=True):
            projection = f"layers.{index}.{part}.kernel_projection.weight"
            start = f"blk.{index}.{in_file}_conv"
            wanted[projection] = Wanted(f"{start}_proj.weight", further[projection])
            wanted[f"layers.{index}.{part}.base_kernel"] = Wanted(
                f"{start}_base", (2, block.conv_taps, hidden)
            )
    return wanted
