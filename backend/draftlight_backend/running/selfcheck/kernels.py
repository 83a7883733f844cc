"""This checks the Triton kernels on a loaded network, one operation at a time."""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from draftlight_backend.machine.graphs import upload
from draftlight_backend.steps.cache import Cache
from draftlight_backend.steps.interface import ROOT, Pass
from draftlight_backend.steps.stage import Stage
from draftlight_backend.steps.static import SPARE_SLOTS
from draftlight_models.config.layers import AttentionSpec, ExpertsSpec, LayerSpec
from draftlight_models.kernels.interface import AttentionWeights, Matrix, PostNorm
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS, Backlog, DeltaCache
from draftlight_models.kernels.pytorch import TorchKernels, slotted_tensors
from draftlight_models.network.transformer import Layer, MixerCache, MixtureWeights, mix

from .compare import GRAPH_LIMIT, KERNEL_LIMITS, compare
from .noise import level_scales, randomised

# These meet every size of tile, so that no kernel is left to compile in the middle of a reply.
CHECKED_ROWS = (1, 2, 3, 7, 16, MAX_TREE_ROWS, 129)
SHORT_START = 3
NEAREST_TIE = 1e-3  # between a router's logits


def check_kernels(stage: Stage) -> float:
    """Uses the model's own matrices, since their shapes divide a kernel's work. Overwrites the cache."""
    check = _OperationCheck(stage)
    # One layer stands for all that have the same mixer.
    layers = {spec.mixer: index for index, spec in enumerate(stage.network.layer_specs.values())}.values()
    context = stage.cache.capacity - SPARE_SLOTS
    for rows in CHECKED_ROWS:
        if rows > min(context, stage.max_rows):
            break
        check.matrices(rows)
        for index in layers:
            # A short chat leaves most of attention's splits empty, and a long one fills them all.
            check.mixer(index, rows, min(SHORT_START, context - rows), is_tree=rows <= MAX_TREE_ROWS)
            check.mixer(index, rows, context - rows, is_tree=False)
    return max(check.worst, check_moves(stage))


def check_moves(stage: Stage) -> float:
    """Has an alternative win, as in a tree whose first two are on one path. Overwrites the cache."""
    path = [0, 2, 3]
    tensors = slotted_tensors(stage.cache.own)
    generator = torch.Generator(stage.device).manual_seed(0)
    before = [randomised(tensor[:, : SHORT_START + 4], generator).clone() for tensor in tensors]
    stage.keep_path(SHORT_START, path)
    kept = [*range(SHORT_START), *(SHORT_START + offset for offset in path)]
    return max(
        compare(tensor[:, : len(kept)], earlier.cpu()[:, kept], GRAPH_LIMIT)
        for tensor, earlier in zip(tensors, before, strict=True)
    )


def _types_in(part: object) -> tuple[str, ...]:
    if isinstance(part, tuple):
        return tuple(name for each in part for name in _types_in(each))
    return (part,) if isinstance(part, str) else ()


