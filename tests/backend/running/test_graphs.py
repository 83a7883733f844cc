"""Buckets, buffers and replay, against a stand-in graph; and device discipline, on fake CUDA tensors."""

import gc
import weakref
from contextlib import nullcontext
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from draftlight_backend.backends.gpu import GpuBackend
from draftlight_backend.loading.networks import ModelToLoad, load_pair
from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import FastPath, Findings
from draftlight_backend.machine.graphs import CudaCapture
from draftlight_backend.machine.timing import Stopwatch
from draftlight_backend.planning.budget import Setting
from draftlight_backend.planning.plan import Plan
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.outcome import Outcome
from draftlight_backend.steps.interface import Pass
from draftlight_backend.steps.static import StaticExecutor, attention_windows
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.gpu.formats import FormatSet
from draftlight_models.kernels.handoff import hand_off
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.progress import ignore_progress
from draftlight_models.weights.checkpoint import Weights
from tests.support.pretend_gpu import StandInCapture, pretend_gpu
from tests.support.replies import load, reply

SAMPLINGS = [
    {},
    {"temperature": 0.4, "seed": 1},
    {"temperature": 0.9, "seed": 2},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 3},
    {
        "temperature": 0.3,
        "top_k": 5,
        "top_p": 0.7,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "seed": 4,
    },
    {"temperature": 0.5, "top_p": 0.8, "min_p": 0.1, "seed": 5},
]


@pytest.mark.parametrize("quant", ["none", "int4"])  # at int4, the draft and the head are int8
def test_replay_gives_the_eager_tokens(pair, monkeypatch, quant):
    options = {"quant": quant}
    pretend_gpu(monkeypatch, capture=None)
    eager = load(*pair, **options)
    capture = pretend_gpu(monkeypatch)
    replayed = load(*pair, **options)
    assert "CUDA graphs" in replayed.info.path and "CUDA graphs" not in eager.info.path, replayed.info.notices

    origins = set()
    for number, k in enumerate([0, 1, 3, 4, 7, 16]):
        # The longer prompts cross from one attention window into the next.
        settings = {
            "prompt": "the lazy dog, " * [1, 26, 28][number % 3],
            "k": k,
            "limit": 24,
            "rule": ["exact", "coupled", "exact", "strict", "threshold", "coupled"][number],
            "trace": number != 2,
            **SAMPLINGS[number],
        }
        for drafter in ("model", "lookup"):
            before = capture.replays
            result = reply(replayed, drafter=drafter, **settings)
            expected = reply(eager, drafter=drafter, **settings)
            assert (result.ids, result.origins) == (expected.ids, expected.origins)
            if settings["trace"]:
                shares = [[token.trace.q for token in each.tokens] for each in (result, expected)]
                assert shares[0] == pytest.approx(shares[1], rel=1e-3)
            assert capture.replays - before >= 2 * result.stats.rounds
            origins.update(result.origins)
    assert len(origins) == 4


def test_new_numbers_and_prompt_lengths_capture_nothing_more(pair, monkeypatch):
    capture = pretend_gpu(monkeypatch)
    engine = load(*pair)

    def chat(length, k):
        reply(engine, "x" * length, k=k, limit=k + 2, temperature=0.1 + length / 500, seed=0)

    chat(10, 1)
    settled = capture.captures
    for number in range(34):
        chat(1 + number * 12, number % 17)
    assert capture.captures == settled


@pytest.mark.parametrize("context", [2, 100, 256, 300, 4096, 32768])
def test_windows_cover_the_context_and_double(context):
    windows = attention_windows(context)
    assert context + 32 <= windows[-1] < context + 48 and windows[0] <= 304
    assert all(window % 16 == 0 for window in windows)
    assert all(1 < longer / shorter < 2.3 for shorter, longer in pairwise(windows))


def test_attention_follows_the_filled_context(pair, monkeypatch):
    pretend_gpu(monkeypatch, capture=lambda work: work)
    engine, attend, windows = load(*pair), TorchKernels.attend, set()
    monkeypatch.setattr(
        TorchKernels, "attend", lambda *args: windows.add(args[-1].mask.shape[1]) or attend(*args)
    )
    reply(engine, "hello", k=3, limit=20)
    assert max(windows) == 256 < engine.info.context


@pytest.mark.parametrize(
    "mistake", [lambda x: x.sum().item(), lambda x: x + torch.tensor([1.0]), lambda x: x[x.argmax()]]
)
@torch.inference_mode()
def test_the_stand_in_refuses_what_a_real_capture_would(mistake):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="not permitted"):
        StandInCapture()(lambda: mistake(x))


# A CPU-only torch cannot index even a fake CUDA tensor. Mixing "meta" with the CPU is refused likewise.
FAKE_CARD = torch.device("cuda:0" if torch.backends.cuda.is_built() else "meta")


