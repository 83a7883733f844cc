"""A target with its drafters, loaded on a device. It knows token ids, and nothing of text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from draftlight_backend.machine.budget import bits_for
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.plan import Plan
from draftlight_backend.running.fast_paths import FastPaths
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps import Step
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.sampling.sampler import Sampler
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import Transformer
from draftlight_models.progress import Progress, Report
from draftlight_models.weights.checkpoint import Checkpoint, Weights, load_transformer
from draftlight_models.weights.packed_cache import PackedCache

from .auto.costs import Costs, measure_prices
from .auto.policy import Policy
from .drafters.lookup import LookupDrafter
from .drafters.model import ModelDrafter


class Model(NamedTuple):
    name: str
    spec: ModelSpec
    weights: Weights


@dataclass(frozen=True)
class Pair:
    target: Runner
    draft: Runner | None
    model: ModelDrafter | None
    lookup: LookupDrafter
    sampler: Sampler
    fast_paths: FastPaths
    _policies: dict[str, Policy] = field(default_factory=dict)

    def policy(self) -> Policy:
        """For the present way of running. The first call for each measures it, which empties the caches."""
        if (path := self.fast_paths.describe()) not in self._policies:
            self._policies[path] = Policy(Costs(measure_prices(self.target, self.draft)))
        return self._policies[path]

    def forget(self) -> None:
        for runner in filter(None, (self.target, self.draft)):
            runner.forget()


def pair_of(runners: Sequence[Runner], plan: Plan, findings: Findings) -> Pair:
    target, draft = runners[0], next(iter(runners[1:]), None)
    sampler, model = Sampler(target.vocabulary, plan.device.place), ModelDrafter(draft) if draft else None
    return Pair(target, draft, model, LookupDrafter(), sampler, FastPaths(plan, runners, sampler, findings))


def load_pair(
    models: Sequence[Model], vocabulary: int, plan: Plan, findings: Findings, report: Report
) -> Pair:
    """`models` is the target, then the draft if there is one."""
    # Beside the native kernels PyTorch only samples, and its idle threads would spin on their cores.
    torch.set_num_threads(1 if plan.pool else plan.threads)
    runners: list[Runner] = []
    context = plan.setting.context
    try:
        for model in models:
            context = min(context, model.spec.max_context)
            runners.append(
                Runner(_load_step(model, context, bool(runners), plan, findings, report), context, vocabulary)
            )
        pair = pair_of(runners, plan, findings)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise DraftlightError(f"Memory ran out while loading {model.name}. {plan.memory_advice}") from error
    pair.fast_paths.start(report)
    return pair


def _load_step(
    model: Model, context: int, is_draft: bool, plan: Plan, findings: Findings, report: Report
) -> Step:
    spec, place, bits = model.spec, plan.device.place, bits_for(plan.setting.quant, is_draft)

    def on_layer(done: int) -> None:
        report(Progress(f"Loading {model.name}", done, spec.layers))

    if plan.pool and bits:
        native = NativeKernels(spec, plan.pool, bits)
        return NativeStep(_packed_network(model, native, is_draft, findings, on_layer), native, context)
    kernels = (
        QuantisedKernels(spec, place, plan.dtype, bits) if bits else TorchKernels(spec, place, plan.dtype)
    )
    return EagerStep(load_transformer(model.weights, spec, kernels, on_layer), context, place)


def _packed_network(
    model: Model, kernels: NativeKernels, is_draft: bool, findings: Findings, on_layer: Callable[[int], None]
) -> Transformer:
    cache = PackedCache(model.weights.folder, kernels) if isinstance(model.weights, Checkpoint) else None
    if cache and (network := cache.read(on_layer)):
        return network
    network = load_transformer(model.weights, model.spec, kernels, on_layer)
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
