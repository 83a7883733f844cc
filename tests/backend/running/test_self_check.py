"""Planted faults: the app steps down one level, goes on chatting and says why."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from draftlight_backend.events import Round
from draftlight_backend.loading import probe
from draftlight_backend.machine import device
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.running import fast_paths
from draftlight_models.errors import DraftlightError
from draftlight_models.kernels.cpu.native import NativeKernels
from draftlight_models.kernels.gpu.formats import reference_linear
from draftlight_models.network.transformer import run_layer
from tests.support.pretend_gpu import StandInCapture, pretend_gpu
from tests.support.replies import Reply, load, reply, request

CHAT = {"prompt": "the lazy dog", "limit": 24, "temperature": 0.5, "seed": 3}


def plant(monkeypatch, linear=reference_linear, layer=run_layer, **device_changes):
    """A GPU on which every fast path works, apart from what the caller replaces."""
    module = SimpleNamespace(triton_linear=linear)
    monkeypatch.setitem(sys.modules, "draftlight_models.kernels.gpu.triton_matmul", module)
    monkeypatch.setattr(fast_paths, "compile_layer", lambda: layer)
    return pretend_gpu(monkeypatch, **device_changes)


@pytest.fixture(scope="module")
def expected(pair):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch, capture=None, no_triton="none here")
        return reply(load(*pair, quant="int4"), k=3, **CHAT).tokens


def failing(*arguments):
    raise RuntimeError("planted failure\nwith a second line")


def only_the_first_row_right(x, matrix):
    return reference_linear(x[:1].expand_as(x), matrix)


def stale_capture(work):
    work()
    return lambda: None


def cache_spoiling_layer(*arguments):
    arguments[-1].values.fill_(torch.nan)
    return run_layer(*arguments)


@pytest.mark.parametrize(
    ("fault", "path", "cause", "running"),
    [
        ({}, None, None, "Triton kernel, compiled, CUDA graphs"),
        ({"linear": only_the_first_row_right}, "quantised kernel", "differ", "compiled, CUDA graphs"),
        ({"linear": failing}, "quantised kernel", "planted failure", "compiled, CUDA graphs"),
        ({"capture": failing}, "graphs", "planted failure", "Triton kernel, compiled"),
        ({"capture": stale_capture}, "graphs", "other tokens", "Triton kernel, compiled"),
        (
            {"layer": lambda *given: run_layer(*given) * 1.05},
            "compiled",
            "differ",
            "Triton kernel, CUDA graphs",
        ),
        ({"layer": cache_spoiling_layer}, "compiled", "nan", "Triton kernel, CUDA graphs"),
    ],
)
def test_a_fault_at_load_costs_only_its_own_path(pair, expected, monkeypatch, fault, path, cause, running):
    plant(monkeypatch, **fault)
    engine = load(*pair, quant="int4", compile=True)
    assert engine.info.path == f"Pretend GPU, int4, {running}"
    assert [check.path for check in engine.info.checks if check.result != "passed"] == (
        [path] if path else []
    )
    assert [path in notice and cause in notice for notice in engine.info.notices] == ([True] if path else [])
    assert reply(engine, k=3, **CHAT).tokens == expected


def test_a_stale_replay_of_the_model_alone_is_caught(pair, monkeypatch):
    sound = StandInCapture()
    plant(monkeypatch, capture=lambda work: (stale_capture if "StaticStep" in repr(work) else sound)(work))
    (notice,) = load(*pair, compile=False).info.notices
    assert "without CUDA graphs" in notice and "differ from the reference" in notice


def test_a_capture_that_fails_in_the_middle_of_a_reply_does_not_end_it(pair, monkeypatch):
    captures = [StandInCapture()]
    plant(monkeypatch, capture=lambda work: captures[-1](work))
    engine, steering, events = load(*pair, compile=False), Steering(Speculation(3)), []
    for event in engine.reply(request("the lazy dog", limit=30), steering):
        events.append(event)
        if isinstance(event, Round) and event.stats.rounds == 2:
            captures.append(failing)
            steering.speculation = Speculation(7)
    result = Reply(events)
    assert result.ids == reply(load(*pair, compile=False), "the lazy dog", limit=30).ids
    assert result.notices == ["Running without CUDA graphs. What failed: graphs (planted failure)."]
    assert engine.info.path.endswith("eager") and engine.info.notices == tuple(result.notices)


def test_without_triton_the_graphs_wrap_eager_code(pair, monkeypatch):
    pretend_gpu(monkeypatch, no_triton="Triton is not installed")
    info = load(*pair).info
    assert (info.path, info.compiling) == ("Pretend GPU, float32, CUDA graphs", None)
    assert info.notices == ("Running uncompiled: Triton is not installed.",)


def test_a_gpu_that_cannot_compute_gives_way_to_the_cpu(pair, monkeypatch):
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(probe, "check_device", failing)
    info = load(*pair).info
    assert info.path.startswith("CPU, int8") and info.notices[0].startswith("Running on the CPU")


def test_wrong_cpu_kernels_give_way_to_pytorch(pair, monkeypatch):
    store_gated = NativeKernels.store_gated
    monkeypatch.setattr(NativeKernels, "store_gated", lambda self, gate, up: store_gated(self, up, gate))
    info = load(*pair).info
    assert "float32" in info.path and "CPU kernels (its results differ" in info.notices[0]


@pytest.mark.parametrize(
    ("build", "advice"), [(None, "CPU-only build"), ("13.0", r"driver \(535.1\) supports CUDA 13.0")]
)
def test_an_nvidia_card_that_torch_cannot_use_is_noticed(monkeypatch, build, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="GeForce RTX 4090, 535.1\n")
    )
    with pytest.raises(DraftlightError, match=f"no device cuda.*RTX 4090.*{advice}"):
        device.check_device_name("cuda")
