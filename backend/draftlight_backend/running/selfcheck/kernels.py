"""This checks the Triton kernels on a loaded network, one operation at a time."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_models.config.layers import AttentionSpec, LayerSpec
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights, Matrix, PostNorm
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS, Backlog, DeltaCache, LayerCache
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import Layer

from ..steps.eager import EagerStep
from ..steps.interface import ROOT, Pass
from .compare import KERNEL_LIMITS, compare

# These meet every size of tile, so that no kernel is left to compile in the middle of a reply.
CHECKED_ROWS = (1, 2, 3, 7, 16, MAX_TREE_ROWS, 129)
SHORT_START = 3


def check_kernels(eager: EagerStep) -> float:
    """Uses the model's own matrices, since their shapes divide a kernel's work. Overwrites the cache."""
    check = _OperationCheck(eager)
    # One layer stands for all that have the same mixer.
    layers = {mixer: index for index, mixer in enumerate(eager.network.spec.mixers)}.values()
    for rows in CHECKED_ROWS:
        if rows > min(eager.context, eager.max_rows):
            break
        check.matrices(rows)
        for index in layers:
            # A short chat leaves most of attention's splits empty, and a long one fills them all.
            check.mixer(index, rows, min(SHORT_START, eager.context - rows), is_tree=rows <= MAX_TREE_ROWS)
            check.mixer(index, rows, eager.context - rows, is_tree=False)
    return check.worst


def _types_in(part: object) -> tuple[str, ...]:
    if isinstance(part, tuple):
        return tuple(name for each in part for name in _types_in(each))
    return (part,) if isinstance(part, str) else ()


class _OperationCheck:
    def __init__(self, eager: EagerStep) -> None:
        self.worst = 0.0
        self._eager = eager
        self._network = network = eager.network
        # A GGUF file's layers differ in their types, and each type has its own kernels.
        layers = zip(network.spec.layers, network.layers, strict=True)
        self._layers = list({(spec, _types_in(layer)): (spec, layer) for spec, layer in layers}.values())
        self._generator = torch.Generator(eager.device).manual_seed(0)
        for tensor in eager.cache.tensors():
            tensor.normal_(generator=self._generator)

    def matrices(self, rows: int) -> None:
        x = self._noise(rows, self._network.spec.hidden)
        first = self._network.layers[0]

        def add(inner: Tensor, matrix: Matrix, gain: Tensor | None, scale: Tensor | None = None) -> None:
            if gain is None:
                self._compare(lambda kernels: kernels.add_linear(x.clone(), inner, matrix))
                return
            norm = PostNorm(gain, scale, next_gain=first.mixer_norm)
            self._compare(
                lambda kernels: kernels.add_normed(x.clone(), inner, matrix, norm._replace(next_gain=None))
            )
            self._compare(
                lambda kernels: kernels.norm_linear(
                    kernels.add_normed(x.clone(), inner, matrix, norm), first.mixer_norm, first.mixer_in
                )
            )

        def check(spec: LayerSpec, layer: Layer) -> None:
            self._compare(lambda kernels: kernels.norm_linear(x, layer.mixer_norm, layer.mixer_in))
            add(self._noise(rows, spec.mixer.width), layer.mixer_out, layer.mixer_post_norm)
            self._compare(lambda kernels: kernels.norm_gated(x, layer.mlp_norm, layer.gate_up))
            add(self._noise(rows, spec.intermediate), layer.down, layer.mlp_post_norm, layer.scale)
            if width := self._network.spec.per_layer_width:
                inputs = self._noise(rows, 2 * width)
                self._compare(lambda kernels: kernels.gate_inputs(x, layer.input_gate, inputs, 1))
                add(self._noise(rows, width), layer.input_out, layer.input_post_norm, layer.scale)

        for each in self._layers:
            check(*each)
        if rows <= MAX_TREE_ROWS:  # no more are ever scored
            self._compare(lambda kernels: kernels.linear(x, self._network.head))

    def mixer(self, index: int, rows: int, start: int, is_tree: bool) -> None:
        eager = self._eager
        spec = self._network.spec.mixers[index]
        chance = random.Random(rows)
        parents = [chance.randrange(ROOT, row) for row in range(rows)] if is_tree else None
        layout = upload(Pass(torch.empty(rows), start, 0, parents).layout(rows, spec.window), eager.device)
        bounds = upload([max(start - 3, 0), max(start - 1, 0)], eager.device)
        projected = self._noise(rows, spec.projected)
        cache = eager.cache.layers[index]
        weights = self._network.layers[index].mixer
        if isinstance(spec, AttentionSpec):
            weights = self._mild_weights(spec)

        def mix(kernels: TorchKernels) -> Tensor:
            ring = eager.cache.rings.get(spec.window)
            placement = kernels.place(layout, start + rows, spec.window, ring, Backlog(bounds, 2, 1))
            if isinstance(spec, AttentionSpec):
                assert isinstance(weights, AttentionWeights) and isinstance(cache, LayerCache)
                return kernels.attend(
                    spec, projected.clone(), weights, eager.rotations[index], cache, placement
                )
            assert isinstance(weights, DeltaWeights)
            return kernels.delta_rule(
                spec, projected, weights, DeltaCache(*map(torch.clone, cache)), placement
            )

        self._compare(mix)

    def _mild_weights(self, spec: AttentionSpec) -> AttentionWeights:
        """A real layer's biases and gains can be huge, and would magnify harmless rounding. These are not."""
        bias = self._noise(spec.projected) / 2 if spec.qkv_bias else None
        gains = 1 + self._noise(spec.heads + spec.own_kv_heads, spec.head_dim) / 4
        gains[: spec.heads] /= (
            spec.scale * spec.head_dim**0.5
        )  # Gemma 4 leaves the scores' scale to its gains
        return AttentionWeights(bias, gains if spec.head_norms else None)

    def _compare(self, operation: Callable[[TorchKernels], Tensor]) -> None:
        kernels = self._eager.kernels
        difference = compare(operation(kernels), operation(kernels.reference()), KERNEL_LIMITS[kernels.dtype])
        self.worst = max(self.worst, difference)

    def _noise(self, *shape: int) -> Tensor:
        kernels = self._eager.kernels
        return torch.randn(shape, generator=self._generator, device=kernels.device, dtype=kernels.dtype)
