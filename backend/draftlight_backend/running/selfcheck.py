"""This compares each fast path with its plain reference, on the user's own device.

A check returns the largest difference that it saw, or raises.
"""

import random
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture, upload
from draftlight_backend.requests import Sampling, Speculation
from draftlight_backend.sampling.sampler import Sampler
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.gpu.formats import QuantisedMatrix, reference_linear
from draftlight_models.kernels.interface import Kernels
from draftlight_models.kernels.kv_cache import LayerCache, Placement
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import Layer, Transformer, run_layer
from draftlight_models.weights.checkpoint import RandomWeights, load_transformer

from .steps.eager import EagerStep
from .steps.interface import Pass, Scores, Step
from .steps.native import NativeStep
from .steps.static import StaticStep

# Harmless rounding grows through a real network, to 30% of the logits in bfloat16, so code that may round
# differently is compared layer by layer. A fault is about 100% off.
KERNEL_LIMITS = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 0.02}
LAYER_LIMITS = {torch.float32: 5e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
NETWORK_LIMITS = {torch.float32: 5e-3, torch.float16: 0.1, torch.bfloat16: 0.5}
NATIVE_LIMIT = 0.2
PROBE_SPEC = replace(SHAPES["tiny"][1], qkv_bias=True, head_norms=True, sliding_window=12)
PROBE_TOKENS = 19
HOST = torch.device("cpu")


class Mismatch(RuntimeError):
    pass


def compare(actual: Tensor, expected: Tensor, limit: float, given: Tensor | None = None) -> float:
    """Returns the worst row's error, relative to the spread of its reference or of its input."""
    actual = actual.float().cpu()
    expected = expected.float().cpu()
    spread = expected.std(-1).clamp(min=1e-12)
    if given is not None:  # a late layer may cancel a huge activation, and leave only its rounding
        spread = torch.maximum(spread, given.float().cpu().std(-1))
    difference = float(((actual - expected).square().mean(-1).sqrt() / spread).max())
    if not difference <= limit:  # NaN fails too
        raise Mismatch(f"its results differ from the reference by {difference:.1%}")
    return difference


def _compare_logits(actual: Scores | None, expected: Scores | None, limit: float) -> float:
    assert actual is not None and expected is not None
    return compare(actual.logits, expected.logits, limit)


def check_device(device: torch.device, dtype: torch.dtype) -> float:
    """Compares sampling and a small random network, run eagerly on the device, with the CPU."""
    check_sampler(PROBE_SPEC.vocab_rows, device, capture=None)
    return _against_float32(_eager_probe(device, dtype), LAYER_LIMITS[dtype])


def check_native_kernels(pool: Pool, bits: int) -> float:
    kernels = NativeKernels(PROBE_SPEC, pool, bits)
    network = load_transformer(_ProbeWeights(HOST), PROBE_SPEC, kernels)
    return _against_float32(NativeStep(network, kernels, PROBE_TOKENS), NATIVE_LIMIT)


class _ProbeWeights(RandomWeights):
    """These are values that int4 holds exactly, so that its rounding cannot hide a fault."""

    def read(self, name: str, *shape: int) -> Tensor:
        values = super().read(name, *shape).float()
        step = values.abs().max() / 7
        values[..., ::32] = values[..., ::32].sign() * 7 * step
        return (values / step).round() * step


def _eager_probe(device: torch.device, dtype: torch.dtype) -> EagerStep:
    network = load_transformer(_ProbeWeights(HOST), PROBE_SPEC, TorchKernels(PROBE_SPEC, device, dtype))
    return EagerStep(network, PROBE_TOKENS, device)


def _against_float32(step: Step, limit: float) -> float:
    ids = torch.arange(PROBE_TOKENS)
    expected = _eager_probe(HOST, torch.float32)(Pass(ids, 0, len(ids)))
    return _compare_logits(step(Pass(ids.to(step.device), 0, len(ids))), expected, limit)


def check_linear(
    linear: Callable[[Tensor, QuantisedMatrix], Tensor], network: Transformer, dtype: torch.dtype
) -> float:
    """Checks one of each shape of the model's own matrices, at each size of row tile."""
    layer = network.layers[0]
    generator = torch.Generator().manual_seed(0)
    differences = []
    for matrix in (layer.qkv, layer.attention_out, layer.gate_up, layer.down, network.head):
        for rows in (1, 5, 16, 17):
            x = torch.randn(rows, matrix.inputs(), generator=generator).to(matrix.levels.device, dtype)
            differences.append(compare(linear(x, matrix), reference_linear(x, matrix), KERNEL_LIMITS[dtype]))
    return max(differences)


def check_static_step(step: StaticStep, rows: int, dtype: torch.dtype) -> float:
    """Compares each layer with the eager one, and each graph with the same code run directly.

    Compiles and captures the passes of this many rows on the way, and overwrites the cache.
    """
    eager = step.eager
    chance = random.Random(rows)
    differences = []

    def some_ids(count: int) -> Tensor:
        return upload([chance.randrange(step.vocab_rows) for _ in range(count)], step.device)

    def checked_layer(
        kernels: Kernels,
        weights: Layer,
        x: Tensor,
        placement: Placement,
        rotations: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        actual = step.layer(kernels, weights, x, placement, rotations, cache)
        filled = placement._replace(mask=placement.mask[:, : start + rows])
        expected = run_layer(kernels, weights, x, filled, rotations, cache)
        differences.append(compare(actual, expected, LAYER_LIMITS[dtype], given=x))
        return actual

    direct = StaticStep(eager, [rows], checked_layer, capture=None)
    # The second start replays the first one's graph on new inputs, after tokens that the eager code read.
    history = max(min(PROBE_TOKENS, eager.context - rows), 0)
    later_windows = step.windows[1:] if step.is_replayed else []
    for start in (0, history, *(window - rows for window in later_windows)):
        if start == history > 0:
            eager(Pass(some_ids(history), 0, 0))
        forward = Pass(some_ids(rows), start, rows)
        replayed = step(forward) if step.is_replayed else None
        expected = direct(forward)
        if step.is_replayed:
            differences.append(_compare_logits(replayed, expected, NETWORK_LIMITS[dtype]))
    return max(differences)


def check_sampler(vocabulary: int, device: torch.device, capture: Capture | None) -> None:
    """Draws and verdicts, replayed or not, must be the very ones that the CPU gives."""
    generator = torch.Generator().manual_seed(0)
    # Only a few tokens have any weight, so that the order of a GPU's sums cannot move a draw.
    logits = torch.full((3, 5, vocabulary), -1e4)
    logits[..., :4] = torch.randn(3, 5, vocabulary, generator=generator)[..., :4]

    def play(sampler: Sampler) -> list[object]:
        results: list[object] = []
        for sampling in (
            Sampling(0, seed=0),
            Sampling(seed=1),
            Sampling(1, top_p=0.9, repetition_penalty=1.2, seed=2),
        ):
            sampler.begin_reply(sampling, [0])
            for rows in logits.to(sampler.device):
                sampler.begin_round(0, Speculation())
                for index in range(2):
                    sampler.draw_draft_token(rows[index : index + 1], index)
                results.append(sampler.judge(rows[2:], sampler.draft(2)))
        return results

    if play(Sampler(vocabulary, device, capture)) != play(Sampler(vocabulary, HOST)):
        raise Mismatch("sampling chose other tokens than the reference")
