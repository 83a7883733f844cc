"""This loads a pair's weights into the kernels that the plan names, and turns on its fast paths."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from draftlight_backend.backends.interface import Backend, NetworkPlan
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.machine.device import is_out_of_card_memory, is_out_of_memory
from draftlight_backend.machine.findings import Findings
from draftlight_backend.planning.plan import Plan
from draftlight_backend.planning.split import WHOLE, host_plan
from draftlight_backend.running.expert_cache import ExpertCache
from draftlight_backend.running.images import Encoder
from draftlight_backend.running.prompt_cache import PromptCache
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation.drafters.retelling import Languages
from draftlight_backend.speculation.drafters.trained import (
    AssistantDrafter,
    BlockDrafter,
    MtpDrafter,
    TrainedDrafter,
)
from draftlight_backend.speculation.pair import Pair
from draftlight_backend.steps.drafter import DrafterStep
from draftlight_backend.steps.offload import Offload
from draftlight_backend.steps.static import SPARE_SLOTS
from draftlight_backend.steps.step import Step
from draftlight_models.config.drafters import DrafterSpec, for_target, mtp_spec
from draftlight_models.config.rope_scaling import LongScaling
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError, RanOutOfMemory
from draftlight_models.files import stamps
from draftlight_models.kernels.cpu.formats import needs_rounding
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.network.tower import TowerWeights
from draftlight_models.network.transformer import Transformer
from draftlight_models.progress import Progress, Report, size_in_words
from draftlight_models.readers.gguf.tensors import GgufWeights
from draftlight_models.weights.assembly import TensorLoader, load_transformer
from draftlight_models.weights.checkpoint import Checkpoint, Weights
from draftlight_models.weights.drafters import DrafterLoader, LoadedTarget, has_mtp_head
from draftlight_models.weights.packed_cache import PackedCache

DRAFTER_OF: dict[str, Callable[[DrafterStep, Runner, slice], TrainedDrafter]] = {
    "mtp": MtpDrafter,
    "assistant": AssistantDrafter,
    "dflash": BlockDrafter,
    "dspark": BlockDrafter,
}


class ModelToLoad(NamedTuple):
    name: str
    spec: ModelSpec
    weights: Weights
    tower: TowerWeights | None = None  # if the spec has one
    tower_files: Sequence[Path] = ()  # if those are not the weights' own


def load_pair(
    models: Sequence[ModelToLoad],
    vocabulary: int,
    plan: Plan,
    findings: Findings,
    report: Report,
    languages: Languages | None = None,
) -> Pair:
    """`models` holds the target, and then any draft model or trained drafter."""
    # Beside the native kernels PyTorch only samples, and its idle threads would spin on their cores.
    torch.set_num_threads(
        1 if isinstance(plan.backend, NativeBackend) or plan.split.uses_cpu else plan.threads
    )
    target = models[0]
    whole = [model for model in models if not isinstance(model.spec, DrafterSpec)]
    trained = list(models[len(whole) :])
    has_head = any(isinstance(model.spec, DrafterSpec) and model.spec.kind == "mtp" for model in trained)
    if plan.loads_own_head and not has_head:
        trained += _own_head(target, findings)
    trained_specs = [model.spec for model in trained if isinstance(model.spec, DrafterSpec)]
    target_taps = [layer % len(target.spec.layers) for spec in trained_specs for layer in spec.taps]
    shares = _prompt_cache_shares([model.spec for model in whole], plan)
    runners: list[Runner] = []
    drafters = []
    try:
        for model, share in zip(whole, shares, strict=True):
            key = _model_key(model, plan, target.spec if runners else None)
            context = min(plan.setting.context, model.spec.max_context)
            taps = () if runners else target_taps
            step = load_step(model, context, target.spec if runners else None, plan, findings, report, taps)
            size = len(languages[1].speller.bytes_of) if runners and languages else vocabulary
            prompt_cache = PromptCache(step.cache, share * plan.prompt_cache_bytes, key, share)
            runners.append(Runner(step, context, size, prompt_cache))
        for model, channels in zip(trained, _tapped_channels(trained_specs), strict=True):
            drafters.append(_load_trained(model, target, runners[0], channels, plan, report))
        offload = runners[0].step.offload
        expert_cache = ExpertCache(offload, target.name) if offload and plan.split.cached else None
        pair = Pair(runners, plan, findings, drafters, languages, expert_cache, _encoder(target, plan))
        pair.fast_paths.start(report)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        message = f"Memory ran out while loading {model.name}. {plan.memory_advice}"
        if plan.forecast and is_out_of_card_memory(error):
            raise RanOutOfMemory(message, plan.needed_bytes) from error
        raise DraftlightError(message) from error
    return pair


def _encoder(target: ModelToLoad, plan: Plan) -> Encoder | None:
    if not (target.spec.vision and target.tower):
        return None
    place, dtype = plan.backend.device.place, plan.backend.tower_dtype
    return Encoder(target.spec.vision, target.tower, place, dtype, plan.threads, target.spec.hidden)


def _tapped_channels(drafters: Sequence[DrafterSpec]) -> list[slice]:
    """Says where each drafter finds its own part of the target's tapped states."""
    ends = accumulate((len(spec.taps) * spec.target_hidden for spec in drafters), initial=0)
    return [slice(*each) for each in pairwise(ends)]


