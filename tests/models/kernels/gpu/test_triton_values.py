"""Each Triton kernel gives its PyTorch reference's values, on a card or else in Triton's interpreter.

The interpreter has no bfloat16 arithmetic, so that type is tried only on a card.
"""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from draftlight_backend.running.selfcheck import kernels as selfcheck
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.interface import ROOT, Pass
from draftlight_models.config.layers import AttentionSpec, DeltaNetSpec
from draftlight_models.config.rope_scaling import RopeSpec
from draftlight_models.config.shapes import shape
from draftlight_models.kernels.gpu import formats
from draftlight_models.kernels.gpu.formats import TILES
from draftlight_models.kernels.gpu.kernel_set import triton_kernel_set
from draftlight_models.kernels.gpu.quantised import Formats
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights
from draftlight_models.kernels.kv_cache import Backlog
from draftlight_models.network.rope import rotation_table
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import RandomWeights

pytest.importorskip("triton")

HAS_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_CARD else "cpu")
HALF = torch.bfloat16 if HAS_CARD and torch.cuda.is_bf16_supported(False) else torch.float16
LIMITS = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
SPEC = shape("llama", 100, 64, 128, 1, 2, 1, 32, 4096)
# Cards from sm_80 on have the first kind of arithmetic, and older ones the second.
WAYS = [(HALF, True), (torch.float16, False), (torch.float32, False)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels_for(spec=SPEC, dtype=HALF, matrix_units=True, form=None):
    return triton_kernel_set(matrix_units).build(spec, DEVICE, dtype, Formats(form, form))


def noise(*sizes, dtype):
    return torch.randn(sizes).to(DEVICE, dtype)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= LIMITS[actual.dtype] * expected.abs().max() / 3


@pytest.mark.parametrize(("dtype", "matrix_units"), WAYS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 100, 704), (5, 64, 64), (17, 70, 576), (33, 1, 128), (129, 130, 192)]
)
def test_quantised_matmul(monkeypatch, dtype, matrix_units, bits, rows, outputs, inputs):
    monkeypatch.setattr(formats, "CHUNK_VALUES", 128 * 192)  # so that a prompt widens in two parts
    kernels = kernels_for(dtype=dtype, matrix_units=matrix_units, form=TILES[bits])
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


@pytest.mark.parametrize(("dtype", "matrix_units"), WAYS[::2])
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
def test_attention(monkeypatch, dtype, matrix_units, spec, start, rows, is_tree):
    if not HAS_CARD:  # the interpreter runs the programs one by one
        monkeypatch.setattr("draftlight_models.kernels.gpu.triton.attention.ENOUGH_PROGRAMS", 14)
    kernels = kernels_for(SPEC, dtype, matrix_units)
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
        for tensor in cache:
            tensor.normal_()
            if not ring:
                tensor[:, start + rows * bool(spec.kv_source) :] = torch.nan  # no empty slot may be read
        placement = each.place(layout, start + rows, window, ring)
        attended = each.attend(spec, qkv.clone(), AttentionWeights(bias, gains), rotations, cache, placement)
        results.append([attended, *(tensor[:, : start + rows] for tensor in cache)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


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
                each.delta_rule(spec, projected, weights, cache, each.place(layout, 16, backlog=backlog)),
                *cache,
            )
            for each, cache in caches.items()
        ]
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)


NETWORKS = {
    "qwen3": shape("qwen3", 100, 64, 128, 2, 2, 1, 32, 4096),
    "qwen3.5": shape(
        *("qwen3_5", 100, 64, 64, 2, 2, 1, 32, 4096),
        **{
            f"linear_{name}": size
            for name, size in [
                ("num_key_heads", 1),
                ("num_value_heads", 2),
                ("key_head_dim", 16),
                ("value_head_dim", 32),
            ]
        },
        full_attention_interval=2,
    ),
    "gemma4": shape(
        *("gemma4", 100, 64, 64, 3, 2, 1, 32, 4096),
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        sliding_window=4,
        global_head_dim=64,
        num_kv_shared_layers=1,
        hidden_size_per_layer_input=64,
        vocab_size_per_layer_input=100,
        final_logit_softcapping=2,
    ),
}


@pytest.mark.parametrize(("name", "quant"), [("qwen3", "none"), ("qwen3.5", "int4"), ("gemma4", "int4")])
def test_a_whole_network(monkeypatch, name, quant):
    if not HAS_CARD:
        monkeypatch.setattr("draftlight_models.kernels.gpu.triton.attention.ENOUGH_PROGRAMS", 4)
        monkeypatch.setattr(selfcheck, "CHECKED_ROWS", [2])
    spec = NETWORKS[name]
    kernel_set = triton_kernel_set(matrix_units=False)
    kernels = kernel_set.build(spec, DEVICE, torch.float32, kernel_set.formats_for(quant, is_draft=False))
    step = EagerStep(load_transformer(RandomWeights(DEVICE), spec, kernels), 32, DEVICE)
    tokens = torch.arange(9, device=DEVICE)
    expected = step.on_reference_kernels()(Pass(tokens, 0, 3)).logits
    step.cache.clear()
    step(Pass(tokens[:6], 0, 0))
    assert_close(step(Pass(tokens[6:], 6, 3)).logits, expected)
    assert selfcheck.check_kernels(step) < 1e-3


@pytest.mark.skipif(HAS_CARD, reason="only the interpreter shows each load")
def test_sixteen_rows_load_each_weight_and_each_filled_key_once(monkeypatch):
    """The counts of bytes at full size assume this."""
    from triton.runtime.interpreter import InterpreterBuilder

    addresses = Counter()
    load = InterpreterBuilder.create_masked_load

    def counted_load(self, pointers, mask, *rest):
        addresses.update(pointers.data[mask.data.astype(bool)].tolist())
        return load(self, pointers, mask, *rest)

    def loads_from(tensor):
        start = tensor.data_ptr()
        return sum(count for address, count in addresses.items() if 0 <= address - start < tensor.nbytes)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    spec = AttentionSpec(4, 1, 32, None)
    kernels = kernels_for(form=TILES[4])
    matrix = kernels.store_matrix(torch.randn(192, 512))
    cache = kernels.new_cache(spec, 1000)
    qkv = kernels.linear(noise(16, 512, dtype=HALF), matrix)
    placement = kernels.place(torch.tensor(Pass(qkv, 600, 0).layout(16, None)), 0)
    kernels.attend(spec, qkv, AttentionWeights(), None, cache, placement)
    assert loads_from(matrix.levels) == matrix.levels.numel()
    assert loads_from(cache.keys) == loads_from(cache.values) == 616 * spec.head_dim
