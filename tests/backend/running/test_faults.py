"""A card that faults, or a check that kills the app, must leave a working app at the next start."""

import os
import subprocess
import sys

import pytest
import torch

from draftlight_backend.loading import probe
from draftlight_backend.machine import device, faults
from draftlight_backend.machine.findings import FastPath
from draftlight_backend.measure.doctor import diagnose
from draftlight_backend.requests import LoadOptions
from draftlight_backend.running import fast_paths
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import ignore_progress
from tests.support.planted import plant
from tests.support.replies import load, reply

ILLEGAL = "CUDA error: an illegal memory access was encountered"
EVERY_PATH = "Triton kernels, CUDA graphs"


@pytest.fixture
def card(monkeypatch):
    """After its `fault`, every call fails until its `restart`, as CUDA's do."""

    class Card:
        kernels = plant(monkeypatch, capture=lambda work: work)
        has_faulted = False

        def fault(self, *arguments):
            self.has_faulted = True
            raise RuntimeError(ILLEGAL)

        def synchronize(self, place):
            if self.has_faulted:
                raise RuntimeError(ILLEGAL)

        def restart(self):
            self.has_faulted = False
            monkeypatch.setattr(faults, "THIS_START", faults.THIS_START + "+")

    monkeypatch.setattr(device, "synchronize", (card := Card()).synchronize)
    return card


@pytest.mark.parametrize(
    ("module", "check", "running"),
    [
        (probe, "check_triton", "PyTorch kernels, CUDA graphs"),
        (fast_paths, "check_kernels", "PyTorch kernels, CUDA graphs"),
        (fast_paths, "check_graphs", "Triton kernels"),
    ],
)
def test_the_next_start_skips_the_check_that_faulted(pair, card, monkeypatch, module, check, running):
    monkeypatch.setattr(module, check, card.fault)
    with pytest.raises(DraftlightError, match=r"faulted \(CUDA error: an illegal.*Start Draftlight again"):
        load(*pair)
    card.restart()
    engine = load(*pair)
    (notice,) = engine.info.notices
    assert engine.info.path.endswith(running) and ILLEGAL in notice and "doctor" in notice
    assert len(reply(engine, k=3, limit=5).ids) == 5


def test_a_fault_in_the_first_check_needs_no_restart(pair, card, monkeypatch):
    monkeypatch.setattr(probe, "check_device", card.fault)
    for _ in range(2):
        info = load(*pair).info
        assert info.path.startswith("CPU") and ILLEGAL in info.notices[0]
        card.restart()
        monkeypatch.setattr(probe, "check_device", lambda *_: pytest.fail("it ran again"))


def test_one_fault_costs_one_start_and_a_second_lasts_until_doctor(pair, card):
    def start_with_triton():
        card.restart()
        engine = load(pair[0])
        return engine if engine.info.path.endswith(EVERY_PATH) else None

    def fault_in_a_reply(engine):
        engine.pair.sampler.judge = card.fault  # it shows at some later call
        for _ in range(2):
            with pytest.raises(DraftlightError, match="it will run without the Triton kernels"):
                reply(engine, limit=3)

    fault_in_a_reply(start_with_triton())
    assert not start_with_triton()
    fault_in_a_reply(start_with_triton())
    assert not start_with_triton() and not start_with_triton()
    assert diagnose(LoadOptions(str(pair[0]), load_draft=False), ignore_progress)["running"].endswith(
        EVERY_PATH
    )
    assert start_with_triton()


@pytest.mark.parametrize(
    ("ending", "is_skipped"),
    [("os._exit(139)", True), ("faults.excuse_running_checks(); os._exit(0)", False)],
)
def test_a_check_that_kills_the_app_is_skipped_but_not_one_that_the_user_quits(ending, is_skipped):
    script = f"""
import os, types
from draftlight_backend.machine import faults
with faults.watching(types.SimpleNamespace(name="card"), faults.FastPath.TRITON):
    {ending}
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    reason = faults.reason_to_skip(device.Device(torch.device("cpu"), "card"), FastPath.TRITON)
    assert reason == ("the app died while it checked this; `doctor` tries again" if is_skipped else None)


def test_no_compile_touches_neither_triton_nor_graphs(pair, card, monkeypatch):
    monkeypatch.setattr(probe, "check_triton", card.fault)
    monkeypatch.setattr(fast_paths, "check_graphs", card.fault)
    info = load(*pair, compile=False).info
    assert info.path.endswith("PyTorch kernels")
    assert ["--no-compile was given" in notice for notice in info.notices] == [True, True]


def test_a_check_that_another_start_is_still_running_is_no_fault(pair, card, monkeypatch):
    check = fast_paths.check_graphs

    def start_another(*arguments):
        monkeypatch.setattr(fast_paths, "check_graphs", check)
        card.restart()
        assert load(*pair).info.path.endswith(EVERY_PATH)
        return check(*arguments)

    monkeypatch.setattr(fast_paths, "check_graphs", start_another)
    for _ in range(2):
        assert load(*pair).info.path.endswith(EVERY_PATH)
        card.restart()
