"""Planted faults: the app steps down one level, goes on chatting and says why."""

import subprocess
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
from draftlight_models.kernels.gpu.kernel_set import KernelSet
from draftlight_models.kernels.gpu.quantised import QuantisedKernels
from draftlight_models.network.transformer import run_layer
from tests.support.pretend_gpu import StandInCapture, pretend_gpu
from tests.support.replies import Reply, load, reply, request

CHAT = {"prompt": "the lazy dog", "limit": 24, "temperature": 0.5, "seed": 3}
WITHOUT_TRITON = "PyTorch kernels, CUDA graphs"


class StandInTriton(QuantisedKernels):
    """PyTorch's operations take the place of Triton's, whose interpreter is too slow for whole replies."""

    def reference(self):
        return QuantisedKernels(self.spec, self.device, self.dtype, self.formats)


def plant(monkeypatch, operations=None, **device_changes):
    """A GPU on which every fast path works, apart from what the caller replaces."""
    kernels = type("Planted", (StandInTriton,), operations or {})
    build = KernelSet.build
    monkeypatch.setattr(
        KernelSet, "build", lambda self, *given: kernels(*given) if self.is_triton else build(self, *given)
    )
    monkeypatch.setattr(probe, "prepare_triton", lambda: None)
    monkeypatch.setattr(fast_paths, "choose_direct_rows", lambda eager: None)
    pretend_gpu(monkeypatch, no_triton=None, **device_changes)
    return kernels


@pytest.fixture(scope="module")
def expected(pair):
    with pytest.MonkeyPatch.context() as patch:
        pretend_gpu(patch, capture=None)
        return reply(load(*pair), k=3, **CHAT).tokens


def failing(*arguments):
    raise RuntimeError("planted failure\nwith a second line")


def only_the_first_row_right(self, x, matrix):
    return QuantisedKernels.linear(self, x[:1].expand_as(x), matrix)


def blind_past_256_keys(self, *arguments):
    placement = QuantisedKernels.place(self, *arguments)
    placement.mask[:, 256:] = False
    return placement


def siblings_see_each_other(self, layout, *rest):
    return QuantisedKernels.place(self, torch.stack([layout[0], layout[1], layout[2] | -1]), *rest)


def not_a_number(self, residual, x, matrix):
    return residual * torch.nan


def stale_capture(work):
    work()
    return lambda: None


@pytest.mark.parametrize(
    ("fault", "path", "cause", "running"),
    [
        ({}, None, None, "Triton kernels, CUDA graphs"),
        ({"operations": {"linear": only_the_first_row_right}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"operations": {"linear": failing}}, "Triton kernels", "planted failure", WITHOUT_TRITON),
        ({"operations": {"place": blind_past_256_keys}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"operations": {"place": siblings_see_each_other}}, "Triton kernels", "differ", WITHOUT_TRITON),
        ({"operations": {"add_linear": not_a_number}}, "Triton kernels", "nan", WITHOUT_TRITON),
        ({"capture": failing}, "graphs", "planted failure", "Triton kernels"),
        ({"capture": stale_capture}, "graphs", "other tokens", "Triton kernels"),
    ],
)
def test_a_fault_at_load_costs_only_its_own_path(pair, expected, monkeypatch, fault, path, cause, running):
    plant(monkeypatch, **fault)
    engine = load(*pair)
    assert engine.info.path == f"Pretend GPU, float32, {running}"
    assert [check.path for check in engine.info.checks if check.result == "failed"] == [path] * bool(path)
    assert [path in notice and cause in notice for notice in engine.info.notices] == [True] * bool(path)
    assert reply(engine, k=3, **CHAT).tokens == expected


@pytest.mark.parametrize("layer", [lambda *given: run_layer(*given) * 1.05, failing])
def test_a_faulty_compiled_layer_gives_way_to_the_eager_one(pair, expected, monkeypatch, layer):
    monkeypatch.setattr(fast_paths, "compile_layer", lambda: layer)
    engine = load(*pair, quant="none", compile=True)
    assert "eager" in engine.info.path and engine.info.notices[0].startswith("Running uncompiled")
    assert reply(engine, k=3, **CHAT).tokens == expected


