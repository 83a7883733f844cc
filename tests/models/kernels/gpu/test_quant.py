"""The GPU weight formats, and their Triton kernel without a GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from draftlight_models.kernels.gpu import formats

CPU = torch.device("cpu")


@pytest.mark.parametrize(("bits", "steps"), [(8, 254), (4, 15)])
def test_every_weight_is_within_about_half_a_step(monkeypatch, bits, steps):
    monkeypatch.setattr(formats, "CHUNK_VALUES", 64 * 192)  # several chunks
    torch.manual_seed(0)
    weights = torch.randn(200, 192) * torch.logspace(-2, 1, 200)[:, None]
    weights[3], weights[4] = 0, weights[4].abs() + 1
    matrix = formats.quantise(weights, bits, CPU)
    restored = formats.rows_of(matrix, torch.arange(200), torch.float32)
    step = 2 * weights.unflatten(1, (3, 64)).abs().amax(-1, keepdim=True) / steps
    assert ((restored - weights).unflatten(1, (3, 64)).abs() <= 0.56 * step).all()

    x = torch.randn(7, 192)
    torch.testing.assert_close(formats.reference_linear(x, matrix), x @ restored.T, atol=1e-3, rtol=0)
    assert sum(part.nbytes for part in matrix[:3] if part is not None) == formats.stored_bytes(200, 192, bits)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton, which is for Linux")
@pytest.mark.parametrize(
    ("check", "interpret", "word"), [("interpret", "1", "right"), ("compile_ahead", "0", "compiled")]
)
def test_the_triton_kernel_is_right_and_compiles_for_sm80_and_sm90(tmp_path, check, interpret, word):
    changes = {
        "TRITON_INTERPRET": interpret,
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    script = Path(__file__).with_name("triton_checks.py")
    output = subprocess.check_output([sys.executable, script, check], env=os.environ | changes, text=True)
    assert output.split() == [word] * 8
