"""What each default GPU path moves and launches at each family's full size. With -s it prints them."""

import re
from dataclasses import replace
from functools import cache
from math import prod

import pytest
import torch

from draftlight_backend.machine.budget import Setting, weight_bytes
from draftlight_backend.machine.device import APPLE_BUILT_IN, NVIDIA_BUILT_IN, PLAIN_PYTORCH, Device
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.hardware import LONGEST_WITHOUT_TRITON
from draftlight_backend.machine.plan import Plan
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.running.runner import Runner
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_backend.running.steps.interface import Pass
from draftlight_backend.running.steps.static import GPU_SHAPES, StaticStep
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.speculation.pair import Pair
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.blocks import BlockMatrix
from draftlight_models.kernels.gpu.builtin import PACKED_INT4
from draftlight_models.kernels.gpu.kernel_set import triton_kernel_set
from draftlight_models.network.transformer import Transformer
from draftlight_models.weights.assembly import TensorLoader
from tests.support.traffic import SDPA_QUERY_TILE, SM80_QUERY_TILE, Traffic

pytest.importorskip("triton")

META = torch.device("meta")
KERNEL_SETS = {
    "Triton": triton_kernel_set(matrix_units=True),
    "Triton before sm_80": triton_kernel_set(matrix_units=False),
    "NVIDIA without Triton": NVIDIA_BUILT_IN,
    "Apple": APPLE_BUILT_IN,
    "plain PyTorch": PLAIN_PYTORCH,
}
PATHS = [(name, quant) for name, kernels in KERNEL_SETS.items() for quant in ("none", *kernels.fast_quants)]
PATHS += [("Triton", "Q4_K_M"), ("Triton", "Q8_0")]
CASES = [("qwen3-8b", *path) for path in PATHS]
OTHER_PATHS = [
    ("Triton", "int4"),
    ("Triton", "Q4_K_M"),
    ("NVIDIA without Triton", "int4"),
]
CASES += [
    (shape, *path)
    for shape in ("smollm3-3b", "qwen3.5-9b", "gemma-4-31b", "gemma-4-e2b")
    for path in OTHER_PATHS
]

# The paths without Triton take far longer to count.
COUNTED = [
    pytest.param(*case, marks=pytest.mark.thorough) if case[0] != "qwen3-8b" and case[1] != "Triton" else case
    for case in CASES
]

# These miss the usual limit of 1.25, and are held to what they reach. docs/gpu.md says why.
PASS_LIMITS = {
    ("smollm3-3b", True): 1.31,
    ("qwen3.5-9b", False): 1.4,
    ("gemma-4-31b", True): 1.46,
    ("gemma-4-e2b", True): 2.12,
    ("gemma-4-e2b", False): 1.33,
}


class EmptyWeights:
    """As Q4_K_M, this gives the mixture of types that takes the most launches."""

    def __init__(self, quant):
        self.quant = quant

    def read(self, name, *shape):
        if self.quant.startswith("Q") and len(shape) == 2:
            gguf = pytest.importorskip("gguf")
            mixed = "Q6_K" if re.search("v_proj|down_proj|lm_head", name) else "Q4_K"
            kind = mixed if self.quant == "Q4_K_M" else self.quant
            stored = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind])
            return BlockMatrix(kind, torch.empty(stored, dtype=torch.uint8, device=META), shape[1])
        return torch.empty(shape, dtype=torch.bfloat16, device=META)


@cache
def step_for(name, quant, shape="qwen3-8b", is_draft=False):
    """One layer of each kind is loaded and then repeated, which is quicker and counts the same."""
    kernel_set = KERNEL_SETS[name]
    spec = SHAPES[shape][is_draft]
    formats = kernel_set.formats_for("auto" if quant.startswith("Q") else quant, is_draft)
    kernels = kernel_set.build(spec, META, torch.bfloat16, formats)
    loader = TensorLoader(EmptyWeights(quant), spec, kernels, keep_blocks=True)
    table = loader.table("lm_head", spec.hidden)
    per_layer = loader.per_layer_embedding() if spec.per_layer_width else None
    layers = list(map(cache(loader.layer), spec.layers))
    network = Transformer(spec, kernels, table, layers, loader.norm("norm"), table, per_layer)
    context = 32768 if kernel_set.is_triton else LONGEST_WITHOUT_TRITON
    return StaticStep(EagerStep(network, context, META), GPU_SHAPES[is_draft])


