"""A mixture of experts on the native kernels, against PyTorch's on the same weights."""

import pytest
import torch

from draftlight_models.config.shapes import shape
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.variants import best_variant
from draftlight_models.kernels.pytorch import TorchKernels
from tests.support.cpu_kernels import pool_for, run
from tests.support.experts import HIDDEN, KINDS, random_experts, stored

SPEC = shape("llama", 40, HIDDEN, 64, 1, 2, 2, 32, 128)
REFERENCE = TorchKernels(SPEC, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("kind", "types"),
    [("plain", ("Q4_K", "IQ3_S", "IQ4_NL")), ("shared", None), ("apart", None), ("clamped", None)],
)
def test_a_row_gets_its_own_experts_with_the_same_bits_for_any_rows_and_threads(variant, kind, types):
    spec = KINDS[kind]
    weights = random_experts(spec, types)
    x, shared = torch.randn(2, 64, HIDDEN)
    gain = torch.rand(HIDDEN) + 0.5
    has_gate = spec.router_outputs > spec.count
    results = []
    for threads, sizes in [(1, [64]), (3, [1, 5, 58])]:
        kernels = NativeKernels(SPEC, pool_for(variant, threads))
        packed = stored(kernels, weights)
        pieces = [
            run(kernels, "experts", len(rows), spec, rows.clone(), gain, packed, more if has_gate else None)
            for rows, more in zip(x.split(sizes), (20 * shared).split(sizes), strict=True)
        ]
        results.append(torch.cat(pieces))
    assert torch.equal(*results)
    floats = stored(REFERENCE, weights, as_floats=True)
    expected = REFERENCE.experts(spec, x, gain, floats, 20 * shared if has_gate else None)
    assert ((results[0] - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05


def test_a_row_of_nan_spoils_no_other():
    spec = KINDS["plain"]
    kernels = NativeKernels(SPEC, pool_for(best_variant(), 2))
    packed = stored(kernels, random_experts(spec))
    x = torch.randn(9, HIDDEN)
    clean = run(kernels, "experts", 9, spec, x.clone(), torch.ones(HIDDEN), packed)
    x[0] = torch.nan
    assert torch.equal(run(kernels, "experts", 9, spec, x, torch.ones(HIDDEN), packed)[1:], clean[1:])