def test_a_stale_replay_of_the_model_alone_is_caught(pair, monkeypatch):
    sound = StandInCapture()
    plant(monkeypatch, capture=lambda work: (stale_capture if "StaticStep" in repr(work) else sound)(work))
    (notice,) = load(*pair).info.notices
    assert "without CUDA graphs" in notice and "differ from the reference" in notice


def reply_with_a_fault_after_two_rounds(engine, cause_fault):
    steering = Steering(Speculation(3))
    events = []
    for event in engine.reply(request("the lazy dog", limit=30), steering):
        events.append(event)
        if isinstance(event, Round) and event.stats.rounds == 2:
            cause_fault()
            steering.speculation = Speculation(7)
    return Reply(events)


def test_a_capture_that_fails_in_the_middle_of_a_reply_does_not_end_it(pair, monkeypatch):
    captures = [StandInCapture()]
    plant(monkeypatch, capture=lambda work: captures[-1](work))
    engine = load(*pair)
    result = reply_with_a_fault_after_two_rounds(engine, lambda: captures.append(failing))
    assert result.ids == reply(load(*pair), "the lazy dog", limit=30).ids
    assert result.notices == ["Running without CUDA graphs. What failed: graphs (planted failure)."]
    assert engine.info.path.endswith("Triton kernels") and engine.info.notices == tuple(result.notices)


def test_nan_from_the_kernels_turns_off_the_kernels_alone(pair, monkeypatch):
    kernels = plant(monkeypatch, capture=lambda work: work)
    engine = load(*pair)
    before = reply(engine, "the lazy dog", limit=30).ids
    result = reply_with_a_fault_after_two_rounds(engine, lambda: setattr(kernels, "add_linear", not_a_number))
    assert result.ids == before
    assert len(result.notices) == 1 and engine.info.path.endswith(WITHOUT_TRITON)


def test_nan_from_float16_names_the_cure_and_turns_nothing_off(pair, monkeypatch):
    plant(monkeypatch, capture=lambda work: work, dtype=torch.float16)
    engine = load(*pair)
    before = reply(engine, limit=5).ids
    gain = engine.pair.target.step.network.layers[0].mlp_norm
    with torch.inference_mode():
        gain *= 2**14
        with pytest.raises(DraftlightError, match=r"overflow float16\. Try --dtype bfloat16"):
            reply(engine, limit=5)
        gain /= 2**14
    assert engine.info.path.endswith("Triton kernels, CUDA graphs") and reply(engine, limit=5).ids == before


def test_a_gguf_file_keeps_its_numbers_on_the_gpu_and_is_checked(pair, monkeypatch, tmp_path):
    pytest.importorskip("gguf")
    from tests.support.gguf_files import write_gguf

    file = write_gguf(pair[0], tmp_path / "model.gguf", "Q5_1")
    plant(monkeypatch)
    widened = reply(load(file, quant="none"), limit=12)
    engine = load(file, pair[1])
    assert engine.info.path == "Pretend GPU, Q5_1, Triton kernels, CUDA graphs" and not engine.info.notices
    assert reply(engine, k=3, limit=12).ids == widened.ids


def test_without_triton_the_graphs_wrap_pytorchs_kernels(pair, monkeypatch):
    pretend_gpu(monkeypatch, no_triton="Triton is not installed")
    info = load(*pair).info
    assert info.path == f"Pretend GPU, float32, {WITHOUT_TRITON}"
    assert info.notices == ("Running on PyTorch's slower kernels: Triton is not installed.",)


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
    ("build", "advice"),
    [(None, "CPU-only.*launch.py setup"), ("13.0", r"driver \(535.1\) supports CUDA 13.0")],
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
