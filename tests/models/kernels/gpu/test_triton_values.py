"""Each Triton kernel gives its PyTorch reference's values, on a card or else in Triton's interpreter.

The interpreter has no bfloat16 arithmetic, so that type is tried only on a card.
"""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.interface import ROOT, Pass
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.gpu import formats
from draftlight_models.kernels.gpu.formats import TILES
from draftlight_models.kernels.gpu.kernel_set import triton_kernel_set
from draftlight_models.kernels.gpu.quantised import Formats
from draftlight_models.network.rope import rotation_table
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import RandomWeights

pytest.importorskip("triton")

HAS_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_CARD else "cpu")
HALF = torch.bfloat16 if HAS_CARD and torch.cuda.is_bf16_supported(False) else torch.float16
LIMITS = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.08}
SPEC = ModelSpec(100, 64, 128, 1, 2, 1, 32, 4096)
# Cards from sm_80 on have the first kind of arithmetic, and older ones the second.
WAYS = [(HALF, True), (torch.float16, False), (torch.float32, False)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels_for(spec=SPEC, dtype=HALF, matrix_units=True, form=None):
    return triton_kernel_set(matrix_units).build(spec, DEVICE, dtype, Formats(form, form))


def noise(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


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
def test_norm_and_gate(dtype, rows, hidden, intermediate):
    kernels = kernels_for(dtype=dtype)
    x = 300 * noise(rows, hidden, dtype=dtype)  # its square overflows float16
    gain = noise(hidden, dtype=dtype)
    matrix = kernels.store_matrix(torch.randn(2 * intermediate, hidden) / hidden**0.5)
    assert_close(kernels.norm_gated(x, gain, matrix), kernels.reference().norm_gated(x, gain, matrix))


@pytest.mark.parametrize(("dtype", "matrix_units"), WAYS[::2])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "start", "rows", "is_tree"),
    [
        (2, 1, 128, None, 0, 1, False),
        (3, 1, 64, None, 333, 1, False),
        (2, 2, 80, None, 131, 7, True),
        (3, 1, 32, None, 70, 32, True),
        (2, 1, 32, 5, 97, 13, True),
        (2, 1, 32, 150, 301, 3, False),
        (1, 1, 48, 20, 9, 45, False),
    ],
)
def test_attention(monkeypatch, dtype, matrix_units, heads, kv_heads, head_dim, window, start, rows, is_tree):
    if not HAS_CARD:  # the interpreter runs the programs one by one
        monkeypatch.setattr("draftlight_models.kernels.gpu.triton.attention.ENOUGH_PROGRAMS", 14)
    spec = replace(SPEC, heads=heads, kv_heads=kv_heads, head_dim=head_dim, sliding_window=window)
    kernels = kernels_for(spec, dtype, matrix_units)
    qkv = noise(rows, (heads + 2 * kv_heads) * head_dim, dtype=dtype)
    bias = noise(qkv.shape[1], dtype=dtype) if is_tree else None
    gains = 1 + noise(heads + kv_heads, head_dim, dtype=dtype) / 4 if start % 2 else None
    rotations = kernels.store_vector(rotation_table(spec, 400))
    chance = random.Random(0)
    parents = [chance.randrange(max(row - 3, ROOT), row) for row in range(rows)] if is_tree else None
    layout = torch.tensor(Pass(torch.empty(rows), start, 0, parents).layout(rows, window), device=DEVICE)

    results = []
    for each in (kernels, kernels.reference()):
        torch.manual_seed(1)
        cache = each.new_cache(400)
        for tensor in cache:
            tensor.normal_()[:, start:] = torch.nan  # nothing past the filled part may be read
        attended = each.attend(qkv.clone(), bias, gains, rotations, cache, each.place(layout, start + rows))
        results.append([attended, *(tensor[:, : start + rows] for tensor in cache)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_a_whole_network(monkeypatch, quant):
    if not HAS_CARD:
        monkeypatch.setattr("draftlight_models.kernels.gpu.triton.attention.ENOUGH_PROGRAMS", 4)
    spec = replace(SPEC, layers=2, head_norms=True)
    kernel_set = triton_kernel_set(matrix_units=False)
    kernels = kernel_set.build(spec, DEVICE, torch.float32, kernel_set.formats_for(quant, is_draft=False))
    step = EagerStep(load_transformer(RandomWeights(DEVICE), spec, kernels), 32, DEVICE)
    tokens = torch.arange(9, device=DEVICE)
    expected = step.on_reference_kernels()(Pass(tokens, 0, 3)).logits
    step.clear()
    step(Pass(tokens[:6], 0, 0))
    assert_close(step(Pass(tokens[6:], 6, 3)).logits, expected)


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
    spec = replace(SPEC, heads=4)
    kernels = kernels_for(spec, form=TILES[4])
    matrix = kernels.store_matrix(torch.randn(192, 512))
    cache = kernels.new_cache(1000)
    qkv = kernels.linear(noise(16, 512, dtype=HALF), matrix)
    placement = kernels.place(torch.tensor(Pass(qkv, 600, 0).layout(16, None)), 0)
    kernels.attend(qkv, None, None, kernels.store_vector(rotation_table(spec, 1000)), cache, placement)
    assert loads_from(matrix.levels) == matrix.levels.numel()
    assert loads_from(cache.keys) == loads_from(cache.values) == 616 * spec.head_dim
