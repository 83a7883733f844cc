"""This reads config.json and generation_config.json into a checked description of a model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftlight_models.errors import DraftlightError
from draftlight_models.files import read_json

from .families import Family, family_of, text_settings
from .layer_settings import read_layers
from .layers import ExpertsSpec, LayerSpec, MixerSpec
from .rope_scaling import YarnScaling
from .storage import Matrices, Storage
from .values import Config, count, flag, positive, section
from .vision import VisionSpec

SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# A model's files may also set these two, which have no flag and no control on the page.
MODEL_DEFAULT_FIELDS = (*SAMPLING_FIELDS, "presence_penalty", "frequency_penalty")
UNSUPPORTED_FEATURES = (
    "mlp_bias",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "attn_logit_softcapping",
)


@dataclass(frozen=True)
class ModelSpec:
    vocab_rows: int  # rows of the embedding, which may be padded beyond the tokenizer's vocabulary
    hidden: int
    layers: tuple[LayerSpec, ...]
    max_context: int
    norm_epsilon: float = 1e-6
    tied_head: bool = False
    zero_centred_norms: bool = False  # the file stores each norm's gain less one
    mtp_layers: int = 0  # of the head that predicts a further token, which only a drafter loads
    embedding_scale: float = 1.0
    logit_scale: float = 1.0  # which the final norm's gain takes on as it loads
    # The fields from here to `storage` are Gemma's.
    gelu: bool = False  # its tanh form, in place of SiLU
    post_norms: bool = False  # the mixer's and the MLP's results are normed before they are added
    layer_scales: bool = False  # each layer's output is multiplied by a number of its own
    per_layer_width: int = 0  # of the further embedding that each layer reads
    logit_cap: float | None = None
    overflows_float16: bool = False  # in its residual stream
    storage: Storage | None = None  # set if the file is quantised already
    vision: VisionSpec | None = field(default=None, compare=False, repr=False)  # set if it can see

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers]

    @property
    def experts(self) -> ExpertsSpec | None:
        """Gives those of the layers that have any."""
        parts = (layer.feed_forward for layer in self.layers)
        return next((part for part in parts if isinstance(part, ExpertsSpec)), None)

    @property
    def windows(self) -> list[int | None]:
        """Lists the different windows, each of which needs a mask. None stands for the whole chat."""
        return list(dict.fromkeys(mixer.window for mixer in self.mixers))

    @property
    def rows_read_ahead(self) -> int:
        """Counts the rows of an image that must be in the cache before its first can attend."""
        return self.vision.longest_run if self.vision and self.vision.looks_ahead != "never" else 0

    @property
    def per_layer_channels(self) -> int:
        return self.per_layer_width * len(self.layers)


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    sampling: dict[str, float]  # those of MODEL_DEFAULT_FIELDS that the model's makers set
    suppressed: frozenset[int] = frozenset()  # never to be written, such as the token that ends an image


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = read_json(path)
    try:
        return spec_from(config)
    except DraftlightError as error:
        raise DraftlightError(f"{error} ({path})") from None


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    generation = read_json(folder / "generation_config.json", optional=True)
    end_tokens: set[int] = set()
    config = read_json(folder / "config.json")
    for source in (config, section(config, "text_config"), generation):
        end_tokens |= token_ids(source.get("eos_token_id"))
    sampling = sampling_defaults(generation, {name: name for name in MODEL_DEFAULT_FIELDS})
    return GenerationDefaults(frozenset(end_tokens), sampling, token_ids(generation.get("suppress_tokens")))


def sampling_defaults(settings: Config, fields: Mapping[str, str]) -> dict[str, float]:
    """`fields` gives our name for each of a format's keys. The values are checked when the model loads."""
    sampling = {name: settings[key] for key, name in fields.items() if settings.get(key) is not None}
    for name, value in sampling.items():
        if name == "top_k" and isinstance(value, int | float) and value % 1 == 0:
            sampling[name] = max(int(value), 0)  # llama.cpp, Ollama and vLLM also turn it off with -1
        elif isinstance(value, float):
            sampling[name] = round(value, 6)  # float32 turns 0.6 into 0.6000000238
    return sampling


def token_ids(listed: object) -> frozenset[int]:
    """A setting gives one id or a list of them."""
    values = listed if isinstance(listed, list | tuple) else [listed]
    return frozenset(value for value in values if isinstance(value, int))


