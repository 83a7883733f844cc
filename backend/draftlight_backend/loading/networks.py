"""This loads a pair's weights into the kernels that the plan names, and turns on its fast paths."""

import errno
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from draftlight_backend.machine.budget import bits_for, cache_bytes, keeps_blocks, kept_bytes
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.plan import Plan
from draftlight_backend.running.prompt_cache import PromptCache, prompt_cache_budget
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.speculation.pair import Pair
from draftlight_models.config.drafters import DrafterSpec, mtp_spec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.formats import needs_rounding
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.glue import GluedKernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import Transformer
from draftlight_models.progress import Progress, Report, size_in_words
from draftlight_models.readers.gguf.tensors import GgufWeights
from draftlight_models.weights.assembly import TensorLoader, load_transformer
from draftlight_models.weights.checkpoint import Checkpoint, Weights
from draftlight_models.weights.drafters import has_mtp_head
from draftlight_models.weights.packed_cache import PackedCache

from .drafters import load_drafter, tapped_channels, taps_of


class ModelToLoad(NamedTuple):
    name: str
    spec: ModelSpec
    weights: Weights


def load_pair(
    models: Sequence[ModelToLoad], vocabulary: int, plan: Plan, findings: Findings, report: Report
) -> Pair:
    """`models` holds the target, and then any draft model or trained drafter."""
    # Beside the native kernels PyTorch only samples, and its idle threads would spin on their cores.
    torch.set_num_threads(1 if plan.pool else plan.threads)
    target = models[0]
    whole = [model for model in models if not isinstance(model.spec, DrafterSpec)]
    trained = [*models[len(whole) :], *_own_head(target, findings)]
    trained_specs = [model.spec for model in trained if isinstance(model.spec, DrafterSpec)]
    budgets = _prompt_cache_budgets([model.spec for model in whole], plan)
    runners: list[Runner] = []
    drafters = []
    try:
        for model, budget in zip(whole, budgets, strict=True):
            context = min(plan.setting.context, model.spec.max_context)
            taps = () if runners else taps_of(trained_specs, target.spec)
            step = load_step(model, context, target.spec if runners else None, plan, findings, report, taps)
            runners.append(Runner(step, context, vocabulary, PromptCache(step.cache, budget)))
        for model, channels in zip(trained, tapped_channels(trained_specs), strict=True):
            # An MTP head lies in its target's file, and keeps that file's numbers if the target does.
            keep_blocks = keeps_blocks(target.spec, plan.setting.quant, False, plan.gpu_kernels)
            kernels = _kernels_for(model.spec, target.spec, plan)
            tensors = TensorLoader(model.weights, model.spec, kernels, keep_blocks)
            drafters.append(
                load_drafter(tensors, runners[0], target.weights, channels, _ticker(model, report))
            )
        pair = Pair(runners, plan, findings, drafters)
        pair.fast_paths.start(report)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise DraftlightError(f"Memory ran out while loading {model.name}. {plan.memory_advice}") from error
    return pair


def _prompt_cache_budgets(specs: Sequence[ModelSpec], plan: Plan) -> list[float]:
    """Shares the budget out so that each model can keep as many tokens."""
    total = prompt_cache_budget(reserved_bytes=0 if plan.device.place.type == "cuda" else plan.needed_bytes)
    sizes = [cache_bytes(spec, plan.setting.context, 2) for spec in specs]
    return [total * size / sum(sizes) for size in sizes]


def is_out_of_memory(error: Exception) -> bool:
    """A GPU, Python, mmap and PyTorch's CPU allocator each refuse in their own way."""
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or "DefaultCPUAllocator" in str(error)
    )


def _own_head(target: ModelToLoad, findings: Findings) -> list[ModelToLoad]:
    if not target.spec.mtp_layers:
        return []
    if not has_mtp_head(target.weights):
        findings.tell(
            f"The settings of {target.name} name an MTP head, but its weights have none to draft with."
        )
        return []
    return [ModelToLoad(f"the MTP head of {target.name}", mtp_spec(target.spec), target.weights)]


