"""Every native kernel, in every variant this CPU runs, against PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from draftlight_models.cache import Placement
from draftlight_models.config import ModelSpec
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels import build
from draftlight_models.kernels.native import NativeKernels
from draftlight_models.kernels.pool import Pool, best_variant
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.rope import rotation_table
from tests.models import int8_reference as reference

SPEC = ModelSpec(300, 96, 160, layers=1, heads=6, kv_heads=2, head_dim=32, max_context=128)
ROWS = [1, 2, 5, 7, 17, 64]


@pytest.fixture(params=["avx2", "portable"])
def variant(request):
    if request.param == "avx2" and best_variant() != "avx2":
        pytest.skip("this CPU has no AVX2")
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def kernels(variant):
    return NativeKernels(SPEC, Pool(variant, 3))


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
    packed = kernels.store_matrix(table.bfloat16())
    for tokens in torch.arange(300).split(64):
        rows = run(kernels, "embed", len(tokens), tokens, packed)
        assert torch.equal(rows, reference.rounded_weights(table.bfloat16())[tokens])


@pytest.mark.parametrize("rows", ROWS)
def test_norm_linear(kernels, rows):
    x, gain, parts = torch.randn(rows, 96), torch.rand(96) + 0.5, [torch.randn(n, 96) for n in (288, 16, 21)]
    out = run(kernels, "norm_linear", rows, x, gain, kernels.store_matrix(*parts))
    expected = reference.linear(reference.rms_norm(x, gain, SPEC.norm_epsilon), torch.cat(parts))
    assert_nearly_all_close(out[:, :325], expected)


@pytest.mark.parametrize("rows", ROWS)
def test_norm_gated(kernels, rows):
    x, gain, gate, up = torch.randn(rows, 96), torch.rand(96), 8 * torch.randn(160, 96), torch.randn(160, 96)
    out = run(kernels, "norm_gated", rows, x, gain, kernels.store_gated(gate, up))
    normed = reference.rms_norm(x, gain, SPEC.norm_epsilon)
    assert_nearly_all_close(out, F.silu(reference.linear(normed, gate)) * reference.linear(normed, up))


@pytest.mark.parametrize("rows", ROWS)
def test_add_linear(kernels, rows):
    residual, x, matrix = torch.randn(rows, 96), torch.randn(rows, 160) ** 3, torch.randn(96, 160)
    out = run(kernels, "add_linear", rows, residual.clone(), x, kernels.store_matrix(matrix))
    assert_nearly_all_close(out, residual + reference.linear(x, matrix))


@pytest.mark.parametrize("density", [0, 0.1, 0.3, 0.6, 1])
def test_sixteen_bit_sums_survive_the_worst_inputs(kernels, density):
    """Every weight is at its limit, and one channel's signs match each row's."""
    signs = torch.cat([torch.ones(1, 64), -torch.ones(1, 64), torch.randn(62, 64).sign()])
    x = signs * (torch.rand(64, 64) < density) * (1 + torch.rand(64, 64) / 20)
    for matrix in (signs, -signs):
        out = run(kernels, "add_linear", 64, torch.zeros(64, 64), x, kernels.store_matrix(matrix))
        torch.testing.assert_close(out, reference.linear(x, matrix), atol=0.05, rtol=0)


def attend_in_pieces(kernels, qkv, mask, sizes):
    cache, rotations, outputs, start = kernels.new_cache(112), rotation_table(SPEC, 400), [], 0
    for size in sizes:
        slots = torch.arange(start, start + size)
        arguments = (qkv[slots], rotations, cache, Placement(slots * 3, slots, mask[slots]))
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


def test_results_depend_on_neither_rows_nor_threads(variant):
    qkv, mask = attention_inputs()
    x, gain, matrix = torch.randn(20, 96), torch.rand(96), torch.randn(2000, 96)
    results = []
    for threads, size in itertools.product([1, 2, 5], [1, 4, 20]):
        kernels = NativeKernels(SPEC, Pool(variant, threads))
        packed = kernels.store_matrix(matrix)
        linear = torch.cat([run(kernels, "norm_linear", size, rows, gain, packed) for rows in x.split(size)])
        results.append((linear, attend_in_pieces(kernels, qkv, mask, [size] * (100 // size))))
    for linear, attended in results[1:]:
        assert torch.equal(linear, results[0][0]) and torch.equal(attended, results[0][1])


def test_a_broken_compiler_gives_way_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    library = build.build_library("portable")
    assert [path.name for path in library.parent.iterdir()] == [library.name]
    monkeypatch.setattr(build, "compilers", list)
    assert build.build_library("portable") == library


def test_an_unknown_variant_is_refused(monkeypatch):
    monkeypatch.setenv("DRAFTLIGHT_KERNELS", "sse9")
    with pytest.raises(DraftlightError, match="sse9"):
        best_variant()