def _load_trained(
    model: ModelToLoad, target: ModelToLoad, runner: Runner, channels: slice, plan: Plan, report: Report
) -> TrainedDrafter:
    """Loads a trained drafter onto the target, which is already in `runner`."""
    assert isinstance(model.spec, DrafterSpec)
    spec = for_target(model.spec, target.spec)
    backend = plan.backend
    wanted = NetworkPlan(spec, plan.setting.quant, target.spec)
    tensors = TensorLoader(model.weights, spec, backend.kernels(wanted), backend.keeps_blocks(wanted))
    step = runner.step
    loaded = LoadedTarget(step.network, target.weights, step.cache.layers, step.cache.masks)
    network = DrafterLoader(
        spec, tensors, loaded, runner.context + SPARE_SLOTS, _ticker(model, report)
    ).network()
    drafter_step = DrafterStep(network, runner.context, step.device, backend.executor)
    return DRAFTER_OF[spec.kind](drafter_step, runner, channels)


def _model_key(model: ModelToLoad, plan: Plan, drafts_for: ModelSpec | None) -> str:
    """Names what decides the bits of a model's cache, besides its tokens and the kernels that are on."""
    if not model.weights.files:
        return ""
    # The default context follows the free memory, so it counts only where it changes RoPE.
    is_long = [
        plan.setting.context > rope.scaling.original_context
        for rope in (mixer.rope for mixer in model.spec.mixers)
        if rope and isinstance(rope.scaling, LongScaling)
    ]
    backend = plan.backend
    formats = (
        plan.setting.quant,
        backend.dtype,
        backend.tower_dtype,
        backend.has_int8_cache(model.spec),
        plan.split,
    )
    files = stamps([*model.weights.files, *model.tower_files])
    return repr((model.spec, model.spec.vision, files, drafts_for, is_long, formats))


def _prompt_cache_shares(specs: Sequence[ModelSpec], plan: Plan) -> list[float]:
    """Shares a budget out so that each model can keep as many tokens."""
    sizes = [plan.backend.cache_bytes(spec, plan.setting.context) for spec in specs]
    return [size / sum(sizes) for size in sizes]


def _own_head(target: ModelToLoad, findings: Findings) -> list[ModelToLoad]:
    if not target.spec.mtp_layers:
        return []
    if not has_mtp_head(target.weights):
        findings.tell(
            f"The settings of {target.name} name an MTP head, but its weights have none to draft with."
        )
        return []
    return [ModelToLoad(f"the MTP head of {target.name}", mtp_spec(target.spec), target.weights)]


def load_step(
    model: ModelToLoad,
    context: int,
    drafts_for: ModelSpec | None,
    plan: Plan,
    findings: Findings,
    report: Report,
    taps: Sequence[int] = (),
) -> Step:
    backend = plan.backend
    wanted = NetworkPlan(model.spec, plan.setting.quant, drafts_for)
    keep_blocks = backend.keeps_blocks(wanted)
    _tell_of_conversion(model.name, wanted, backend, findings)
    on_layer = _ticker(model, report)
    if plan.split != WHOLE and not drafts_for:
        return _split_step(model, context, plan, on_layer, taps)
    kernels = backend.kernels(wanted)
    if isinstance(kernels, NativeKernels):
        network = _packed_network(model, kernels, keep_blocks, drafts_for is not None, findings, on_layer)
    else:
        network = load_transformer(model.weights, model.spec, kernels, on_layer, keep_blocks)
    return Step([backend.stage(network, context)], context, taps)


