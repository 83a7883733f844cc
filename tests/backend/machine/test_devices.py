"""What PyTorch and the driver say of a card decides which card is used, with which kernels and memory."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from draftlight_backend.machine import device
from draftlight_backend.machine.device import NVIDIA_BUILT_IN, PLAIN_PYTORCH, open_device

GB = 10**9


def card(name="card", gigabytes=8, major=8, is_integrated=False, arch=""):
    facts = {"total_memory": gigabytes * GB, "gcnArchName": arch, "uuid": "1234", "multi_processor_count": 28}
    return SimpleNamespace(name=name, major=major, is_integrated=is_integrated, **facts)


@pytest.fixture
def fit_cards(monkeypatch):
    """Gives a list, in which the limits that are set on PyTorch's share of a card collect."""

    def fit(*cards, hip=None, windows=False):
        limits = []
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(cards),
            "get_device_properties": cards.__getitem__,
            "set_device": lambda place: None,
            "mem_get_info": lambda place: (7 * GB, cards[place.index].total_memory),
            "memory_reserved": lambda place: 0,
            "set_per_process_memory_fraction": limits.append,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(device, "is_under_windows", lambda: windows)
        return limits

    return fit


def test_the_largest_separate_card_is_used_unless_one_is_named(fit_cards):
    fit_cards(card("built in", 64, is_integrated=True), card("small", 8), card("large", 24))
    assert (open_device("auto").name, open_device("cuda:1").name) == ("large", "small")
    assert open_device("cuda:0").shares_memory


@pytest.mark.parametrize(
    ("fitted", "hip", "dtype", "tensor_cores", "built_in"),
    [
        (card(major=7), None, torch.float16, False, PLAIN_PYTORCH),
        (card(major=12), None, torch.bfloat16, True, NVIDIA_BUILT_IN),
        (card(major=10, arch="gfx1030"), "7.1", torch.float16, False, PLAIN_PYTORCH),
        (card(major=11, arch="gfx1100"), "7.1", torch.bfloat16, True, PLAIN_PYTORCH),
    ],
)
def test_each_generation_gets_what_it_can_run(fit_cards, fitted, hip, dtype, tensor_cores, built_in):
    fit_cards(fitted, hip=hip)
    found = open_device("auto")
    assert (found.dtype, found.tensor_cores, found.built_in) == (dtype, tensor_cores, built_in)


@pytest.mark.parametrize(("available", "free"), [(3 * GB, 3 * GB), (14 * GB, 10 * GB)])
def test_a_mac_leaves_other_programs_their_memory(monkeypatch, available, free):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * GB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: GB)
    monkeypatch.setattr(device.psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    assert open_device("mps").free_bytes == free


def test_a_card_too_old_for_triton_says_so(fit_cards):
    pytest.importorskip("triton")
    fit_cards(card(major=6))
    assert "compute capability 7.0" in open_device("auto").no_triton


@pytest.mark.parametrize(("reported", "free"), [("4096\n", 4096 << 20), ("[N/A]\n", 7 * GB)])
def test_windows_is_held_to_the_memory_that_the_driver_calls_free(fit_cards, monkeypatch, reported, free):
    limits = fit_cards(card(), windows=True)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=reported))
    assert open_device("auto").free_bytes == free
    assert limits == [pytest.approx(free / (8 * GB))]
