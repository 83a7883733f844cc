"""Attention over an int8 cache, in every variant of the native kernels, against PyTorch."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from draftlight_backend.steps.interface import ROOT, Pass
from draftlight_models.config.layers import AttentionSpec
from draftlight_models.config.shapes import shape
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.interface import AttentionWeights
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.kernels.pytorch import TorchKernels
from tests.support.cpu_kernels import pool_for, run

SPEC = shape("llama", 300, 96, 160, 1, 6, 2, 32, 128)
EXACT = TorchKernels(SPEC, torch.device("cpu"), torch.float32)
MIXER = AttentionSpec(4, 2, 48, None)


def attend(kernels, spec, qkv, cache, start, parents=None, sinks=None):
    forward, end = Pass(qkv, start, 0, parents), start + len(qkv)
    mask = torch.from_numpy(forward.attention_mask(spec.window))
    mask = mask if kernels is EXACT else F.pad(mask, (0, -end % 16))
    placement = Placement(torch.tensor(forward.positions), torch.arange(start, end), mask)
    arguments = (spec, qkv.clone(), AttentionWeights(sinks=sinks), None, cache, placement)
    return (
        EXACT.attend(*arguments)
        if kernels is EXACT
        else run(kernels, "attend", len(qkv), *arguments, length=end)
    )


def in_pieces(kernels, spec, qkv, size, cache, sinks=None):
    starts = range(0, len(qkv), size)
    return torch.cat([attend(kernels, spec, qkv[at : at + size], cache, at, sinks=sinks) for at in starts])


@pytest.mark.parametrize("window", [None, 70])
def test_it_follows_pytorch_with_the_same_bits_for_any_rows_threads_and_ring(variant, window):
    spec = AttentionSpec(4, 2, 48, None, window=window, sinks=True)
    qkv, sinks = torch.randn(130, spec.projected), torch.randn(4)
    qkv[5] = 0
    first, second = (
        in_pieces(kernels, spec, qkv, size, kernels.new_cache(spec, slots, True), sinks)
        for threads, size, slots in [(1, 64, 130), (3, 7, 80 if window else 200)]
        for kernels in [NativeKernels(SPEC, pool_for(variant, threads))]
    )
    rounded, exact = (
        in_pieces(EXACT, spec, qkv, 130, EXACT.new_cache(spec, 130, int8), sinks) for int8 in (True, False)
    )
    assert torch.equal(first, second)
    assert (first - rounded).abs().max() < 2e-3 < (rounded - exact).abs().max() < 0.04


@pytest.mark.parametrize("start", [100, 507])
def test_a_trees_winning_path_has_the_bits_of_plain_decoding_and_so_has_what_follows(variant, start):
    kernels = NativeKernels(SPEC, pool_for(variant, 2))
    prompt, tree, after = torch.randn(start + 32 + 1, MIXER.projected).split([start, 32, 1])
    path = [0, 3, 4, 30, 31]
    parents = [ROOT] * 32
    for parent, row in pairwise(path):
        parents[row] = parent
    plain, branched = (kernels.new_cache(MIXER, 560, True) for _ in range(2))
    in_pieces(kernels, MIXER, prompt, 64, plain)
    for own, other in zip(branched, plain, strict=True):
        own.copy_(other)

    expected = attend(kernels, MIXER, torch.cat([tree[path], after]), plain, start)
    scored = attend(kernels, MIXER, tree, branched, start, parents)[path]
    kernels.move_slots([branched], start + torch.tensor([path, range(len(path))]))
    assert torch.equal(
        torch.cat([scored, attend(kernels, MIXER, after, branched, start + len(path))]), expected
    )


@pytest.mark.parametrize(("lead", "share"), [(0, 1.0), (12, 0.0122)], ids=["no overflow", "no lost tail"])
def test_two_thousand_equal_slots_count_in_full(variant, lead, share):
    """The first slot has no value, and leads the others' scores by so much that each rounds to nothing."""
    kernels, spec = NativeKernels(SPEC, pool_for(variant, 2)), AttentionSpec(1, 1, 16, None, score_scale=1)
    cache = kernels.new_cache(spec, 2032, True)
    cache.values.fill_(127)
    cache.scales.fill_(1 / 127)
    first, last = torch.zeros(2, 1, 48)
    first[0, 16], last[0, 0], last[0, 32:] = lead, 1, 1
    attend(kernels, spec, first, cache, 0)
    torch.testing.assert_close(
        attend(kernels, spec, last, cache, 2016), torch.full((1, 16), share), rtol=0.03, atol=0
    )
