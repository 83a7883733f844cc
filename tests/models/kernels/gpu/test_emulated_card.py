"""The emulated card punishes what a real one would. Each fault is planted in one of our own kernels."""

import re

import pytest
import torch

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.gpu.tiles import TILES
from tests.support.backends import triton_on
from tests.support.card.driver import emulated
from tests.support.card.ptx import CardFault
from tests.support.pretend_gpu import StandInCapture

pytest.importorskip("triton")

CPU = torch.device("cpu")


@pytest.fixture
def card():
    with emulated(86) as emulation:
        yield emulation


@pytest.fixture
def kernels(card):
    return triton_on(CPU).kernels(NetworkPlan(SHAPES["tiny"][0], "int8"))


def multiply(kernels, x=None):
    matrix = TILES[8].store(torch.ones(70, 512), CPU, kernels.dtype)
    return kernels.linear(torch.ones(3, 512, dtype=kernels.dtype) if x is None else x, matrix)


def test_the_sound_kernel_passes(kernels):
    assert multiply(kernels).tolist() == [[512] * 70] * 3


@pytest.mark.parametrize(
    ("sound", "faulty", "complaint"),
    [
        (r"@%p\d+ (st\.global\.b16)", r"\1", "outside every tensor: st.global"),
        (r"bar\.sync\s+0;", "", "shared memory.* (with no barrier between|before its cp.async was awaited)"),
        (
            r"(cp\.async\.wait_group\s+\d+;)[^;]*bar\.sync\s+0;",
            r"\1",
            "another warp wrote|before its cp.async",
        ),
        (r"cp\.async\.wait_group\s+\d+;", "", "before its cp.async was awaited"),
        (r"(ld\.shared\S* [^\[]*\[ ?%r\d+) ?\]", r"\1+2]", "a misaligned address"),
        (r"\bxor\.b32", "vabsdiff.s32.s32.s32", "an instruction that the emulator lacks: vabsdiff"),
        (r"%tid\.x", "%clock", "an operand that the emulator lacks.*%clock"),
    ],
    ids=["mask", "barriers", "barrier after the wait", "wait", "alignment", "instruction", "register"],
)
def test_a_planted_fault_is_named(card, kernels, sound, faulty, complaint):
    card.edit = lambda name, ptx: re.sub(sound, faulty, ptx)
    with pytest.raises(CardFault, match=f"multiply_tiles has .*({complaint})"):
        multiply(kernels)


def test_a_sum_over_warps_needs_its_barriers(card, kernels):
    card.edit = lambda name, ptx: re.sub(r"bar\.sync\s+0;", "", ptx)
    x = torch.randn(1, 512, dtype=kernels.dtype)
    with pytest.raises(
        CardFault, match=r"norm_row has .*shared memory that another warp .* no barrier between"
    ):
        kernels.norm_linear(x, x[0], x)


def test_what_a_kernel_leaves_unwritten_is_nan(card, kernels):
    card.edit = lambda name, ptx: re.sub(r"@%p\d+ st\.global\.b16[^;]*;", "", ptx)
    assert multiply(kernels).isnan().all()


@torch.inference_mode()
def test_a_graph_replays_its_launches_on_the_addresses_that_it_captured(card, kernels):
    matrix = TILES[8].store(torch.ones(64, 64), CPU, kernels.dtype)
    inputs, out = [torch.ones(1, 64, dtype=kernels.dtype)], torch.zeros(1, 64)
    replay = StandInCapture()(lambda: out.copy_(kernels.linear(inputs[-1], matrix)))
    card.launches.clear()

    inputs[0].fill_(2)
    replay()
    assert out.unique().tolist() == [128] and card.launches == []
    inputs.append(inputs[0] + 1)  # a new tensor, where the old one should have been filled
    replay()
    assert out.unique().tolist() == [128]
    del inputs[0]
    with pytest.raises(RuntimeError, match="freed after its capture"):
        replay()
