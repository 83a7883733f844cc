"""Every native kernel, in every variant, against PyTorch."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.running.selfcheck.probes import check_against_float32
from draftlight_models.config import shapes
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu import variants
from draftlight_models.kernels.cpu.formats import network_matrix_bytes
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.cpu.variants import best_variant, usable_variants
from draftlight_models.kernels.interface import AttentionWeights
from draftlight_models.kernels.kv_cache import Placement
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.rope import rotation_table
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.random import RandomWeights
from tests.models.kernels.cpu import native_reference as reference
from tests.support.cpu_kernels import assert_nearly_all_close, pool_for, run

SPEC = shapes.shape("llama", 300, 96, 160, 1, 6, 2, 32, 128)
(MIXER,) = SPEC.mixers
ROWS = [1, 2, 7, 64]


@pytest.fixture(params=[8, 4], ids=["int8", "int4"])
def bits(request):
    return request.param


@pytest.fixture
def kernels(variant, bits):
    return NativeKernels(SPEC, pool_for(variant, 3), bits)


def linear(variant, x, packed, gain=None):
    return reference.linear(x, reference.unpacked(packed), variant, gain, SPEC.norm_epsilon)


def test_packing_and_embedding_give_the_rounded_weights(variant):
    kernels = NativeKernels(SPEC, pool_for(variant, 3), bits=4)
    table = torch.randn(300, 96) * torch.logspace(-6, 3, 300)[:, None]  # scales from subnormal to large
    table[7] = 0
    packed = kernels.store_vocabulary(table.bfloat16())
    for tokens in torch.arange(300).split(64):
        rows = run(kernels, "embed", len(tokens), tokens, packed)
        assert torch.equal(rows, reference.rounded_weights(table.bfloat16())[tokens])
    assert torch.equal(reference.unpacked(packed)[:300], reference.rounded_weights(table.bfloat16()))


@pytest.mark.parametrize(("bits", "lowest"), [(4, -8), (5, -16)], ids=["4 bits", "5 bits"])
def test_searched_scales_are_closer_than_plain_ones_and_the_same_in_every_variant(variant, bits, lowest):
    matrix = torch.randn(320, 96) * torch.logspace(-3, 3, 320)[:, None]
    matrix[7] = 0
    packed, portable = (
        NativeKernels(SPEC, pool_for(v, 2), bits).store_matrix(matrix) for v in (variant, "portable")
    )
    groups = matrix.unflatten(-1, (-1, 32))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / lowest
    nearest = ((groups / scales).nan_to_num().round().clamp(lowest, -lowest - 1) * scales).flatten(-2)
    ours, plain = ((each - matrix).norm(dim=-1) for each in (reference.unpacked(packed), nearest))
    assert ours[7] == 0 and (ours <= 1.01 * plain).all() and 0.85 < (ours / plain).nanmean() < 0.97
    assert torch.equal(packed[0].panels, portable[0].panels)


@pytest.mark.parametrize("tied", [False, True])
def test_int4_gives_values_and_the_down_projection_more_bits_and_the_count_of_bytes_knows(bits, tied):
    spec = replace(SPEC, tied_head=tied)
    kernels = NativeKernels(spec, pool_for(best_variant(), 1), bits)
    network = load_transformer(RandomWeights(torch.device("cpu")), spec, kernels)
    (layer,) = network.layers
    matrices = [layer.mixer_in, layer.mixer_out, *layer.feed_forward, network.embedding]
    formats = " ".join("+".join(segment.format for segment in matrix) for matrix in matrices)
    assert formats == {4: "Q4_0+Q8_0 Q4_0 Q4_0+Q4_0 Q5_0 Q8_0", 8: "Q8_0 Q8_0 Q8_0+Q8_0 Q8_0 Q8_0"}[bits]
    matrices += [] if tied else [network.head]
    assert sum(each.panels.nbytes for matrix in matrices for each in matrix) == network_matrix_bytes(
        spec, bits
    )


def test_a_whole_network_passes_the_self_check(variant, bits):
    backend = NativeBackend(2)
    backend.pool = pool_for(variant, 2)
    assert 0 < check_against_float32(backend, f"int{bits}") < 0.1


@pytest.mark.parametrize("rows", ROWS)
def test_norm_linear(kernels, variant, rows):
    x, gain, parts = torch.randn(rows, 96), torch.rand(96) + 0.5, [torch.randn(n, 96) for n in (288, 16, 21)]
    packed = kernels.store_matrix(*parts)
    assert_nearly_all_close(
        run(kernels, "norm_linear", rows, x, gain, packed), linear(variant, x, packed, gain)
    )
    assert (reference.unpacked(packed)[:325] - torch.cat(parts)).abs().max() < 0.5


@pytest.mark.parametrize("rows", ROWS)
def test_norm_gated(kernels, variant, rows):
    x, gain, gate, up = torch.randn(rows, 96), torch.rand(96), 8 * torch.randn(160, 96), torch.randn(160, 96)
    out = run(kernels, "norm_gated", rows, x, gain, kernels.store_gated(gate, up))
    gated, plain = (linear(variant, x, kernels.store_matrix(matrix), gain) for matrix in (gate, up))
    assert_nearly_all_close(out, F.silu(gated) * plain)


@pytest.mark.parametrize("rows", ROWS)
def test_add_linear(kernels, variant, rows):
    residual, x = torch.randn(rows, 96), torch.randn(rows, 160) ** 3
    packed = kernels.store_matrix(torch.randn(96, 160))
    out = run(kernels, "add_linear", rows, residual.clone(), x, packed)
    assert_nearly_all_close(out, residual + linear(variant, x, packed))


@pytest.mark.parametrize("density", [0, 0.1, 0.3, 0.6, 1])
def test_integer_sums_survive_the_worst_inputs(kernels, variant, density):
    """Every weight is at its limit, and one channel's signs match each row's."""
    signs = torch.cat([torch.ones(1, 64), -torch.ones(1, 64), torch.randn(62, 64).sign()])
    x = signs * (torch.rand(64, 64) < density) * (1 + torch.rand(64, 64) / 20)
    packed = kernels.store_matrix(torch.cat([signs, -signs]))
    out = run(kernels, "add_linear", 64, torch.zeros(64, 128), x, packed)
    torch.testing.assert_close(out, linear(variant, x, packed), atol=0.05, rtol=0)


def attend_in_pieces(kernels, qkv, mask, sizes, bias=None, gains=None):
    cache, rotations, outputs, start = kernels.new_cache(MIXER, 112), rotation_table(MIXER.rope, 400), [], 0
    for size in sizes:
        slots = torch.arange(start, start + size)
        arguments = (
            MIXER,
            qkv[slots],
            AttentionWeights(bias, gains),
            rotations,
            cache,
            Placement(slots * 3, slots, mask[slots]),
        )
        start += size
        native = isinstance(kernels, NativeKernels)
        outputs.append(
            run(kernels, "attend", size, *arguments, length=start) if native else kernels.attend(*arguments)
        )
    return torch.cat(outputs)


def attention_inputs():
    holes = (torch.rand(100, 112) < 0.8) | torch.eye(100, 112, dtype=torch.bool)
    return torch.randn(100, 10 * 32), holes.tril()


def test_attention_follows_positions_slots_and_mask(variant):
    kernels = NativeKernels(SPEC, pool_for(variant, 3))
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
    cache, mask = kernels.new_cache(MIXER, 112), torch.ones(100, 112, dtype=torch.bool).tril().triu(-20)
    cache.values.view(-1, 112, 16)[:, :48] = torch.nan
    inputs = (MIXER, torch.randn(3, 10 * 32), AttentionWeights(), rotation_table(MIXER.rope, 112), cache)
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
    with pytest.raises(ValueError, match="at most 25 arguments, not 26"):
        Pool(best_variant(), 1).new_program().add("matmul", *range(26))


def test_an_unknown_variant_is_refused(monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_KERNELS", "sse9")
    with pytest.raises(DraftlightError, match="sse9"):
        best_variant()


@pytest.mark.parametrize(("has_dot_product", "expected"), [(True, "neon"), (False, "portable")])
def test_an_arm_cpu_gets_neon_only_if_it_has_the_instructions(monkeypatch, has_dot_product, expected):
    monkeypatch.setattr(variants.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(variants, "_has_arm_dot_product", lambda: has_dot_product)
    assert best_variant() == expected


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (
            "avx2 fma3 f16c avx_vnni avx512_f avx512_bw avx512_vl avx512_vnni",
            "avx512vnni avxvnni avx512 avx2 portable",
        ),
        ("avx2 fma3 f16c avx512_f avx512_bw avx512_vl avx512_vnni", "avx512vnni avx512 avx2 portable"),
        ("avx2 fma3 f16c avx512_f avx512_bw avx512_vl", "avx512 avx2 portable"),
        ("avx2 fma3 f16c avx_vnni", "avxvnni avx2 portable"),
        ("avx2 f16c avx_vnni", "portable"),
    ],
)
def test_an_x86_cpu_gets_the_variants_whose_features_it_has(monkeypatch, features, expected):
    monkeypatch.setattr(variants.platform, "machine", lambda: "AMD64")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    assert usable_variants() == expected.split()


@pytest.mark.skipif("avx2" not in usable_variants(), reason="needs an x86 CPU")
def test_pytorch_knows_every_feature_by_our_name():
    assert set(itertools.chain(*variants.X86_FEATURES.values())) <= set(torch.cpu.get_capabilities())
