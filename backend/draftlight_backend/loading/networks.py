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
from draftlight_backend.running.steps.interface import Step
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.speculation.pair import Pair
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.formats import needs_rounding
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import Transformer
from draftlight_models.progress import Progress, Report, size_in_words
from draftlight_models.readers.gguf.tensors import GgufWeights
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import Checkpoint, Weights
from draftlight_models.weights.packed_cache import PackedCache


class ModelToLoad(NamedTuple):
    name: str
    spec: ModelSpec
    weights: Weights


def load_pair(
    models: Sequence[ModelToLoad], vocabulary: int, plan: Plan, findings: Findings, report: Report
) -> Pair:
    """`models` holds the target, and then the draft if there is one."""
    # Beside the native kernels PyTorch only samples, and its idle threads would spin on their cores.
    torch.set_num_threads(1 if plan.pool else plan.threads)
    budgets = _prompt_cache_budgets([model.spec for model in models], plan)
    runners: list[Runner] = []
    try:
        for model, budget in zip(models, budgets, strict=True):
            context = min(plan.setting.context, model.spec.max_context)
            step = _load_step(model, context, models[0].spec if runners else None, plan, findings, report)
            runners.append(Runner(step, context, vocabulary, PromptCache(step.cache, budget)))
        pair = Pair(runners, plan, findings)
        pair.fast_paths.start(report)
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        raise DraftlightError(f"Memory ran out while loading {model.name}. {plan.memory_advice}") from error
    return pair


def _prompt_cache_budgets(specs: Sequence[ModelSpec], plan: Plan) -> list[float]:
    """Shares the budget out so that each model can keep as many tokens."""
    total = prompt_cache_budget(reserved_bytes=0 if plan.device.place.type == "cuda" else plan.needed_bytes)
    sizes = [cache_bytes(spec, plan.setting.context, 2) for spec in specs]
    return [total * size / sum(sizes) for size in sizes]


def _is_out_of_memory(error: Exception) -> bool:
    """A GPU, Python, mmap and PyTorch's CPU allocator each refuse in their own way."""
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or "DefaultCPUAllocator" in str(error)
    )


def _load_step(
    model: ModelToLoad,
    context: int,
    drafts_for: ModelSpec | None,
    plan: Plan,
    findings: Findings,
    report: Report,
) -> Step:
    spec = model.spec
    device = plan.device.place
    is_draft = drafts_for is not None
    bits = bits_for(plan.setting.quant, spec, drafts_for)
    keep_blocks = keeps_blocks(spec, plan.setting.quant, is_draft, plan.gpu_kernels)
    _tell_of_conversion(model, keep_blocks, is_draft, plan, findings)

    def on_layer(done: int) -> None:
        report(Progress(f"Loading {model.name}", done, len(spec.layers)))

    if plan.pool and bits:
        native = NativeKernels(spec, plan.pool, bits)
        network = _packed_network(model, native, keep_blocks, is_draft, findings, on_layer)
        return NativeStep(network, native, context)
    kernels = TorchKernels(spec, device, plan.dtype)
    if kernel_set := plan.gpu_kernels:
        kernels = kernel_set.build(
            spec, device, plan.dtype, kernel_set.formats_for(plan.setting.quant, is_draft)
        )
    return EagerStep(load_transformer(model.weights, spec, kernels, on_layer, keep_blocks), context, device)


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
