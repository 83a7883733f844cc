"""Each Triton kernel gives its PyTorch reference's values, on a card or else on the emulated one."""

import random
from dataclasses import replace

import pytest
import torch

from draftlight_backend.steps.interface import ROOT, Pass
from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec
from draftlight_models.config.rope_scaling import RopeSpec
from draftlight_models.config.shapes import shape
from draftlight_models.kernels.gpu import formats
from draftlight_models.kernels.gpu.quantised import Formats
from draftlight_models.kernels.gpu.tiles import TILES
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights
from draftlight_models.kernels.kv_cache import Backlog, LayerCache, MaskSpec
from draftlight_models.network.rope import rotation_table
from tests.support.card.driver import HAS_CARD

pytestmark = pytest.mark.usefixtures("card")

DEVICE = torch.device("cuda" if HAS_CARD else "cpu")
HALF = torch.float16 if HAS_CARD and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
LIMITS = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
SPEC = shape("llama", 100, 64, 128, 1, 2, 1, 32, 4096)
# Cards from sm_80 on have the first kind of arithmetic, and older ones the second.
WAYS = [(HALF, True), (torch.float16, False), (torch.float32, False)]


def kernels_for(spec=SPEC, dtype=HALF, tensor_cores=True, form=None):
    from draftlight_models.kernels.gpu.triton.kernels import TritonKernels

    return TritonKernels(spec, DEVICE, dtype, Formats(form, form), tensor_cores, multiprocessors=28)


def noise(*sizes, dtype):
    return torch.randn(sizes).to(DEVICE, dtype)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= LIMITS[actual.dtype] * expected.abs().max() / 3


@pytest.mark.parametrize(("dtype", "tensor_cores"), WAYS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 100, 704), (5, 64, 64), (17, 70, 576), (33, 1, 128), (129, 130, 192)]
)
def test_quantised_matmul(monkeypatch, dtype, tensor_cores, bits, rows, outputs, inputs):
    monkeypatch.setattr(formats, "CHUNK_VALUES", 128 * 192)  # so that a prompt dequantises in two parts
    kernels = kernels_for(dtype=dtype, tensor_cores=tensor_cores, form=TILES[bits])
    matrix = kernels.store_matrix(torch.randn(outputs, inputs) * torch.rand(outputs, 1) + 0.1)
    x = noise(rows, inputs, dtype=dtype)
    residual = 10 * noise(rows, outputs, dtype=dtype)
    expected = matrix.linear(x)
    assert_close(kernels.linear(x, matrix), expected)
    # This second launch also shows that the first left its counters at zero.
    assert_close(kernels.add_linear(residual.clone(), x, matrix), residual + expected)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(("rows", "hidden", "intermediate"), [(1, 64, 128), (3, 577, 1031)])
@pytest.mark.parametrize("gelu", [False, True])
def test_norm_and_gate(dtype, rows, hidden, intermediate, gelu):
    kernels = kernels_for(replace(SPEC, gelu=gelu), dtype)
    x = 300 * noise(rows, hidden, dtype=dtype)  # its square overflows float16
    gain = noise(hidden, dtype=dtype)
    matrix = kernels.store_matrix(torch.randn(2 * intermediate, hidden) / hidden**0.5)
    assert_close(kernels.norm_gated(x, gain, matrix), kernels.reference().norm_gated(x, gain, matrix))


@pytest.mark.parametrize(("dtype", "tensor_cores"), WAYS[::2])
@pytest.mark.parametrize(
    ("spec", "start", "rows", "is_tree"),
    [
        (AttentionSpec(2, 1, 128, RopeSpec(128)), 0, 1, False),
        (AttentionSpec(3, 1, 64, RopeSpec(16), gated=True), 333, 1, False),
        (AttentionSpec(2, 2, 80, RopeSpec(80), value_norm=True, score_scale=0.2), 131, 7, True),
        (AttentionSpec(3, 1, 32, None), 70, 32, True),
        (AttentionSpec(2, 1, 32, RopeSpec(32), window=5, gated=True), 97, 13, True),
        (AttentionSpec(2, 1, 32, RopeSpec(32), window=150), 301, 3, False),
        (AttentionSpec(1, 1, 48, RopeSpec(48), window=20), 9, 45, False),
        (AttentionSpec(2, 1, 512, RopeSpec(512), kv_source=1), 37, 3, False),
    ],
)
def test_attention(dtype, tensor_cores, spec, start, rows, is_tree):
    kernels = kernels_for(SPEC, dtype, tensor_cores)
    qkv = noise(rows, spec.projected, dtype=dtype)
    bias = noise(qkv.shape[1], dtype=dtype) if is_tree and not spec.gated else None
    gains = 1 + noise(spec.heads + spec.own_kv_heads, spec.head_dim, dtype=dtype) / 4 if start % 2 else None
    rotations = spec.rope and kernels.store_vector(rotation_table(spec.rope, 400))
    window = spec.window
    ring = window and window + rows + 3
    chance = random.Random(0)
    parents = [chance.randrange(max(row - 3, ROOT), row) for row in range(rows)] if is_tree else None
    layout = torch.tensor(Pass(torch.empty(rows), start, 0, parents).layout(rows, window), device=DEVICE)

    results = []
    for each in (kernels, kernels.reference()):
        torch.manual_seed(1)
        cache = each.new_cache(spec, ring or 400)
        for tensor in cache.slotted():
            tensor.normal_()
            if not ring:
                tensor[:, start + rows * bool(spec.kv_source) :] = torch.nan  # no empty slot may be read
        placement = each.place(layout, start + rows, MaskSpec(window, ring))
        attended = each.attend(spec, qkv.clone(), AttentionWeights(bias, gains), rotations, cache, placement)
        results.append([attended, *(tensor[:, : start + rows] for tensor in cache.slotted())])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("dtype", "tensor_cores"), WAYS)