def _split_step(
    model: ModelToLoad, context: int, plan: Plan, on_layer: Callable[[int], None], taps: Sequence[int]
) -> Step:
    """Each matrix goes from the file straight to the kernels that keep it."""
    assert plan.host
    _, offloaded, cached = plan.split
    on_host = host_plan(model.spec, plan.setting.quant)
    kernels = plan.host.kernels(on_host)
    assert isinstance(kernels, NativeKernels)
    host = TensorLoader(model.weights, model.spec, kernels, plan.host.keeps_blocks(on_host))
    offload = Offload(kernels, is_pinned=plan.backend.device.place.type == "cuda") if offloaded else None
    stages = []
    for backend, layers in plan.stages(len(model.spec.layers)):
        is_host = layers.stop == plan.split.cuts[0]
        wanted = on_host if is_host else NetworkPlan(model.spec, plan.setting.quant)
        own = kernels if is_host else backend.kernels(wanted)
        network = load_transformer(
            model.weights,
            model.spec,
            own,
            on_layer,
            backend.keeps_blocks(wanted),
            layers,
            dict.fromkeys(offloaded, host),
        )
        stages.append(
            backend.stage(offload.attach(network, offloaded, cached) if offload else network, context)
        )
    _refuse_if_not_finite(model, kernels)
    return Step(stages, context, taps, offload)


def _refuse_if_not_finite(model: ModelToLoad, kernels: NativeKernels) -> None:
    if not kernels.weights_are_finite:
        raise DraftlightError(f"The weights of {model.name} hold NaN or infinite values.")


def _ticker(model: ModelToLoad, report: Report) -> Callable[[int], None]:
    return lambda done: report(Progress(f"Loading {model.name}", done, len(model.spec.layers)))


def _tell_of_conversion(name: str, plan: NetworkPlan, backend: Backend, findings: Findings) -> None:
    """Tells the user wherever a quantised file does not run as it is stored."""
    if not (storage := plan.spec.storage):
        return
    quant = plan.quant
    keep_blocks = backend.keeps_blocks(plan)
    if keep_blocks and (types := storage.widened_types()):
        memory = size_in_words(backend.weight_bytes(plan))
        change = (
            "rounded to int8" if storage.is_rounded_again else "widened without any change to their values"
        )
        findings.tell(
            f"{name} has weights in {', '.join(types)}, for which there is no kernel. They are {change}, "
            f"so the model takes {memory} of memory."
        )
    elif plan.drafts_for:
        return
    elif keep_blocks and quant == "int8":
        findings.tell(f"{name} runs as its file has it, in {storage.label}; {quant} would gain nothing.")
    elif not keep_blocks:
        change = "widened to floating point" if quant == "none" else f"rounded again, to {quant}"
        lacks_kernels = backend.device.is_gpu and not backend.runs_blocks
        cause = ", since this GPU has no kernels for them" if lacks_kernels else ""
        findings.tell(f"The {storage.label} weights of {name} are {change}{cause}.")


def _packed_network(
    model: ModelToLoad,
    kernels: NativeKernels,
    keep_blocks: bool,
    is_draft: bool,
    findings: Findings,
    on_layer: Callable[[int], None],
) -> Transformer:
    cache = _packed_cache(model, kernels, keep_blocks)
    if cache and (network := cache.read(on_layer)):
        return network
    network = load_transformer(model.weights, model.spec, kernels, on_layer, keep_blocks)
    if not is_draft:  # a damaged draft only wastes time
        _refuse_if_not_finite(model, kernels)
    if cache and kernels.weights_are_finite:
        try:
            cache.write(network)
        except OSError as error:
            findings.tell(
                f"Cannot keep the packed weights of {model.name} in {cache.path.parent}: {error.strerror}. "
                "Each start will pack them again."
            )
    return network


def _packed_cache(model: ModelToLoad, kernels: NativeKernels, keep_blocks: bool) -> PackedCache | None:
    """A file whose blocks are only rearranged loads quickly as it is, so it gets no second copy on disk."""
    weights = model.weights
    if isinstance(weights, Checkpoint):
        return PackedCache(weights.folder, kernels)
    if isinstance(weights, GgufWeights) and needs_rounding(model.spec, keep_blocks):
        return PackedCache(weights.files[0], kernels, weights.files)
    return None
