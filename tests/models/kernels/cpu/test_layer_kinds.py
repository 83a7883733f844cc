"""The native kernels that Gemma and Qwen3.5 add, in every variant, against PyTorch."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from draftlight_backend.steps.interface import ROOT, Pass
from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec
from draftlight_models.config.rope_scaling import RopeSpec
from draftlight_models.config.shapes import shape
from draftlight_models.kernels.cpu.limits import logged_channels
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights, PostNorm
from draftlight_models.kernels.kv_cache import Backlog, Placement
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.rope import rotation_table
from tests.models.kernels.cpu import native_reference as reference
from tests.support.cpu_kernels import pool_for, run

SPEC = replace(shape("llama", 300, 96, 160, 1, 6, 2, 32, 128), gelu=True, logit_cap=5.0)
EXACT = TorchKernels(SPEC, torch.device("cpu"), torch.float32)


@pytest.fixture
def kernels(variant):
    return NativeKernels(SPEC, pool_for(variant, 3))


def test_what_follows_a_product(kernels, variant):
    x, residual, inputs = torch.randn(5, 96), torch.randn(5, 96), torch.randn(5, 192)
    gain, scale, matrix = torch.rand(32), torch.rand(32), torch.randn(96, 96)
    packed = kernels.store_matrix(matrix)
    product = reference.linear(x, reference.unpacked(packed), variant, None, SPEC.norm_epsilon)
    normed = F.rms_norm(product.view(5, 3, 32), [32], gain, SPEC.norm_epsilon)
    added = run(
        kernels,
        "add_normed",
        5,
        residual.clone(),
        run(kernels, "linear", 5, x, packed),
        PostNorm(gain, scale),
    )
    torch.testing.assert_close(
        added, ((residual.view(5, 3, 32) + normed) * scale).flatten(1), atol=1e-4, rtol=0
    )
    gated = run(kernels, "gate_inputs", 5, x, packed, inputs, 1)
    torch.testing.assert_close(gated, EXACT.gated(product, inputs[:, 96:]), atol=1e-3, rtol=1e-4)

    ones = torch.ones(96)
    plain = run(kernels, "norm_linear", 5, x, ones, packed)
    torch.testing.assert_close(run(kernels, "logits", 5, x, ones, packed), 5 * torch.tanh(plain / 5))
    mlp = run(kernels, "norm_gated", 5, x, ones, kernels.store_gated(matrix, matrix))
    torch.testing.assert_close(mlp, EXACT.gated(plain, plain), atol=1e-4, rtol=1e-4)


def placed(forward, window=None, bounds=(0, 0)):
    rows = len(forward.tokens)
    mask = F.pad(torch.from_numpy(forward.attention_mask(window)), (0, 112 - forward.start - rows))
    backlog = Backlog(torch.tensor(bounds), bounds[1] - bounds[0], forward.start - bounds[1])
    return Placement(torch.tensor(forward.positions), forward.start + torch.arange(rows), mask, backlog)


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(4, 1, 48, RopeSpec(16), window=21, gated=True),
        AttentionSpec(2, 2, 32, None, window=21, score_scale=0.3, value_norm=True),
    ],
    ids=["gates and partial RoPE", "a value norm and no RoPE"],
)
def test_a_ring_gives_the_bits_of_a_whole_cache(kernels, spec):
    qkv = torch.randn(100, spec.projected)
    rotations = spec.rope and rotation_table(spec.rope, 100)

    def attend(kernels, capacity, size):
        cache, results = kernels.new_cache(spec, capacity), []
        for start in range(0, 100, size):
            placement = placed(Pass(torch.empty(size), start, 0), spec.window)
            arguments = (
                spec,
                qkv[start : start + size].clone(),
                AttentionWeights(),
                rotations,
                cache,
                placement,
            )
            is_exact = kernels is EXACT
            results.append(
                EXACT.attend(*arguments)
                if is_exact
                else run(kernels, "attend", size, *arguments, length=start + size)
            )
        return torch.cat(results)

    in_ring = attend(kernels, 48, 25)
    assert torch.equal(in_ring, attend(kernels, 112, 50))
    torch.testing.assert_close(in_ring, attend(EXACT, 112, 100), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "spec", [DeltaNetSpec(2, 4, 16, 80, 4), DeltaNetSpec(2, 4, 32, 16, 2, tiled_heads=True)]
)
def test_the_delta_rule_settles_replays_and_branches(kernels, spec):
    decay = torch.stack([torch.tensor([0.01, 0.3, 2, 90]), 3 * torch.randn(4)])
    weights = DeltaWeights(torch.randn(spec.taps, spec.convolved), decay, torch.rand(spec.value_dim))
    ours, theirs = kernels.new_delta_cache(spec, 30), EXACT.new_delta_cache(spec, 30)
    tree = [ROOT, 0, 1, 0, ROOT, 3, 2, 5]
    for start, rows, bounds, parents in [
        (0, 20, (0, 0), None),
        (20, 14, (0, 15), None),
        (31, 8, (15, 28), tree),
    ]:
        projected = 2 * torch.randn(rows, spec.projected)
        placement = placed(Pass(projected, start, 0, parents), bounds=bounds)
        parts = projected.split([spec.convolved, 4, 4, spec.width], dim=1)
        in_panels = torch.cat([F.pad(part, (0, -part.shape[1] % 16)) for part in parts], dim=1)
        assert in_panels.shape[1] == logged_channels(spec) + spec.width
        actual = run(kernels, "delta_rule", rows, spec, in_panels, weights, ours, placement)
        expected = EXACT.delta_rule(spec, projected, weights, theirs, placement)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(ours.state, theirs.state, atol=1e-4, rtol=1e-3)
    assert ours.state.abs().max() > 0.1


@pytest.mark.parametrize("is_result", [False, True])
def test_a_block_drafters_convolution_equals_pytorchs(variant, is_result):
    spec = shape("llama", 40, 64, 64, 1, 2, 2, 32, 128)
    x, residual = torch.randn(2, 5, 64)
    base, offsets = torch.randn(2, 3, 64), torch.randn(5, 2 * 3 * 4)
    reference = TorchKernels(spec, torch.device("cpu"), torch.float32)
    expected = reference.convolve(x, base, offsets, 16, residual if is_result else None)
    kernels = NativeKernels(spec, pool_for(variant, 2))
    ours = run(kernels, "convolve", 5, x, base, offsets, 16, residual if is_result else None)
    torch.testing.assert_close(ours, expected)
