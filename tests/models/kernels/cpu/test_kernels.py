"""Every native kernel, in every variant, against PyTorch. NEON is emulated where the CPU lacks it."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from draftlight_backend.running.selfcheck import check_native_kernels
from draftlight_models.config.spec import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu import build, variants
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.cpu.variants import best_variant, usable_variants
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.rope import rotation_table
from tests.models.kernels.cpu import native_reference as reference
from tests.support.emulated_arm import EmulatedPool

SPEC = ModelSpec(300, 96, 160, layers=1, heads=6, kv_heads=2, head_dim=32, max_context=128)
ROWS = [1, 2, 5, 7, 17, 64]


@pytest.fixture(params=build.VARIANT_FLAGS)
def variant(request):
    if request.param == "avx2" and "avx2" not in usable_variants():
        pytest.skip("this CPU has no AVX2")
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[8, 4], ids=["int8", "int4"])
def bits(request):
    return request.param


@pytest.fixture
def kernels(variant, bits):
    return NativeKernels(SPEC, pool_for(variant, 3), bits)


def pool_for(variant, threads):
    return Pool(variant, threads) if variant in usable_variants() else EmulatedPool(threads)


def linear(kernels, x, matrix, gain=None):
    if kernels.bits == 8:
        rounded = reference.rounded_weights(matrix)
    else:
        rounded = reference.unpacked_int4(kernels.store_matrix(matrix))[: len(matrix)]
    return reference.linear(x, rounded, gain, SPEC.norm_epsilon)


def run(kernels, operation, rows, *arguments, length=0):
    with kernels.recording() as program:
        out = getattr(kernels, operation)(*arguments)
    program.run(rows, length)
    return out[:rows].clone()


def assert_nearly_all_close(actual, expected):
    """A normed activation within rounding of a tie may round the other way, and move its row a little."""
    errors = (actual - expected).abs().amax(-1) / expected.abs().max()
    assert errors.max() < 5e-3
    assert (errors < 1e-5).float().mean() >= 0.9


def test_packing_and_embedding_give_the_rounded_weights(kernels):
    table = torch.randn(300, 96) * torch.logspace(-6, 3, 300)[:, None]  # scales from subnormal to large
    table[7] = 0
    packed = kernels.store_vocabulary(table.bfloat16())
    for tokens in torch.arange(300).split(64):
        rows = run(kernels, "embed", len(tokens), tokens, packed)
        assert torch.equal(rows, reference.rounded_weights(table.bfloat16())[tokens])


def test_int4_is_closer_than_rounding_to_nearest_and_the_same_in_every_variant(variant):
    matrix = torch.randn(320, 96) * torch.logspace(-3, 3, 320)[:, None]
    matrix[7] = 0
    packed, portable = (
        NativeKernels(SPEC, pool_for(v, 2), 4).store_matrix(matrix) for v in (variant, "portable")
    )
    groups = matrix.unflatten(-1, (-1, 32))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    nearest = ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales).flatten(-2)
    ours, plain = ((each - matrix).norm(dim=-1) for each in (reference.unpacked_int4(packed), nearest))
    assert ours[7] == 0 and (ours <= 1.01 * plain).all() and (ours / plain).nanmean() < 0.97
    assert torch.equal(packed, portable)


def test_a_whole_network_passes_the_self_check(variant, bits):
    assert 0 < check_native_kernels(pool_for(variant, 2), bits) < 0.1


@pytest.mark.parametrize("rows", ROWS)
def test_norm_linear(kernels, rows):
    x, gain, parts = torch.randn(rows, 96), torch.rand(96) + 0.5, [torch.randn(n, 96) for n in (288, 16, 21)]
    out = run(kernels, "norm_linear", rows, x, gain, kernels.store_matrix(*parts))
    expected = linear(kernels, x, torch.cat(parts), gain)
    assert_nearly_all_close(out[:, :325], expected)


@pytest.mark.parametrize("rows", ROWS)
def test_norm_gated(kernels, rows):
    x, gain, gate, up = torch.randn(rows, 96), torch.rand(96), 8 * torch.randn(160, 96), torch.randn(160, 96)
    out = run(kernels, "norm_gated", rows, x, gain, kernels.store_gated(gate, up))
    assert_nearly_all_close(out, F.silu(linear(kernels, x, gate, gain)) * linear(kernels, x, up, gain))


@pytest.mark.parametrize("rows", ROWS)
def test_add_linear(kernels, rows):
    residual, x, matrix = torch.randn(rows, 96), torch.randn(rows, 160) ** 3, torch.randn(96, 160)
    out = run(kernels, "add_linear", rows, residual.clone(), x, kernels.store_matrix(matrix))
    assert_nearly_all_close(out, residual + linear(kernels, x, matrix))


@pytest.mark.parametrize("density", [0, 0.1, 0.3, 0.6, 1])
def test_sixteen_bit_sums_survive_the_worst_inputs(kernels, density):
    """Every weight is at its limit, and one channel's signs match each row's."""
    signs = torch.cat([torch.ones(1, 64), -torch.ones(1, 64), torch.randn(62, 64).sign()])
    x = signs * (torch.rand(64, 64) < density) * (1 + torch.rand(64, 64) / 20)
    for matrix in (signs, -signs):
        out = run(kernels, "add_linear", 64, torch.zeros(64, 64), x, kernels.store_matrix(matrix))
        torch.testing.assert_close(out, linear(kernels, x, matrix), atol=0.05, rtol=0)


def attend_in_pieces(kernels, qkv, mask, sizes, bias=None, gains=None):
    cache, rotations, outputs, start = kernels.new_cache(112), rotation_table(SPEC, 400), [], 0
    for size in sizes:
        slots = torch.arange(start, start + size)
        arguments = (qkv[slots], bias, gains, rotations, cache, Placement(slots * 3, slots, mask[slots]))
        start += size
        native = isinstance(kernels, NativeKernels)
        outputs.append(
            run(kernels, "attend", size, *arguments, length=start) if native else kernels.attend(*arguments)
        )
    return torch.cat(outputs)


def attention_inputs():
    holes = (torch.rand(100, 112) < 0.8) | torch.eye(100, 112, dtype=torch.bool)
    return torch.randn(100, 10 * 32), holes.tril()


def test_attention_follows_positions_slots_and_mask(kernels):
    qkv, mask = attention_inputs()
    expected = attend_in_pieces(TorchKernels(SPEC, torch.device("cpu"), torch.float32), qkv, mask, [100])
    out = attend_in_pieces(kernels, qkv, mask, [1, 2, 3, 4, 5, 21, 64])
    torch.testing.assert_close(out, expected, atol=3e-3, rtol=0)  # the cache is float16


@pytest.mark.parametrize("window", [1, 23])
def test_biases_head_norms_and_a_sliding_window_in_any_pieces(variant, window):
    (qkv, mask), extras = attention_inputs(), (torch.randn(10 * 32), torch.rand(8, 32) + 0.5)
    mask, exact = mask.triu(1 - window), TorchKernels(SPEC, torch.device("cpu"), torch.float32)
    first, second = (
        attend_in_pieces(NativeKernels(SPEC, pool_for(variant, threads)), qkv, mask, sizes, *extras)
        for threads, sizes in [(1, [1, 38, 61]), (3, [54, 1, 1, 44])]
    )
    assert torch.equal(first, second)
    torch.testing.assert_close(first, attend_in_pieces(exact, qkv, mask, [100], *extras), atol=5e-3, rtol=0)


def test_lines_behind_a_sliding_window_are_not_read(variant):
    """A value that was read would get through the mask, since 0 times NaN is NaN."""
    kernels, slots = NativeKernels(SPEC, pool_for(variant, 2)), torch.arange(70, 73)
    cache, mask = kernels.new_cache(112), torch.ones(100, 112, dtype=torch.bool).tril().triu(-20)
    cache.values.view(-1, 112, 16)[:, :48] = torch.nan
    inputs = (torch.randn(3, 10 * 32), None, None, rotation_table(SPEC, 112), cache)
    assert (
        run(kernels, "attend", 3, *inputs, Placement(slots, slots, mask[slots]), length=73).isfinite().all()
    )


def test_results_depend_on_neither_rows_nor_threads(variant, bits):
    qkv, mask = attention_inputs()
    x, gain, matrix = torch.randn(20, 96), torch.rand(96), torch.randn(2000, 96)
    results, cases = [], list(itertools.product([1, 2, 5], [1, 4, 20]))
    for threads, size in cases if variant in usable_variants() else cases[::4]:
        kernels = NativeKernels(SPEC, pool_for(variant, threads), bits)
        packed = kernels.store_matrix(matrix)
        product = torch.cat([run(kernels, "norm_linear", size, rows, gain, packed) for rows in x.split(size)])
        results.append((product, attend_in_pieces(kernels, qkv, mask, [size] * (100 // size))))
    for product, attended in results[1:]:
        assert torch.equal(product, results[0][0]) and torch.equal(attended, results[0][1])


@pytest.mark.parametrize("streams", [1, 3, 8])
@pytest.mark.parametrize("size", [8, 4096, 1_000_001])
def test_the_bandwidth_probe_touches_every_cache_line_once(streams, size):
    data, sums = torch.randint(256, [size], dtype=torch.uint8), torch.zeros(3, 8, dtype=torch.int64)
    program = Pool(best_variant(), 3).new_program()
    program.add("read_memory", sums, data, size, streams)
    program.run(1)
    assert sums.sum() == data[::64].sum()


def test_a_call_with_too_many_arguments_is_refused():
    with pytest.raises(ValueError, match="at most 16 arguments, not 17"):
        Pool(best_variant(), 1).new_program().add("matmul", *range(17))


def test_an_unknown_variant_is_refused(monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_KERNELS", "sse9")
    with pytest.raises(DraftlightError, match="sse9"):
        best_variant()


@pytest.mark.parametrize(("has_dot_product", "expected"), [(True, "neon"), (False, "portable")])
def test_an_arm_cpu_gets_neon_only_if_it_has_the_instructions(monkeypatch, has_dot_product, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(variants.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(variants, "_has_arm_dot_product", lambda: has_dot_product)
    assert best_variant() == expected
