"""These checks run a small random network, so that kernels are chosen before any model is."""

from itertools import product

import torch
from torch import Tensor

from draftlight_backend.backends.interface import Backend, NetworkPlan
from draftlight_backend.backends.pytorch import TorchBackend
from draftlight_backend.machine.device import CPU, Device
from draftlight_backend.steps.interface import Pass, Scores
from draftlight_backend.steps.static import SPARE_SLOTS
from draftlight_backend.steps.step import Step
from draftlight_models.config.layers import AttentionSpec, LayerSpec, MlpSpec
from draftlight_models.config.rope_scaling import RopeSpec
from draftlight_models.config.shapes import shape
from draftlight_models.config.spec import ModelSpec
from draftlight_models.kernels.gpu.builtin import MOST_DIRECT_ROWS
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.gpu.tiles import store_tiles
from draftlight_models.kernels.interface import AttentionWeights
from draftlight_models.kernels.kv_cache import LayerCache, MaskSpec
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.random import RandomWeights

from .compare import KERNEL_LIMITS, LAYER_LIMITS, compare, compare_logits
from .kernels import check_kernels
from .sampling import check_sampler

QUANTISED_LIMIT = 0.2
PROBE_MIXER = AttentionSpec(2, 1, 32, RopeSpec(32), window=12, qkv_bias=True, head_norms=True)
PROBE_SPEC = ModelSpec(1024, 64, (LayerSpec(PROBE_MIXER, MlpSpec(128)),) * 2, 4096)
PROBE_TOKENS = 19
# Its heads are those of the default models, so the kernels that compile here serve them too.
TRITON_PROBE_SPEC = shape("qwen3", 1024, 256, 512, 1, 2, 1, 128, 4096)
TRITON_PROBE_CONTEXT = 600
MATRIX_SHAPE = (200, 512)
DEFAULT_FILE_TYPES = ("Q4_K", "Q6_K", "Q8_0")  # those in the files that a card with Triton downloads
# Metal has kernels of its own for up to 8 queries and these heads, and another from 1,024 keys on.
DECODE_MIXERS = [AttentionSpec(4, 2, head_dim, None) for head_dim in (64, 128)]
DECODE_WINDOWS = (512, 2048)
HOST = torch.device("cpu")


def random_step(
    backend: Backend, plan: NetworkPlan, context: int, weights: RandomWeights | None = None
) -> Step:
    network = load_transformer(weights or RandomWeights(HOST), plan.spec, backend.kernels(plan))
    return Step([backend.stage(network, context)], context)


def check_device(device: Device, dtype: torch.dtype) -> float:
    """Compares sampling and a small random network, run eagerly on the device, with the CPU."""
    check_sampler(PROBE_SPEC.vocab_rows, device.place, capture=None)
    backend = TorchBackend(device, dtype)
    return max(check_against_float32(backend, "none", LAYER_LIMITS[dtype]), _check_decode_attention(backend))


def _check_decode_attention(backend: TorchBackend) -> float:
    """A few rows attend to a window that is part empty, as in a round."""
    generator = torch.Generator().manual_seed(0)

    def attend(kernels: TorchKernels, spec: AttentionSpec, window: int, *inputs: Tensor) -> Tensor:
        qkv, keys, values = (each.to(kernels.device, kernels.dtype, copy=True) for each in inputs)
        layout = torch.tensor(Pass(qkv, window * 3 // 5).layout(len(qkv), None), device=kernels.device)
        placement = kernels.place(layout, window, MaskSpec())
        return kernels.attend(spec, qkv, AttentionWeights(), None, LayerCache(keys, values), placement)

    both = (backend.kernels(NetworkPlan(PROBE_SPEC, "none")), TorchKernels(PROBE_SPEC, HOST, torch.float32))
    differences = []
    for spec, window, rows in product(DECODE_MIXERS, DECODE_WINDOWS, (1, 4)):
        qkv = torch.randn(rows, spec.projected, generator=generator)
        cache = torch.randn(2, spec.kv_heads, window + SPARE_SLOTS, spec.head_dim, generator=generator)
        actual, expected = (attend(kernels, spec, window, qkv, *cache) for kernels in both)
        differences.append(compare(actual, expected, KERNEL_LIMITS[backend.dtype]))
    return max(differences)


def check_against_float32(backend: Backend, quant: str, limit: float = QUANTISED_LIMIT) -> float:
    def scores(backend: Backend, quant: str) -> Scores | None:
        step = random_step(backend, NetworkPlan(PROBE_SPEC, quant), PROBE_TOKENS, _ProbeWeights(HOST))
        return step(Pass(torch.arange(PROBE_TOKENS).to(step.device), 0, PROBE_TOKENS))

    return compare_logits(scores(backend, quant), scores(TorchBackend(CPU, torch.float32), "none"), limit)


def check_triton(backend: Backend) -> float:
    """At int4 a network has int8 matrices too. A file's types are checked now, before one is downloaded."""
    (stage,) = random_step(backend, NetworkPlan(TRITON_PROBE_SPEC, "int4"), TRITON_PROBE_CONTEXT).stages
    differences = [check_kernels(stage)]
    x = RandomWeights(HOST).floats(MOST_DIRECT_ROWS + 1, MATRIX_SHAPE[1]).float()
    for name in DEFAULT_FILE_TYPES:
        blocks = RandomWeights(HOST).blocks(name, *MATRIX_SHAPE)
        matrix = store_tiles(name, blocks, stage.device, backend.dtype)
        expected = store_tiles(name, blocks, HOST, x.dtype).linear(x)
        for rows in (1, len(x)):
            actual = stage.network.kernels.linear(x[:rows].to(stage.device, backend.dtype), matrix)
            differences.append(compare(actual, expected[:rows], KERNEL_LIMITS[backend.dtype]))
    return max(differences)


def check_formats(offered: FormatSet, device: torch.device, dtype: torch.dtype) -> float:
    """Compares each format's matmul, for few rows and for many, with the CPU's on unquantised weights."""
    weights = _ProbeWeights(HOST).floats(*MATRIX_SHAPE)
    x = torch.randn(MOST_DIRECT_ROWS + 1, MATRIX_SHAPE[1], generator=torch.Generator().manual_seed(0))
    differences = []
    for form in offered.formats.values():
        matrix = form.store(weights, device, dtype)
        for rows in (1, 5, 17, len(x)):
            actual = matrix.linear(x[:rows].to(device, dtype))
            differences.append(compare(actual, x[:rows] @ weights.T, QUANTISED_LIMIT))
    return max(differences)


class _ProbeWeights(RandomWeights):
    """These are values that int4 holds exactly, so that its rounding cannot hide a fault."""

    def floats(self, *shape: int) -> Tensor:
        values = super().floats(*shape).float()
        step = values.abs().max() / 7
        values[..., ::32] = values[..., ::32].sign() * 7 * step
        return (values / step).round() * step
