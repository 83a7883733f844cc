"""GGUF blocks on a GPU's kernels, against the gguf package's own reading of them."""

from itertools import cycle

import pytest
import torch

from draftlight_models.kernels.gpu import formats
from draftlight_models.kernels.gpu.tiles import TILES, tile_bytes
from draftlight_models.weights.random import RandomWeights
from tests.models.kernels.gpu.test_triton_values import DEVICE, WAYS, assert_close, kernels_for, noise
from tests.support.blocks import FILE_KINDS, LAYOUTS, loadable, random_blocks


@pytest.fixture(autouse=True)
def in_several_chunks(monkeypatch, card):
    monkeypatch.setattr(formats, "CHUNK_VALUES", 64 * 512)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_weight_is_the_files_own_in_about_the_files_bytes(name):
    kernels = kernels_for(dtype=torch.float32, form=TILES[8])
    matrix = random_blocks(name, 70)
    tiles = kernels.store_vocabulary(held := loadable(matrix))
    expected = matrix.widen().to(DEVICE)
    assert torch.equal(kernels.embed(torch.arange(70, device=DEVICE), tiles), expected)
    assert torch.equal(kernels.linear(torch.eye(512, device=DEVICE), tiles), expected.T)
    size = sum(tensor.nbytes for tensor in tiles.tensors)
    assert size == tile_bytes(held.type, 70, 512) <= 1.1 * 128 * held.blocks.shape[1]


@pytest.mark.parametrize("name", FILE_KINDS)
def test_random_blocks_have_the_files_size_and_keep_the_size_of_activations(name):
    matrix = RandomWeights(torch.device("cpu")).blocks(name, 70, 512)
    assert matrix.blocks.shape == random_blocks(name, 70).blocks.shape
    weights = matrix.widen() * 512**0.5
    assert 0.7 < weights.std() < 1.4 and weights.mean().abs() < 0.15


@pytest.mark.parametrize(("dtype", "tensor_cores"), [*WAYS[:2], (torch.float16, True)])
@pytest.mark.parametrize(("name", "rows"), list(zip(LAYOUTS, cycle([1, 2, 17, 3, 16, 5, 7, 4]))))
def test_a_few_rows_multiply_directly(dtype, tensor_cores, name, rows):
    kernels = kernels_for(dtype=dtype, tensor_cores=tensor_cores, form=TILES[8])
    matrix = random_blocks(name, 70)
    x = noise(rows, 512, dtype=dtype)
    expected = (x.float() @ matrix.widen().to(DEVICE).T).to(dtype)
    assert_close(kernels.linear(x, kernels.store_matrix(loadable(matrix))), expected)


@pytest.mark.parametrize("rows", [3, 129])
def test_matrices_of_different_types_stack(rows):
    kernels = kernels_for(dtype=torch.float32, form=TILES[8])
    blocks = [random_blocks(name, size, inputs=256) for name, size in [("Q4_K", 9), ("Q4_K", 6), ("Q6_K", 5)]]
    floats = 127 * torch.eye(4, 256)  # which int8 holds exactly
    stack = kernels.store_matrix(*blocks, floats)
    assert [part.outputs for part in stack.parts] == [15, 5, 4]
    x = noise(rows, 256, dtype=torch.float32)
    expected = x @ torch.cat([*(part.widen() for part in blocks), floats]).to(DEVICE).T
    assert_close(kernels.linear(x, stack), expected)
    assert_close(kernels.reference().linear(x, stack), expected)
