"""Each GPU weight format holds its weights, multiplies by them, and takes the bytes that it says."""

import pytest
import torch

from draftlight_models.kernels.gpu import builtin, formats
from draftlight_models.kernels.gpu.builtin import CHANNEL_INT8, PACKED_INT4
from draftlight_models.kernels.gpu.tiles import TILES

CPU = torch.device("cpu")
FORMATS = {"int8": TILES[8], "int4": TILES[4], "Apple int8": CHANNEL_INT8, "built-in int4": PACKED_INT4}
SHUFFLE = torch.randperm(64, generator=torch.Generator().manual_seed(0))


def pack_like_cuda(pairs, inner_tiles):
    """Eight channels are interleaved, and a group's inputs are shuffled in a way that we are not told."""
    levels = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(-1, 8, pairs.shape[1] // 32, 64)
    levels = levels.transpose(1, 2)[..., SHUFFLE]
    return (levels[..., ::2] | levels[..., 1::2] << 4).contiguous().view(torch.int32)


def multiply_like_cuda(x, packed, group, scales_and_zeros):
    nibbles = packed.view(torch.uint8)
    levels = torch.stack([nibbles & 15, nibbles >> 4], dim=-1).flatten(-2)[..., SHUFFLE.argsort()]
    scales, zeros = scales_and_zeros.permute(2, 1, 0).unsqueeze(-1)
    return x @ ((levels.transpose(1, 2).flatten(0, 1) - 8.0) * scales + zeros).flatten(1).T


@pytest.fixture(autouse=True)
def int4_kernels_for_a_cpu(monkeypatch):
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", pack_like_cuda)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply_like_cuda)
    monkeypatch.setattr(formats, "CHUNK_VALUES", 64 * 192)  # so that there are several chunks


@pytest.fixture
def weights():
    torch.manual_seed(0)
    weights = torch.randn(200, 192) * torch.logspace(-2, 1, 200)[:, None]
    weights[3] = 0
    weights[4] = weights[4].abs() + 1
    return weights


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_within_about_half_a_step(weights, name):
    matrix = FORMATS[name].store(weights, CPU, torch.float32)
    restored = matrix.linear(torch.eye(192)).T
    runs = weights.unflatten(1, (1 if name == "Apple int8" else 3, -1))
    step = 2 * runs.abs().amax(-1, keepdim=True) / (254 if "int8" in name else 15)
    assert ((restored.view_as(runs) - runs).abs() <= 0.56 * step).all()
    if "int8" in name:  # only these hold an embedding
        torch.testing.assert_close(matrix.rows(torch.arange(200), torch.float32), restored)


@pytest.mark.parametrize("rows", [1, 5, 12, builtin.MOST_DIRECT_ROWS])
@pytest.mark.parametrize("name", FORMATS)
def test_few_rows_give_what_many_do(weights, name, rows):
    matrix = FORMATS[name].store(weights, CPU, torch.float32)
    x = torch.randn(builtin.MOST_DIRECT_ROWS + 1, 192)
    torch.testing.assert_close(matrix.linear(x[:rows]), matrix.linear(x)[:rows], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_the_estimate_is_the_size_held(weights, name):
    matrix = FORMATS[name].store(weights, CPU, torch.bfloat16)
    assert sum(part.nbytes for part in matrix if torch.is_tensor(part)) == FORMATS[name].stored_bytes(
        200, 192
    )