def spec_from(config: Config) -> ModelSpec:
    config = text_settings(config)
    family = family_of(config)
    config = family.defaults | config
    _refuse_unsupported(config, family)
    hidden = count(config, "hidden_size")
    layers = read_layers(config, family)
    spec = ModelSpec(
        vocab_rows=count(config, "vocab_size"),
        hidden=hidden,
        layers=layers,
        max_context=stretched_context(layers, count(config, "max_position_embeddings")),
        norm_epsilon=positive(config, "rms_norm_eps", 1e-6),
        tied_head=flag(config, "tie_word_embeddings"),
        zero_centred_norms=family.zero_centred_norms,
        mtp_layers=count(config, "mtp_num_hidden_layers", 0, least=0),
    )
    if section(config, "rope_parameters").get("llama_4_scaling_beta"):
        spec = within_original_context(spec)
    if family.multipliers:
        names = ("embedding_multiplier", "residual_multiplier", "logits_scaling")
        spec = as_granite(spec, *(positive(config, name, 1) for name in names))
    if config.get("quantization_config"):
        spec = _with_mxfp4_experts(spec)
    if not family.gemma:
        return spec
    width = count(config, "hidden_size_per_layer_input", 0, least=0) if family.gemma == 4 else 0
    if width and count(config, "vocab_size_per_layer_input") != spec.vocab_rows:
        raise DraftlightError("A per-layer embedding with a vocabulary of its own is not supported.")
    cap = positive(config, "final_logit_softcapping") if config.get("final_logit_softcapping") else None
    return as_gemma(spec, family, width, cap)


def as_granite(spec: ModelSpec, embedding: float, residual: float, logit_divisor: float) -> ModelSpec:
    """Granite scales what each layer adds. Dividing the stream by that instead comes to the same."""
    return replace(
        spec,
        embedding_scale=embedding / residual,
        norm_epsilon=spec.norm_epsilon / residual**2,
        logit_scale=1 / logit_divisor,
        overflows_float16=True,
    )


def within_original_context(spec: ModelSpec) -> ModelSpec:
    """Past it, Ministral 3 scales its queries by their position, which the kernels do not."""
    rope = spec.mixers[0].rope
    if not rope or not isinstance(rope.scaling, YarnScaling):
        raise DraftlightError("A scale on the queries is supported only with YaRN.")
    return replace(spec, max_context=min(spec.max_context, rope.scaling.original_context))


def _with_mxfp4_experts(spec: ModelSpec) -> ModelSpec:
    tables = [Matrices("BF16", spec.vocab_rows, spec.hidden, True, 2 - spec.tied_head)]
    by_name = {
        f"model.layers.{index}.{each.name}": Matrices(
            "MXFP4" if each.experts > 1 else "BF16", each.outputs, each.inputs, False
        )
        for index, layer in enumerate(spec.layers)
        for part in (layer.mixer, layer.feed_forward)
        for stack in part.matrices(spec.hidden).values()
        for each in stack
    }
    kinds = (each._replace(number=number) for each, number in Counter(by_name.values()).items())
    types = {name: each.type for name, each in by_name.items()}
    return replace(spec, storage=Storage("MXFP4", (*tables, *kinds), types))


def as_gemma(spec: ModelSpec, family: Family, per_layer_width: int, logit_cap: float | None) -> ModelSpec:
    return replace(
        spec,
        gelu=True,
        post_norms=True,
        embedding_scale=spec.hidden**0.5,
        layer_scales=family.gemma == 4,
        per_layer_width=per_layer_width,
        logit_cap=logit_cap,
        overflows_float16=True,
    )


def stretched_context(layers: tuple[LayerSpec, ...], context: int) -> int:
    """Model cards add YaRN, and leave max_position_embeddings as it was."""
    for layer in layers:
        if layer.mixer.rope and isinstance(scaling := layer.mixer.rope.scaling, YarnScaling):
            return round(scaling.original_context * scaling.factor)
    return context


def _refuse_unsupported(config: Config, family: Family) -> None:
    is_mxfp4 = (
        family.experts == "gpt-oss" and section(config, "quantization_config").get("quant_method") == "mxfp4"
    )
    if (config.get("quantization_config") and not is_mxfp4) or config.get("quantization"):
        raise DraftlightError("Pre-quantised checkpoints are not supported; choose the original model.")
    key, usual = ("hidden_activation", "gelu_pytorch_tanh") if family.gemma else ("hidden_act", "silu")
    if (activation := config.get(key, usual)) != usual:
        raise DraftlightError(f"The activation {activation!r} is not supported.")
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise DraftlightError("A model with bidirectional attention gives embeddings, and cannot chat.")
    if bool(config.get("attention_bias")) != family.sinks:
        raise DraftlightError(f"Models with{'out' * family.sinks} attention_bias are not supported.")
    if not family.experts and any(
        config.get(key) for key in ("num_local_experts", "num_experts", "enable_moe_block")
    ):
        raise DraftlightError(f"A mixture of experts is not supported in the {family.model_class} family.")
    for feature in UNSUPPORTED_FEATURES:
        if config.get(feature):
            raise DraftlightError(f"Models with {feature} are not supported.")
