"""Buckets, buffers and replay, against a stand-in graph; and device discipline, on fake CUDA tensors."""

from itertools import pairwise

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from draftlight_backend.loading.networks import ModelToLoad, load_pair
from draftlight_backend.machine.budget import Setting
from draftlight_backend.machine.device import Device
from draftlight_backend.machine.findings import Findings
from draftlight_backend.machine.plan import Plan
from draftlight_backend.requests import Sampling, Speculation, Steering
from draftlight_backend.running.steps.static import ROW_COUNTS, StaticStep, attention_windows
from draftlight_backend.speculation.decode import decode
from draftlight_backend.speculation.outcome import Outcome
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.pytorch import TorchKernels
from draftlight_models.network.transformer import run_layer
from draftlight_models.progress import ignore_progress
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


@pytest.mark.parametrize("quant", ["none", "int8", "int4"])
def test_replay_gives_the_eager_tokens(pair, monkeypatch, quant):
    options = {"quant": quant, "compile": False}
    pretend_gpu(monkeypatch, capture=None, no_triton="none here")
    eager = load(*pair, **options)
    capture = pretend_gpu(monkeypatch, no_triton="none here").capture
    replayed = load(*pair, **options)
    assert "CUDA graphs" in replayed.info.path and "eager" in eager.info.path, replayed.info.notices

    origins = set()
    for number, k in enumerate([0, 1, 3, 4, 7, 16]):
        # The longer prompts cross from one attention window into the next.
        settings = {
            "prompt": "the lazy dog, " * [1, 26, 28][number % 3],
            "k": k,
            "limit": 40,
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
    capture = pretend_gpu(monkeypatch).capture
    engine = load(*pair, compile=False)

    def chat(length, k):
        reply(engine, "x" * length, k=k, limit=k + 2, temperature=0.1 + length / 500, seed=0)

    for k in range(17):
        chat(10, k)
    settled = capture.captures
    for number in range(100):
        chat(1 + number * 4, number % 17)
    assert capture.captures == settled


@pytest.mark.parametrize("context", [2, 100, 256, 300, 4096, 32768])
def test_windows_cover_the_context_and_double(context):
    windows = attention_windows(context)
    assert context + 16 <= windows[-1] < context + 32 and windows[0] <= 288
    assert all(window % 16 == 0 for window in windows)
    assert all(1 < longer / shorter < 2.3 for shorter, longer in pairwise(windows))


def test_attention_follows_the_filled_context(pair, monkeypatch):
    pretend_gpu(monkeypatch, capture=lambda work: work)
    engine, attend, windows = load(*pair, compile=False), TorchKernels.attend, set()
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


class EmptyWeights:
    def read(self, name, *shape):
        return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("quant", ["none", "int8", "int4"])
@pytest.mark.parametrize("static", [False, True], ids=["eager", "static"])
def test_on_fake_cuda_nothing_mixes_devices_and_a_round_reads_once(monkeypatch, quant, static):
    # A fake tensor has no values, so every other way of reading one raises.
    reads = []
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: reads.append(tensor) or [0] * len(tensor))
    device = Device(FAKE_CARD, "Fake", True, torch.bfloat16, no_triton="fake tensors")
    plan = Plan(device, torch.bfloat16, Setting(quant, 300), 2, None, "never", "")
    models = [ModelToLoad("fake", spec, EmptyWeights()) for spec in SHAPES["tiny"]]
    with FakeTensorMode():
        pair = load_pair(models, 1000, plan, Findings(), ignore_progress)
        for runner, rows in zip((pair.target, pair.draft), ROW_COUNTS, strict=True):
            runner.step = StaticStep(runner.step, rows, run_layer, None) if static else runner.step
        for settings, speculation in zip(
            SAMPLINGS[::-1], [Speculation(2), Speculation(3, "lookup"), Speculation(0)] * 2, strict=True
        ):
            reads.clear()
            sampling = Sampling(**{"temperature": 0, **settings})
            steps = decode(
                pair,
                [0, 0, 0, 0],
                3,
                sampling,
                Steering(speculation),
                logprobs=settings.get("top_k"),
                trace=static,
            )
            rounds = [step for step in steps if isinstance(step, Outcome)]
            assert len(reads) == len(rounds) == 3
            assert bool(rounds[1].num_drafted) == bool(speculation.k)


def test_a_round_that_waits_for_a_gpus_prefill_is_no_baseline(pair, monkeypatch):
    pretend_gpu(monkeypatch, capture=None)
    engine, contexts = load(*pair, compile=False), []
    monkeypatch.setattr(
        engine.pair.chooser.plain_speed, "record", lambda context, seconds: contexts.append(context)
    )
    prompt = len(reply(engine, limit=3).prompt_ids)
    assert contexts == [prompt + 1, prompt + 2]
