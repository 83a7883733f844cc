"""A mixture of experts on a GPU's kernels, against PyTorch's on the same weights."""

import pytest
import torch

from draftlight_models.config.shapes import shape
from draftlight_models.kernels.gpu.tiles import TILES
from tests.models.kernels.gpu.test_triton_values import DEVICE, HALF, assert_close, kernels_for, noise
from tests.support.experts import HIDDEN, KINDS, random_experts, stored

pytestmark = pytest.mark.usefixtures("card")

SPEC = shape("llama", 40, HIDDEN, 64, 1, 2, 2, 32, 128)


@pytest.mark.parametrize(
    ("kind", "types", "form", "rows", "dtype"),
    [
        ("plain", ("Q4_K", "IQ3_S", "IQ4_NL"), TILES[8], 9, HALF),
        ("plain", None, TILES[8], 1, torch.float32),
        ("shared", None, None, 5, HALF),
        ("shared", None, None, 33, torch.float32),
        ("apart", None, TILES[4], 40, HALF),
        ("clamped", ("MXFP4",) * 3, TILES[8], 17, HALF),
        ("clamped", None, TILES[8], 7, torch.float32),
    ],
)
def test_a_row_gets_its_own_experts(kind, types, form, rows, dtype):
    torch.manual_seed(0)
    spec = KINDS[kind]
    kernels = kernels_for(SPEC, dtype, form=form)
    weights = stored(kernels, random_experts(spec, types))
    x = noise(rows, HIDDEN, dtype=dtype)
    gain = 1 + noise(HIDDEN, dtype=dtype) / 4
    shared = 20 * x.flip(1) if spec.router_outputs > spec.count else None
    expected = kernels.reference().experts(spec, x, gain, weights, shared)
    assert_close(kernels.experts(spec, x.clone(), gain, weights, shared), expected)


def test_padding_picks_no_expert_and_a_row_of_nan_spoils_no_other():
    torch.manual_seed(0)
    spec = KINDS["plain"]
    kernels = kernels_for(SPEC, form=TILES[8])
    weights = stored(kernels, random_experts(spec))
    x = noise(8, HIDDEN, dtype=HALF)
    gain = torch.ones_like(x[0])
    clean = kernels.experts(spec, x.clone(), gain, weights)
    x[0] = torch.nan
    padded = kernels.experts(spec, x.clone(), gain, weights, None, torch.tensor([5], device=DEVICE).int())
    assert torch.equal(padded[1:5], clean[1:5]) and torch.equal(padded[5:], x[5:])
