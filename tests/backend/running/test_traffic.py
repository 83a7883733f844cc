"""What each default GPU path moves and launches at each family's full size. With -s it prints them."""

import re
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod

import pytest
import torch

from draftlight_backend.backends.gpu import GpuBackend
from draftlight_backend.backends.interface import AS_STORED, NetworkPlan
from draftlight_backend.backends.pytorch import network_bytes
from draftlight_backend.machine.device import APPLE_BUILT_IN, NVIDIA_BUILT_IN, PLAIN_PYTORCH, Device
from draftlight_backend.machine.findings import Findings
from draftlight_backend.planning.budget import Setting
from draftlight_backend.planning.plan import Plan
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.running.runner import Runner
from draftlight_backend.speculation import timings
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.speculation.pair import Pair
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.stage import GPU_SHAPES
from draftlight_backend.steps.step import Step
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.blocks import BlockMatrix
from draftlight_models.kernels.gpu.builtin import PACKED_INT4
from draftlight_models.network.transformer import Transformer
from draftlight_models.weights.assembly import TensorLoader
from draftlight_models.weights.checkpoint import Weights
from tests.support.backends import triton_on
from tests.support.replies import always_branching
from tests.support.traffic import SDPA_QUERY_TILE, SM80_QUERY_TILE, Traffic

pytest.importorskip("triton")

META = torch.device("meta")
CARD = Device(META, "Meta", is_gpu=True)
BACKENDS = {
    "Triton": triton_on(META),
    "Triton on an RTX 4090": triton_on(META, multiprocessors=128),
    "Triton before sm_80": triton_on(META, tensor_cores=False),
    "NVIDIA without Triton": GpuBackend(CARD, torch.bfloat16, NVIDIA_BUILT_IN),
    "Apple": GpuBackend(CARD, torch.bfloat16, APPLE_BUILT_IN),
    "plain PyTorch": GpuBackend(CARD, torch.bfloat16, PLAIN_PYTORCH),
}
PATHS = [(name, quant) for name, backend in BACKENDS.items() for quant in backend.quants(SHAPES["qwen3-8b"])]
PATHS += [("Triton", "Q4_K_M"), ("Triton", "Q8_0")]
PATHS = [path for path in PATHS if path[0] != "Triton on an RTX 4090" or path[1] == "int4"]
CASES = [("qwen3-8b", *path) for path in PATHS]
OTHER_PATHS = [
    ("Triton", "int4"),
    ("Triton", "Q4_K_M"),
    ("Triton on an RTX 4090", "int4"),
    ("NVIDIA without Triton", "int4"),
]
CASES += [
    (shape, *path)
    for shape in ("smollm3-3b", "qwen3.5-9b", "gemma-4-31b", "gemma-4-e2b")
    for path in OTHER_PATHS
]

# These miss their aim. docs/testing.md says what bounds them.
MISSED_PASSES = {
    ("smollm3-3b", "Triton on an RTX 4090"),
    *product(["gemma-4-31b", "gemma-4-e2b"], ["Triton", "Triton on an RTX 4090"]),
    *product(["qwen3.5-9b", "gemma-4-e2b"], ["NVIDIA without Triton"]),
}
MISSED_PROMPTS = {("qwen3.5-9b", "NVIDIA without Triton")}
MISSED_LAUNCHES = {("gemma-4-e2b", "Triton"), ("gemma-4-e2b", "Triton on an RTX 4090")}


def counted_cases(missed=(), only=""):
    """The paths without Triton take far longer to count, so CI counts them for one shape."""
    miss = pytest.mark.xfail(strict=True, raises=AssertionError, reason="a missed aim")
    return [
        pytest.param(
            shape,
            name,
            quant,
            marks=[miss] * ((shape, name) in missed)
            + [pytest.mark.thorough] * (shape != "qwen3-8b" and name != "Triton"),
        )
        for shape, name, quant in CASES
        if name.startswith(only)
    ]


class EmptyWeights(Weights):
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
    backend = BACKENDS[name]
    spec = SHAPES[shape][is_draft]
    plan = NetworkPlan(
        spec, AS_STORED if quant.startswith("Q") else quant, SHAPES[shape][0] if is_draft else None
    )
    kernels = backend.kernels(plan)
    loader = TensorLoader(EmptyWeights(quant), spec, kernels, keep_blocks=True)
    table = loader.table("lm_head", spec.hidden)
    per_layer = loader.per_layer_embedding() if spec.per_layer_width else None
    layers = list(map(cache(loader.layer), spec.layers))
    network = Transformer(spec, kernels, table, layers, loader.norm("norm"), table, per_layer)
    context = backend.longest_default_context
    return Step([backend.stage(network, context)], context).in_shapes(GPU_SHAPES[is_draft])