def counted(monkeypatch, step, start, rows, num_scored):
    is_sm80 = step.network.kernels.formats.layers is PACKED_INT4  # no older card has that kernel
    with Traffic(monkeypatch, SM80_QUERY_TILE if is_sm80 else SDPA_QUERY_TILE) as traffic:
        traffic.filled_slots = start + rows
        step.cache.num_settled = max(start - rows, 0)
        step(Pass(torch.arange(rows, device=META), start, num_scored))
    return traffic


@pytest.mark.parametrize(("shape", "name", "quant"), COUNTED)
def test_a_pass_moves_little_more_than_the_weights_and_the_filled_cache(monkeypatch, shape, name, quant):
    step = step_for(name, quant, shape)
    weights = step.network.bytes_read_each_pass()
    ratios = []
    # PyTorch's attention reads a whole window, so it is at its worst just past the end of one.
    ends = step.windows[-3:-1] or [4096]
    for filled, rows in [(128, 1), (128, 8), *((end + 1, 16) for end in ends), (step.eager.context, 16)]:
        traffic = counted(monkeypatch, step, filled - rows, rows, rows)
        ratios.append(traffic.bytes / (weights + step.cache.bytes_read(filled)))
    print(
        f"\n{shape}, {name}, {quant}: {weights / 1e9:.2f} GB, {len(traffic.launches)} launches,",
        *map("{:.3f}".format, ratios),
    )
    spec = step.network.spec
    if KERNEL_SETS[name].is_triton:  # a per-layer embedding brings two more matrices
        assert len(traffic.launches) <= (17 if spec.per_layer_width else 12) * len(spec.layers)
    assert 1 <= min(ratios) <= max(ratios) <= PASS_LIMITS.get((shape, KERNEL_SETS[name].is_triton), 1.25)
    assert ratios[0] <= 1.25  # one row never misses it


@pytest.mark.parametrize(("shape", "name", "quant"), COUNTED)
def test_a_prompt_moves_at_most_six_times_the_16_bit_weights(monkeypatch, shape, name, quant):
    step = step_for(name, quant, shape)
    assert step.max_rows >= 512
    ratio = counted(monkeypatch, step, 0, 512, 0).bytes / weight_bytes(step.network.spec, 2)
    print(f"\n{shape}, {name}, {quant}: a prompt moves {ratio:.2f} times the 16-bit weights")
    assert ratio <= (6.4 if (shape, name) == ("qwen3.5-9b", "NVIDIA without Triton") else 6)  # a known miss


def test_widening_in_pytorch_would_be_caught(monkeypatch):
    step = step_for("plain PyTorch", "int4")
    one_layer = replace(step.network, layers=step.network.layers[:1])
    traffic = counted(monkeypatch, EagerStep(one_layer, 128, META), 0, 1, 0)
    assert traffic.bytes > 10 * (one_layer.bytes_read_each_pass() - one_layer.head.nbytes)


@pytest.mark.parametrize("rows", [1, 4, 8, 16, 32])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Triton before sm_80", "qwen3-8b"),
        *(("Triton", case[0]) for case in CASES if case[1:] == ("Triton", "int4")),
    ],
)
def test_attention_at_4k_tokens_starts_at_least_128_blocks(monkeypatch, name, shape, rows):
    launches = counted(monkeypatch, step_for(name, "int4", shape), 4096, rows, rows).launches
    # A windowed layer has too few keys to need as many.
    assert max(prod(grid) for kernel, grid in launches if kernel == "attend_to_split") >= 128
    assert all(prod(grid) >= 128 for kernel, grid in launches if kernel == "scan_columns")


@pytest.mark.parametrize(
    ("shape", "name", "quant"),
    [case for case in CASES if case[0] == "qwen3-8b" or case[1:] == ("Triton", "int4")],
)
def test_a_round_reads_from_the_device_once(monkeypatch, shape, name, quant):
    # A meta tensor has no values, so every other way of reading one raises.
    reads = []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or [0] * len(tensor))
    runners = [
        Runner(step_for(name, quant, shape, is_draft), 100, SHAPES[shape][0].vocab_rows)
        for is_draft in (False, True)
    ]
    plan = Plan(Device(META, "Meta", is_gpu=True), torch.bfloat16, Setting(quant, 100), 1, "")
    sampling = Sampling(0.7, top_k=20, top_p=0.9, seed=0)
    events = decode(
        Pair(runners, plan, Findings()), [0], 3, sampling, Steering(Speculation(1, "model")), trace=True
    )
    with Traffic(monkeypatch):  # only for its stand-ins
        drafted = [event.num_drafted for event in events if isinstance(event, Outcome)]
    assert drafted == [0, 1, 0] and len(reads) == 3
