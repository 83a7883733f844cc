"""Where two ways of running might each be the faster, a trial decides. Its clock is scripted here."""

import pytest
import torch

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.loading import probe, speed_trial
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.machine.device import APPLE_BUILT_IN
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running import tuning
from draftlight_backend.running.selfcheck.probes import random_step
from draftlight_models.config.shapes import shape
from tests.support.backends import triton_on
from tests.support.pretend_gpu import pretend_gpu

SPEC = shape("llama", 1024, 256, 512, 1, 4, 2, 64, 4096)
CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """The trial really runs its passes, and takes their times from this list: the GPU's, then the CPU's."""
    milliseconds = []

    def least_seconds(works, device):
        works[0]()
        return [milliseconds.pop(0) / 1000]

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(probe, "trial_speeds", speed_trial.trial_speeds)
    monkeypatch.setattr(speed_trial, "TRIAL_SPEC", SPEC)
    monkeypatch.setattr(speed_trial, "least_seconds", least_seconds)
    monkeypatch.setattr(speed_trial, "_results_folder", lambda: tmp_path / "trials")
    return milliseconds


def test_a_slower_gpu_gives_way_to_the_cpu_kernels_and_says_so(clock):
    clock += [9, 4]
    machine = probe_machine(LoadOptions())
    assert machine.backends[0].runs_blocks and not machine.device.is_gpu
    assert machine.reason == (
        "The CPU is used because it is faster. A trial pass took 9.0 ms on Pretend GPU and 4.0 ms on the CPU."
    )
    assert "uses the GPU all the same" in machine.findings.notices[-1]
    assert probe_machine(LoadOptions(device="cpu")).device.is_gpu  # a named device is not put to the trial


def test_the_result_is_kept_until_it_is_forgotten(clock):
    clock += [4, 5, 5, 4]
    assert probe_machine(LoadOptions()).device.is_gpu and probe_machine(LoadOptions()).device.is_gpu
    speed_trial.forget_trials()
    assert not probe_machine(LoadOptions()).device.is_gpu


@pytest.mark.parametrize(("padded_ms", "pads_from"), [(1, 2), (5, 8), (20, 12)])
def test_a_mac_pads_a_short_pass_only_where_that_is_faster(monkeypatch, padded_ms, pads_from):
    def least_seconds(works, device, **_):
        return [padded_ms if len(work()) == 12 else len(work()) for work in works]

    monkeypatch.setattr(tuning, "TIMED_MATRIX", (64, 64))
    monkeypatch.setattr(tuning, "least_seconds", least_seconds)
    offered = tuning.with_faster_padding(APPLE_BUILT_IN, CPU, torch.float32)
    assert offered.formats[8].store(torch.ones(64, 64), CPU, torch.float32).pads_from == pads_from


@pytest.mark.parametrize(("widened_ms", "chosen"), [(10, 16), (70, 64), (500, 128)])
def test_an_older_card_multiplies_directly_while_that_is_faster(monkeypatch, widened_ms, chosen):
    pytest.importorskip("triton")
    network = random_step(
        triton_on(CPU, torch.float16, tensor_cores=False), NetworkPlan(SPEC, "int4"), 16
    ).network
    kernels = network.kernels

    def least_seconds(works, device, **_):
        rows = len(works[0].args[0])
        return [rows if rows <= kernels.most_direct_rows else widened_ms]

    monkeypatch.setattr(tuning, "least_seconds", least_seconds)
    tuning.choose_direct_rows(network)
    assert kernels.most_direct_rows == chosen