class _OperationCheck:
    def __init__(self, stage: Stage) -> None:
        self.worst = 0.0
        self._stage = stage
        self._network = network = stage.network
        # A GGUF file's layers differ in their types, and each type has its own kernels.
        layers = zip(network.layer_specs.values(), network.layers, strict=True)
        self._layers = list({(spec, _types_in(layer)): (spec, layer) for spec, layer in layers}.values())
        self._generator = torch.Generator(stage.device).manual_seed(0)
        assert isinstance(network.kernels, TorchKernels)
        self._kernels = network.kernels
        for tensor in Cache([stage.cache]).tensors():
            randomised(tensor, self._generator)
        level_scales(stage.cache.own)

    def matrices(self, rows: int) -> None:
        x = self._noise(rows, self._network.spec.hidden)
        first = self._network.layers[0]

        def add(inner: Tensor, matrix: Matrix, gain: Tensor | None, scale: Tensor | None = None) -> None:
            if gain is None:
                self._compare(lambda kernels: kernels.add_linear(x.clone(), inner, matrix))
                return
            norm = PostNorm(gain, scale, next_gain=first.mixer_norm)

            def added(kernels: TorchKernels, norm: PostNorm) -> Tensor:
                return kernels.add_normed(x.clone(), kernels.linear(inner, matrix), norm)

            self._compare(lambda kernels: added(kernels, norm._replace(next_gain=None)))
            self._compare(
                lambda kernels: kernels.norm_linear(added(kernels, norm), first.mixer_norm, first.mixer_in)
            )

        def check(spec: LayerSpec, layer: Layer) -> None:
            self._compare(lambda kernels: kernels.norm_linear(x, layer.mixer_norm, layer.mixer_in))
            add(self._noise(rows, spec.mixer.width), layer.mixer_out, layer.mixer_post_norm)
            part = layer.feed_forward
            if isinstance(part, MixtureWeights) and isinstance(spec.feed_forward, ExpertsSpec):
                self._experts(spec.feed_forward, part, x, layer.mlp_norm)
            mlp = part.shared if isinstance(part, MixtureWeights) else part
            if mlp and mlp.down is not None and (shared := spec.feed_forward.shared):
                self._compare(lambda kernels: kernels.norm_gated(x, layer.mlp_norm, mlp.gate_up))
                add(self._noise(rows, shared.width), mlp.down, layer.mlp_post_norm, layer.scale)
            if width := self._network.spec.per_layer_width:
                inputs = self._noise(rows, 2 * width)
                self._compare(lambda kernels: kernels.gate_inputs(x, layer.input_gate, inputs, 1))
                add(self._noise(rows, width), layer.input_out, layer.input_post_norm, layer.scale)

        for each in self._layers:
            check(*each)
        if rows <= MAX_TREE_ROWS and self._network.head is not None:  # no more are ever scored
            self._compare(lambda kernels: kernels.logits(x, self._network.final_norm, self._network.head))

    def _experts(self, spec: ExpertsSpec, weights: MixtureWeights, x: Tensor, gain: Tensor) -> None:
        """The input is small, so that it hides no fault in what is added to it.

        Rounding could turn a tie the other way, so rows that are near one are not compared.
        """
        x = x / 16
        experts = weights.experts
        shared = x.flip(1) if spec.router_outputs > spec.count else None
        actual, expected = (
            kernels.experts(spec, x.clone(), gain, experts, shared)
            for kernels in (self._kernels, self._kernels.reference())
        )
        logits = self._kernels.router_logits(x, experts)[:, : spec.count]
        ranked = F.pad(logits.sort(descending=True).values, (0, 1), value=-torch.inf)
        is_clear = ranked[:, spec.active - 1] - ranked[:, spec.active] > NEAREST_TIE
        self._note(torch.where(is_clear[:, None], actual, expected), expected)

    def mixer(self, index: int, rows: int, start: int, is_tree: bool) -> None:
        stage = self._stage
        spec = self._network.spec.mixers[self._network.first_layer + index]
        chance = random.Random(rows)
        parents = [chance.randrange(ROOT, row) for row in range(rows)] if is_tree else None
        layout = upload(Pass(torch.empty(rows), start, 0, parents).layout(rows, spec.window), stage.device)
        bounds = upload([max(start - 3, 0), max(start - 1, 0)], stage.device)
        projected = self._noise(rows, spec.projected)
        cache = stage.cache.layers[index]
        weights = self._network.layers[index].mixer
        if isinstance(spec, AttentionSpec):
            weights = self._mild_weights(spec)

        def operation(kernels: TorchKernels) -> Tensor:
            placement = kernels.place(layout, start + rows, stage.cache.masks[index], Backlog(bounds, 2, 1))
            own = DeltaCache(*map(torch.clone, cache)) if isinstance(cache, DeltaCache) else cache
            written.append(own)
            return mix(kernels, spec, weights, projected.clone(), placement, stage.rotations[index], own)

        written: list[MixerCache] = []
        self._compare(operation)
        if isinstance(cache, DeltaCache):  # only later passes read these
            for actual, expected in zip(*written, strict=True):
                self._note(actual, expected)

    def _mild_weights(self, spec: AttentionSpec) -> AttentionWeights:
        """A real layer's biases and gains can be huge, and would magnify harmless rounding. These are not."""
        bias = self._noise(spec.projected) / 2 if spec.qkv_bias else None
        gains = 1 + self._noise(spec.heads + spec.own_kv_heads, spec.head_dim) / 4
        gains[: spec.heads] /= (
            spec.scale * spec.head_dim**0.5
        )  # Gemma 4 leaves the scores' scale to its gains
        return AttentionWeights(
            bias, gains if spec.head_norms else None, self._noise(spec.heads) if spec.sinks else None
        )

    def _compare(self, operation: Callable[[TorchKernels], Tensor]) -> None:
        self._note(operation(self._kernels), operation(self._kernels.reference()))

    def _note(self, actual: Tensor, expected: Tensor) -> None:
        self.worst = max(self.worst, compare(actual, expected, KERNEL_LIMITS[self._kernels.dtype]))

    def _noise(self, *shape: int) -> Tensor:
        kernels = self._kernels
        return torch.randn(shape, generator=self._generator, device=kernels.device, dtype=kernels.dtype)
