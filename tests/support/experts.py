"""One layer's experts of each kind, for the kernels of either kind of device."""

import torch

from draftlight_models.config.layers import ExpertsSpec, MlpSpec
from draftlight_models.kernels.interface import ExpertWeights
from tests.support.blocks import random_blocks

HIDDEN = 256
KINDS = {
    "plain": ExpertsSpec(40, 3, 64),
    "shared": ExpertsSpec(7, 2, 128, MlpSpec(64)),
    "apart": ExpertsSpec(8, 8, 64, MlpSpec(64), normed_apart=True),
    "clamped": ExpertsSpec(16, 4, 64, clamped=True),
}


def random_experts(spec, types=None):
    """`types` names the blocks of the gate, up and down matrices. Floats have values that int8 holds."""
    shapes = [(spec.count * spec.width, HIDDEN)] * 2 + [(spec.count * HIDDEN, spec.width)]
    if types:
        matrices = [
            random_blocks(name, rows, inputs=inputs)
            for name, (rows, inputs) in zip(types, shapes, strict=True)
        ]
    else:
        matrices = [
            torch.randint(-127, 128, shape).index_fill(1, torch.arange(0, shape[1], 32), 127) / 256
            for shape in shapes
        ]
    biases = (
        [torch.randn(size) for size in (spec.count, *(rows for rows, _ in shapes))] if spec.clamped else []
    )
    weights = ExpertWeights(torch.randn(spec.router_outputs, HIDDEN) / 16, *matrices, *biases)
    return weights._replace(scales=torch.rand(spec.count) + 0.5) if spec.normed_apart else weights


def stored(kernels, weights, as_floats=False):
    def store(name, part):
        if name not in ("gate", "up", "down"):
            return part if part is None else kernels.store_vector(part)
        return kernels.store_matrix(part.widen() if as_floats and not torch.is_tensor(part) else part)

    return ExpertWeights(*(store(*each) for each in weights._asdict().items()))
