"""These checks run a small random network, so that kernels are chosen before any model is."""

import torch
from torch import Tensor

from draftlight_models.config.layers import AttentionSpec, LayerSpec
from draftlight_models.config.rope_scaling import RopeSpec
from draftlight_models.config.shapes import shape
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.cpu.pool import Pool
from draftlight_models.kernels.gpu.builtin import MOST_DIRECT_ROWS
from draftlight_models.kernels.gpu.kernel_set import KernelSet
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import RandomWeights

from ..steps.eager import EagerStep
from ..steps.interface import Pass, Step
from ..steps.native import NativeStep
from .compare import LAYER_LIMITS, compare, compare_logits
from .kernels import check_kernels
from .sampling import check_sampler

QUANTISED_LIMIT = 0.2
PROBE_MIXER = AttentionSpec(2, 1, 32, RopeSpec(32), window=12, qkv_bias=True, head_norms=True)
PROBE_SPEC = ModelSpec(1024, 64, (LayerSpec(PROBE_MIXER, 128),) * 2, 4096)
PROBE_TOKENS = 19
# Its heads are those of the default models, so the kernels that compile here serve them too.
TRITON_PROBE_SPEC = shape("qwen3", 1024, 256, 512, 1, 2, 1, 128, 4096)
TRITON_PROBE_CONTEXT = 600
MATRIX_SHAPE = (200, 512)
HOST = torch.device("cpu")


def check_device(device: torch.device, dtype: torch.dtype) -> float:
    """Compares sampling and a small random network, run eagerly on the device, with the CPU."""
    check_sampler(PROBE_SPEC.vocab_rows, device, capture=None)
    return _against_float32(_eager_probe(device, dtype), LAYER_LIMITS[dtype])


def check_native_kernels(pool: Pool, bits: int) -> float:
    kernels = NativeKernels(PROBE_SPEC, pool, bits)
    network = load_transformer(_ProbeWeights(HOST), PROBE_SPEC, kernels)
    return _against_float32(NativeStep(network, kernels, PROBE_TOKENS), QUANTISED_LIMIT)


def check_triton(kernel_set: KernelSet, device: torch.device, dtype: torch.dtype) -> float:
    """At int4 a network has int8 matrices too, so this meets every kernel."""
    spec = TRITON_PROBE_SPEC
    kernels = kernel_set.build(spec, device, dtype, kernel_set.formats_for("int4", is_draft=False))
    network = load_transformer(RandomWeights(HOST), spec, kernels)
    return check_kernels(EagerStep(network, TRITON_PROBE_CONTEXT, device))


def check_formats(kernel_set: KernelSet, device: torch.device, dtype: torch.dtype) -> float:
    """Compares each format's matmul, for few rows and for many, with the CPU's on unquantised weights."""
    weights = _ProbeWeights(HOST).read("matrix", *MATRIX_SHAPE)
    x = torch.randn(MOST_DIRECT_ROWS + 1, MATRIX_SHAPE[1], generator=torch.Generator().manual_seed(0))
    differences = []
    for form in kernel_set.formats.values():
        matrix = form.store(weights, device, dtype)
        for rows in (1, 5, 17, len(x)):
            actual = matrix.linear(x[:rows].to(device, dtype))
            differences.append(compare(actual, x[:rows] @ weights.T, QUANTISED_LIMIT))
    return max(differences)


class _ProbeWeights(RandomWeights):
    """These are values that int4 holds exactly, so that its rounding cannot hide a fault."""

    def read(self, name: str, *shape: int) -> Tensor:
        values = super().read(name, *shape).float()
        step = values.abs().max() / 7
        values[..., ::32] = values[..., ::32].sign() * 7 * step
        return (values / step).round() * step


def _eager_probe(device: torch.device, dtype: torch.dtype) -> EagerStep:
    network = load_transformer(_ProbeWeights(HOST), PROBE_SPEC, TorchKernels(PROBE_SPEC, device, dtype))
    return EagerStep(network, PROBE_TOKENS, device)


def _against_float32(step: Step, limit: float) -> float:
    ids = torch.arange(PROBE_TOKENS)
    expected = _eager_probe(HOST, torch.float32)(Pass(ids, 0, len(ids)))
    return compare_logits(step(Pass(ids.to(step.device), 0, len(ids))), expected, limit)