def counted(monkeypatch, step, start, rows, num_scored):
    is_sm80 = step.network.kernels.formats.layers is PACKED_INT4  # no older card has that kernel
    with Traffic(monkeypatch, SM80_QUERY_TILE if is_sm80 else SDPA_QUERY_TILE) as traffic:
        traffic.filled_slots = start + rows
        step.cache.num_settled = max(start - rows, 0)
        step(Pass(torch.arange(rows, device=META), start, num_scored))
    return traffic


@cache
def passes(shape, name, quant):
    """Gives some passes' bytes over the weights and filled cache: in all, and less what splitting adds."""
    step = step_for(name, quant, shape)
    weights = step.network.bytes_read_each_pass()
    # PyTorch's attention reads a whole window, so it is at its worst just past the end of one.
    ends = step.stages[0].from_tokens.windows[-3:-1] or [4096]
    results = []
    for filled, rows in [(128, 1), (128, 8), *((end + 1, 16) for end in ends), (step.context, 16)]:
        with pytest.MonkeyPatch.context() as patch:
            traffic = counted(patch, step, filled - rows, rows, rows)
        needed = weights + step.cache.bytes_read(filled)
        results.append((traffic.bytes / needed, (traffic.bytes - traffic.parts.total()) / needed))
        parts = [f"{part} {count / needed:.2f}" for part, count in traffic.parts.items()]
        case = f"{shape}, {name}, {quant}, {weights / 1e9:.2f} GB, {rows} rows at {filled}"
        print(f"\n{case}: {results[-1][0]:.2f}x", *parts, sep=", ", end="")
    return results


@pytest.mark.parametrize(("shape", "name", "quant"), counted_cases(MISSED_PASSES))
def test_a_pass_moves_little_more_than_the_weights_and_the_filled_cache(shape, name, quant):
    assert all(1 <= moved <= 1.25 for moved, _ in passes(shape, name, quant))


@pytest.mark.parametrize(("shape", "name", "quant"), counted_cases())
def test_one_row_never_misses_that_and_triton_only_by_dividing_its_work(shape, name, quant):
    (one_row, _), *longer = passes(shape, name, quant)
    assert one_row <= 1.25
    assert all(undivided <= 1.25 for _, undivided in longer if name.startswith("Triton"))


@pytest.mark.parametrize(("shape", "name", "quant"), counted_cases(MISSED_LAUNCHES, only="Triton"))
def test_a_layer_takes_at_most_twelve_launches(monkeypatch, shape, name, quant):
    step = step_for(name, quant, shape)
    launches = len(counted(monkeypatch, step, 4096, 8, 8).launches) / len(step.network.spec.layers)
    print(f"\n{shape}, {name}, {quant}: {launches:.1f} launches a layer")
    assert launches <= 12


@pytest.mark.parametrize(("shape", "name", "quant"), counted_cases(MISSED_PROMPTS))
def test_a_prompt_moves_at_most_six_times_the_16_bit_weights(monkeypatch, shape, name, quant):
    step = step_for(name, quant, shape)
    assert step.max_rows >= 512
    ratio = counted(monkeypatch, step, 0, 512, 0).bytes / network_bytes(step.network.spec, 2)
    print(f"\n{shape}, {name}, {quant}: a prompt moves {ratio:.2f} times the 16-bit weights")
    assert ratio <= 6


def test_widening_in_pytorch_would_be_caught(monkeypatch):
    step = step_for("plain PyTorch", "int4")
    one_layer = replace(step.network, layers=step.network.layers[:1])
    traffic = counted(monkeypatch, Step([BACKENDS["plain PyTorch"].stage(one_layer, 128)], 128), 0, 1, 0)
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
def test_a_round_reads_from_the_device_once_and_no_upload_blocks(monkeypatch, shape, name, quant):
    # A meta tensor has no values, so every other way of reading one raises. With zeros, alternatives win.
    reads = []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor) or [0] * len(tensor))
    runners = [
        Runner(step_for(name, quant, shape, is_draft), 100, SHAPES[shape][0].vocab_rows)
        for is_draft in (False, True)
    ]
    pair = Pair(runners, Plan(BACKENDS[name], Setting(quant, 100), 1, ""), Findings())
    monkeypatch.setattr(timings, "pass_seconds", lambda runner, row_counts: [1.0] * len(row_counts))
    always_branching(monkeypatch, k=1, most_nodes=2)
    sampling = Sampling(0.7, top_k=20, top_p=0.9, repetition_penalty=1.1)
    with Traffic(monkeypatch) as traffic:
        events = decode(pair, [0], 4, sampling, Steering(Speculation("auto", "model")), trace=True)
        paths = [event.judgement.path for event in events if isinstance(event, Outcome)]
    assert [2] in paths and len(reads) == len(paths) and traffic.blocking_uploads == 0


@pytest.mark.parametrize(
    "upload",
    [
        lambda x: x[[0, 1]],
        lambda x: torch.tensor([1], device=META),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.ones(3).to(META),
    ],
)
def test_a_blocking_upload_would_be_caught(monkeypatch, upload):
    with Traffic(monkeypatch) as traffic:
        upload(torch.empty(3, device=META))
    assert traffic.blocking_uploads == 1