@pytest.mark.parametrize("window", [None, 30])
def test_an_int8_cache_is_written_and_read(dtype, tensor_cores, window):
    """The values are so small that float16 would lose their scales."""
    kernels = kernels_for(SPEC, dtype, tensor_cores)
    spec = AttentionSpec(4, 2, 48, None, window=window)
    qkv = noise(75, spec.projected, dtype=dtype)
    qkv[:, -96:] /= 1000
    ring = window and 72

    def attend(kernels):
        cache, results = kernels.new_cache(spec, ring or 80, int8=True), []
        for start, end, parents in [(0, 40, None), (40, 70, None), (70, 75, [ROOT, 0, 0, ROOT, 2])]:
            forward = Pass(qkv[start:end], start, 0, parents)
            layout = torch.tensor(forward.layout(end - start, window), device=DEVICE)
            placement = kernels.place(layout, end, MaskSpec(window, ring))
            results += kernels.attend(
                spec, qkv[start:end].clone(), AttentionWeights(), None, cache, placement
            )
        return torch.stack(results), *cache

    (actual, *ours, our_scales), (expected, *theirs, their_scales) = map(
        attend, (kernels, kernels.reference())
    )
    assert_close(actual, expected)
    torch.testing.assert_close(our_scales, their_scales, rtol=1e-5, atol=0)
    for levels, other in zip(ours, theirs, strict=True):
        assert (levels - other).abs().max() <= 1 and (levels != other).float().mean() < 0.01  # ties


@pytest.mark.parametrize(("rows", "window"), [(16, None), (7, 12), (40, None)])
def test_a_block_drafters_rows_also_see_the_later_ones(rows, window):
    kernels, spec = kernels_for(), AttentionSpec(4, 1, 32, None)
    qkv = noise(rows, spec.projected, dtype=HALF)
    layout = torch.tensor(Pass(qkv, 5).layout(rows, window), device=DEVICE)

    def attend(kernels, causal):
        placement = kernels.place(layout, 5 + rows, MaskSpec(window, causal=causal))
        return kernels.attend(
            spec, qkv.clone(), AttentionWeights(), None, kernels.new_cache(spec, 64), placement
        )

    assert_close(attend(kernels, False), attend(kernels.reference(), False))
    with pytest.raises(AssertionError):
        assert_close(attend(kernels, True), attend(kernels.reference(), False))


def test_one_launch_moves_a_winning_path_in_every_cache_of_a_shape_and_round_a_ring(card):
    kernels, spec = kernels_for(), AttentionSpec(2, 2, 160, None)
    caches = [kernels.new_cache(spec, 40) for _ in range(3)]
    expected = [LayerCache(*(tensor.normal_().clone() for tensor in cache.slotted())) for cache in caches]
    moves = 77 + torch.tensor([[0, 2, 3, 9, *range(4, 32)], range(32)], device=DEVICE)
    kernels.move_slots(caches, moves)
    kernels.reference().move_slots(expected, moves)
    torch.testing.assert_close(caches, expected, rtol=0, atol=0)
    assert HAS_CARD or len(card.launches) == 1


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(
    "spec", [DeltaNetSpec(1, 2, 24, 20, 4), DeltaNetSpec(2, 4, 8, 8, 2, tiled_heads=True)]
)
def test_the_delta_rule_settles_replays_and_branches(dtype, spec):
    kernels = kernels_for(dtype=dtype)
    heads = spec.value_heads
    decay = torch.stack([torch.logspace(-2, 1, heads), torch.randn(heads)])
    weights = DeltaWeights(
        *map(
            kernels.store_vector, (torch.randn(spec.taps, spec.convolved), decay, torch.rand(spec.value_dim))
        )
    )
    caches = {each: each.new_delta_cache(spec, 12) for each in (kernels, kernels.reference())}
    for start, rows, bounds, parents in [
        (0, 7, (0, 0), None),
        (7, 6, (0, 5), [ROOT, 0, 0, ROOT, 2, 1]),
        (9, 1, (5, 9), None),
    ]:
        projected = noise(rows, spec.projected, dtype=dtype)
        layout = torch.tensor(Pass(projected, start, 0, parents).layout(rows, None), device=DEVICE)
        backlog = Backlog(torch.tensor(bounds, device=DEVICE), 6, 3)  # the limits are loose, as a graph's are
        results = [
            (
                each.delta_rule(spec, projected, weights, cache, each.place(layout, 16, MaskSpec(), backlog)),
                *cache,
            )
            for each, cache in caches.items()
        ]
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)


@pytest.mark.skipif(HAS_CARD, reason="only the emulated card counts its loads")
def test_sixteen_rows_load_each_weight_and_each_filled_key_once(card):
    """The counts of bytes at full size assume this."""
    spec = AttentionSpec(4, 1, 32, None)
    kernels = kernels_for(form=TILES[4])
    matrix = kernels.store_matrix(torch.randn(192, 512))
    cache = kernels.new_cache(spec, 1000)
    qkv = kernels.linear(noise(16, 512, dtype=HALF), matrix)
    placement = kernels.place(torch.tensor(Pass(qkv, 600, 0).layout(16, None)), 0, MaskSpec())
    kernels.attend(spec, qkv, AttentionWeights(), None, cache, placement)
    levels, keys, values = (card.bytes_touched[each.data_ptr()] for each in (matrix.levels, *cache.slotted()))
    assert levels == matrix.levels.nbytes
    assert keys == values == (616 + 16) * cache.keys[0, 0].nbytes  # the new rows' are also written