def test_fake_tensors_catch_a_device_mix_up_and_a_hidden_read():
    with FakeTensorMode():
        on_card = torch.ones(3, device=FAKE_CARD)
        with pytest.raises(RuntimeError, match="device"):
            on_card + torch.ones(3)
        with pytest.raises(RuntimeError, match="_local_scalar_dense"):
            bool(on_card.sum() > 0)


class EmptyWeights(Weights):
    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_on_fake_cuda_nothing_mixes_devices_and_a_round_reads_once(monkeypatch, quant):
    # A fake tensor has no values, so every other way of reading one raises.
    reads = []
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: reads.append(tensor) or [0] * len(tensor))
    device = Device(FAKE_CARD, "Fake", True, torch.bfloat16, no_triton="fake tensors")
    plan = Plan(GpuBackend(device, torch.bfloat16, FormatSet({})), Setting(quant, 300), 2, "")
    models = [ModelToLoad("fake", spec, EmptyWeights()) for spec in SHAPES["tiny"]]
    with FakeTensorMode():
        pair = load_pair(models, 1000, plan, Findings(), ignore_progress)
        for settings, speculation in zip(
            SAMPLINGS[::-1], [Speculation(2), Speculation(3, "lookup"), Speculation(0)] * 2, strict=True
        ):
            reads.clear()
            sampling = Sampling(**{"temperature": 0, **settings, "seed": None})  # meta has no generator
            steps = decode(
                pair,
                [0, 0, 0, 0],
                3,
                sampling,
                Steering(speculation),
                logprobs=settings.get("top_k"),
                trace=True,
            )
            rounds = [step for step in steps if isinstance(step, Outcome)]
            assert len(reads) == len(rounds) == 3
            assert bool(rounds[1].num_drafted) == bool(speculation.k)


def test_a_reply_captures_all_that_it_needs_before_its_first_round_is_timed(pair, monkeypatch):
    capture = pretend_gpu(monkeypatch)
    engine = load(*pair)
    monkeypatch.setattr(Stopwatch, "__init__", counting(capture, Stopwatch.__init__, starts := []))
    monkeypatch.setattr(Stopwatch, "stop", counting(capture, Stopwatch.stop, stops := []))
    before = capture.captures
    reply(engine, "the lazy dog, " * 4, k="auto", limit=30, temperature=0.5, top_k=5, seed=0)
    assert starts == stops and before < starts[0] == capture.captures <= before + 8


def counting(capture, method, counts):
    return lambda *arguments: counts.append(capture.captures) or method(*arguments)


def test_a_draft_that_sat_out_some_rounds_catches_up_in_graphs(pair, monkeypatch):
    pretend_gpu(monkeypatch)
    draft = load(*pair).pair.draft
    with torch.inference_mode():
        expected = draft.step.in_shapes()(Pass(torch.arange(90), 0, 1)).logits
        monkeypatch.setattr(StaticExecutor, "_run_directly", lambda *_: pytest.fail("an eager pass"))
        torch.testing.assert_close(draft.step(Pass(torch.arange(90), 0, 1)).logits, expected)


def test_no_graph_is_dropped_while_its_pool_is_in_use(pair, monkeypatch):
    """Dropping one frees cuBLAS's workspace under the others."""
    graphs = []

    class Graph:
        def __init__(self):
            graphs.append(weakref.ref(self))

        def pool(self):
            return (0, 1)

        def replay(self):
            pass

    fakes = {"CUDAGraph": Graph, "Stream": Mock(), "current_stream": Mock(), "synchronize": Mock()}
    fakes |= dict.fromkeys(["stream", "graph"], lambda *_, **__: nullcontext())
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    # These graphs replay nothing, so the check fails and every step that held one is thrown away.
    pretend_gpu(monkeypatch, new_capture=lambda: CudaCapture(torch.device("cpu")))
    engine = load(*pair)
    gc.collect()
    assert FastPath.GRAPHS not in engine.pair.fast_paths.active
    assert graphs and all(graph() for graph in graphs)
    del engine
    gc.collect()
    assert not any(graph() for graph in graphs)


def test_a_capture_is_divided_at_each_handoff_and_replays_the_cpus_work_between(monkeypatch):
    log = []
    fakes = {"Stream": Mock(), "current_stream": Mock(), "synchronize": Mock()}
    fakes["CUDAGraph"] = lambda: Mock(replay=lambda: log.append("graph"))
    fakes |= dict.fromkeys(["stream", "graph"], lambda *_, **__: nullcontext())
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)

    def work():
        for layer in range(2):
            hand_off(lambda layer=layer: log.append(layer))

    replay = CudaCapture(torch.device("cpu"))(work)
    assert log == [0, 1]  # from the warm-up alone
    replay()
    assert log[2:] == ["graph", 0, "graph", 1, "graph"]
