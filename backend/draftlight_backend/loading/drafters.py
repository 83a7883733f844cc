"""This loads the trained drafters onto a target that is in memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from draftlight_backend.machine.budget import SPARE_SLOTS
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.drafter import DrafterStep
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.native import NativeStep
from draftlight_backend.speculation.drafters.assistant import AssistantDrafter
from draftlight_backend.speculation.drafters.block import BlockDrafter
from draftlight_backend.speculation.drafters.mtp import MtpDrafter
from draftlight_backend.speculation.drafters.trained import TrainedDrafter
from draftlight_models.config.drafters import DrafterSpec
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.glue import GluedKernels, TorchGlue
from draftlight_models.weights.assembly import TensorLoader
from draftlight_models.weights.checkpoint import Weights
from draftlight_models.weights.drafters import DrafterLoader, LoadedTarget

DRAFTER_OF: dict[str, Callable[[DrafterStep, Runner, slice], TrainedDrafter]] = {
    "mtp": MtpDrafter,
    "assistant": AssistantDrafter,
    "dflash": BlockDrafter,
    "dspark": BlockDrafter,
}


def taps_of(drafters: Sequence[DrafterSpec], target: ModelSpec) -> list[int]:
    return [layer % len(target.layers) for spec in drafters for layer in spec.taps]


def tapped_channels(drafters: Sequence[DrafterSpec]) -> list[slice]:
    """Says where each drafter finds its own part of the target's tapped states."""
    ends = accumulate((len(spec.taps) * spec.target_hidden for spec in drafters), initial=0)
    return [slice(*each) for each in pairwise(ends)]


def load_drafter(
    tensors: TensorLoader,
    target: Runner,
    targets_weights: Weights,
    channels: slice,
    on_layer: Callable[[int], None],
) -> TrainedDrafter:
    spec = tensors.spec
    step = target.step
    assert isinstance(spec, DrafterSpec) and isinstance(step, NativeStep | EagerStep)
    glue = tensors.kernels if isinstance(tensors.kernels, GluedKernels) else TorchGlue(spec.norm_epsilon)
    loaded = LoadedTarget(step.network, targets_weights, step.cache.layers, step.cache.rings)
    network = DrafterLoader(spec, tensors, glue, loaded, target.context + SPARE_SLOTS, on_layer).network()
    return DRAFTER_OF[spec.kind](DrafterStep(network, target.context, step.device), target, channels)
