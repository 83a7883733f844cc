"""GGUF blocks on the native kernels, against the gguf package's own reading of them."""

import pytest
import torch
import torch.nn.functional as F

from draftlight_models.config.block_types import BLOCK_TYPES, HELD_EXACTLY_BY
from draftlight_models.config.shapes import shape
from draftlight_models.kernels.blocks import BlockMatrix
from draftlight_models.kernels.cpu.formats import packed_bytes
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.variants import best_variant
from tests.models.kernels.cpu import native_reference as reference
from tests.support.blocks import FILE_KINDS, LAYOUTS, loadable, random_blocks
from tests.support.cpu_kernels import assert_nearly_all_close, pool_for, run

WIDTH = 512
SPEC = shape("llama", 40, WIDTH, 64, 1, 2, 2, 32, 128)


@pytest.mark.parametrize("name", FILE_KINDS)
def test_every_weight_is_the_files_own_in_about_the_files_bytes(variant, name):
    kernels = NativeKernels(SPEC, pool_for(variant, 2))
    matrix = random_blocks(name, 40)
    packed = kernels.store_vocabulary(matrix)
    assert torch.equal(run(kernels, "embed", 40, torch.arange(40), packed), matrix.widen())
    assert packed[0].panels.nbytes == packed_bytes(40, WIDTH, name) <= 1.1 * 48 * matrix.blocks.shape[1]
    assert kernels.weights_are_finite


@pytest.mark.parametrize("name", HELD_EXACTLY_BY)
def test_a_rarer_type_keeps_its_values_in_under_four_bits(name):
    kernels = NativeKernels(SPEC, pool_for(best_variant(), 2))
    matrix = random_blocks(name, 48)
    matrix.blocks[7] = 0
    packed = kernels.store_vocabulary(loadable(matrix))
    assert torch.equal(run(kernels, "embed", 48, torch.arange(48), packed), matrix.widen())
    assert 8 * packed[0].panels.nbytes < 3.6 * 48 * WIDTH


def test_a_stack_of_all_types_multiplies_with_the_same_bits_for_any_rows_and_threads(variant):
    parts = [
        *(random_blocks(name, 16 * (3 + index)) for index, name in enumerate(LAYOUTS)),
        random_blocks("Q6_K", 5),
    ]
    weights = torch.cat([part.widen() for part in parts])
    x = torch.randn(21, WIDTH) ** 3
    gain = torch.rand(WIDTH) + 0.5
    results = []
    for threads, sizes in [(1, [21]), (3, [1, 2, 3, 4, 11])]:
        kernels = NativeKernels(SPEC, pool_for(variant, threads))
        packed = kernels.store_matrix(*map(loadable, parts))
        pieces = [run(kernels, "norm_linear", len(rows), rows, gain, packed) for rows in x.split(sizes)]
        results.append(torch.cat(pieces)[:, : len(weights)])
    assert torch.equal(*results)
    expected = reference.linear(x, weights, variant, gain, SPEC.norm_epsilon)
    sizes = [len(part) for part in parts]
    for actual_part, expected_part in zip(results[0].split(sizes, 1), expected.split(sizes, 1), strict=True):
        assert_nearly_all_close(actual_part, expected_part)


def test_a_gate_of_blocks_goes_with_an_up_of_floats(variant):
    kernels = NativeKernels(SPEC, pool_for(variant, 2))
    gate = random_blocks("Q4_K", 64)
    up = torch.randn(64, WIDTH)
    x = torch.randn(10, WIDTH)
    gain = torch.rand(WIDTH)
    out = run(kernels, "norm_gated", 10, x, gain, kernels.store_gated(gate, up))
    gated, plain = (
        reference.linear(x, weights, variant, gain, SPEC.norm_epsilon)
        for weights in (gate.widen(), reference.rounded_weights(up))
    )
    assert_nearly_all_close(out, F.silu(gated) * plain)


def test_the_most_extreme_levels_overflow_no_sum(variant):
    """A file may hold the level -128, which packing from floats never gives."""
    kernels = NativeKernels(SPEC, pool_for(variant, 2))
    parts = [random_blocks(name, 16, byte) for name in FILE_KINDS for byte in (0x00, 0x7F, 0x80, 0xFF)]
    weights = torch.cat([part.widen() for part in parts])
    # Magnitudes that round up all at once give the largest sums.
    x = (1 + torch.rand(64, WIDTH) / 50) * torch.tensor([1, -1]).repeat(32)[:, None]
    x[32:] *= torch.rand(32, WIDTH) < torch.rand(32, 1)
    out = run(kernels, "add_linear", 64, torch.zeros(64, len(weights)), x, kernels.store_matrix(*parts))
    torch.testing.assert_close(out, reference.linear(x, weights, variant), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", FILE_KINDS)
def test_a_scale_that_is_no_number_is_noticed(name):
    kernels = NativeKernels(SPEC, pool_for(best_variant(), 2))
    matrix = random_blocks(name, 40)
    kind = BLOCK_TYPES[name]
    matrix.blocks[39, kind.scale_at + 2 * kind.has_minimum :][:2] = 255
    kernels.store_matrix(matrix)
    assert not kernels.weights_are_finite


def test_rows_of_the_wrong_length_are_refused():
    matrix = BlockMatrix("Q4_K", random_blocks("Q4_K", 16).blocks, 2 * WIDTH)
    with pytest.raises(ValueError, match="288 bytes are not 1024 Q4_K weights"):
        NativeKernels(SPEC, pool_for(best_variant(), 1)).store_matrix(matrix)
