"""Where two ways of running might each be the faster, a trial decides. Its clock is scripted here."""

import pytest
import torch

from draftlight_backend.loading import probe, speed_trial
from draftlight_backend.loading.probe import probe_machine
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running import tuning
from draftlight_backend.running.steps.eager import EagerStep
from draftlight_models.config.shapes import shape
from draftlight_models.kernels.gpu.kernel_set import triton_kernel_set
from draftlight_models.weights.assembly import load_transformer
from draftlight_models.weights.checkpoint import RandomWeights
from tests.support.pretend_gpu import pretend_gpu

SPEC = shape("llama", 1024, 256, 512, 1, 4, 2, 64, 4096)
CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """The trial really runs its passes, and takes their times from this list: the GPU's, then the CPU's."""
    milliseconds = []

    def times_ms(work, device):
        work()
        return [milliseconds.pop(0)]

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(probe, "trial_speeds", speed_trial.trial_speeds)
    monkeypatch.setattr(speed_trial, "TRIAL_SPEC", SPEC)
    monkeypatch.setattr(speed_trial, "times_ms", times_ms)
    monkeypatch.setattr(speed_trial, "_results_folder", lambda: tmp_path / "trials")
    return milliseconds


def test_a_slower_gpu_gives_way_to_the_cpu_kernels_and_says_so(clock):
    clock += [9, 4]
    machine = probe_machine(LoadOptions())
    assert machine.pool and not machine.device.is_gpu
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


@pytest.mark.parametrize(("widened_ms", "chosen"), [(10, 16), (70, 64), (500, 128)])
def test_an_older_card_multiplies_directly_while_that_is_faster(monkeypatch, widened_ms, chosen):
    pytest.importorskip("triton")
    kernel_set = triton_kernel_set(matrix_units=False)
    kernels = kernel_set.build(SPEC, CPU, torch.float16, kernel_set.formats_for("int4", is_draft=False))
    eager = EagerStep(load_transformer(RandomWeights(CPU), SPEC, kernels), 16, CPU)

    def times_ms(work, device, **_):
        rows = len(work.args[0])
        return [rows if rows <= kernels.most_direct_rows else widened_ms]

    monkeypatch.setattr(tuning, "times_ms", times_ms)
    tuning.choose_direct_rows(eager)
    assert kernels.most_direct_rows == chosen