def _kernels_for(spec: ModelSpec, drafts_for: ModelSpec | None, plan: Plan) -> NativeKernels | TorchKernels:
    device = plan.device.place
    if plan.pool and (bits := bits_for(plan.setting.quant, spec, drafts_for)):
        return (GluedKernels if isinstance(spec, DrafterSpec) else NativeKernels)(spec, plan.pool, bits)
    if kernel_set := plan.gpu_kernels:
        formats = kernel_set.formats_for(plan.setting.quant, is_draft=drafts_for is not None)
        return kernel_set.build(spec, device, plan.dtype, formats)
    return TorchKernels(spec, device, plan.dtype)


def load_step(
    model: ModelToLoad,
    context: int,
    drafts_for: ModelSpec | None,
    plan: Plan,
    findings: Findings,
    report: Report,
    taps: Sequence[int] = (),
) -> NativeStep | EagerStep:
    is_draft = drafts_for is not None
    keep_blocks = keeps_blocks(model.spec, plan.setting.quant, is_draft, plan.gpu_kernels)
    _tell_of_conversion(model, keep_blocks, is_draft, plan, findings)
    kernels = _kernels_for(model.spec, drafts_for, plan)
    on_layer = _ticker(model, report)
    if isinstance(kernels, NativeKernels):
        network = _packed_network(model, kernels, keep_blocks, is_draft, findings, on_layer)
        return NativeStep(network, kernels, context, taps)
    network = load_transformer(model.weights, model.spec, kernels, on_layer, keep_blocks)
    return EagerStep(network, context, plan.device.place, taps)


def _ticker(model: ModelToLoad, report: Report) -> Callable[[int], None]:
    return lambda done: report(Progress(f"Loading {model.name}", done, len(model.spec.layers)))


def _tell_of_conversion(
    model: ModelToLoad, keep_blocks: bool, is_draft: bool, plan: Plan, findings: Findings
) -> None:
    """Tells the user wherever a quantised file does not run as it is stored."""
    if not (storage := model.spec.storage):
        return
    if keep_blocks and (types := storage.widened_types()):
        memory = size_in_words(kept_bytes(model.spec, plan.gpu_kernels))
        findings.tell(
            f"{model.name} has weights in {', '.join(types)}, for which there is no kernel. They are widened "
            f"to int8, so the model takes {memory} of memory. A Q4_K_M file would run as it is."
        )
    elif not keep_blocks and not is_draft:
        quant = plan.setting.quant
        change = "widened to floating point" if quant == "none" else f"rounded again, to {quant}"
        lacks_kernels = plan.gpu_kernels and not plan.gpu_kernels.block_bytes
        cause = ", since this GPU has no kernels for them" if lacks_kernels else ""
        findings.tell(f"The {storage.label} weights of {model.name} are {change}{cause}.")


def _packed_network(
    model: ModelToLoad,
    kernels: NativeKernels,
    keep_blocks: bool,
    is_draft: bool,
    findings: Findings,
    on_layer: Callable[[int], None],
) -> Transformer:
    cache = _packed_cache(model, kernels)
    if cache and (network := cache.read(on_layer)):
        return network
    network = load_transformer(model.weights, model.spec, kernels, on_layer, keep_blocks)
    if not kernels.weights_are_finite and not is_draft:  # a damaged draft only wastes time
        raise DraftlightError(f"The weights of {model.name} hold NaN or infinite values.")
    if cache and kernels.weights_are_finite:
        try:
            cache.write(network)
        except OSError as error:
            findings.tell(
                f"Cannot keep the packed weights of {model.name} in {cache.path.parent}: {error.strerror}. "
                "Each start will pack them again."
            )
    return network


def _packed_cache(model: ModelToLoad, kernels: NativeKernels) -> PackedCache | None:
    """A file whose blocks are only rearranged loads quickly as it is, so it gets no second copy on disk."""
    weights = model.weights
    if isinstance(weights, Checkpoint):
        return PackedCache(weights.folder, kernels)
    if isinstance(weights, GgufWeights) and needs_rounding(model.spec, kernels.bits):
        return PackedCache(weights.files[0], kernels, weights.files)
    return None
