"""The Triton kernels compile for each generation of card, and its launcher builds with no system compiler."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from draftlight_backend.backends.interface import NetworkPlan
from draftlight_backend.running.selfcheck.kernels import CHECKED_ROWS
from draftlight_models.config.layers import AttentionSpec, ExpertsSpec
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.cpu.build import KernelBuildError
from draftlight_models.kernels.gpu.tiles import TILE_TYPES, empty_tiles
from draftlight_models.kernels.gpu.triton import toolchain
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights, ExpertWeights, PostNorm
from draftlight_models.kernels.kv_cache import MAX_TREE_ROWS, Backlog, MaskSpec
from tests.support.backends import triton_on
from tests.support.card.assembly import main_loop, spilled, uses_tensor_cores
from tests.support.card.driver import emulated
from tests.support.traffic import LAUNCHED

triton = pytest.importorskip("triton")

CPU = torch.device("cpu")
# Each generation gets the shapes and types that are the hardest for it, and sm_86 gets every type.
BY_ARCH = {
    75: (["qwen3-8b", "qwen3.5-9b", "gemma-4-e2b", "gpt-oss-20b"], ["Q6_K"]),
    80: (["qwen3-8b"], ["int8", "Q5_1"]),
    86: (["qwen3-8b", "qwen3.5-9b", "gemma-4-e2b", "gpt-oss-20b"], ["Q4_K", *TILE_TYPES]),
    89: (["qwen3-8b"], ["int4", "Q6_K"]),
    90: (["qwen3-8b"], ["int4", "Q4_K", "Q6_K", "Q8_0"]),
    120: (["qwen3-8b"], ["Q4_K"]),
    "gfx1100": (["qwen3-8b"], ["int8", "Q4_K", "Q6_K"]),
}
# These are for 32 weights, by type or else by bits. A second field or a codebook may take up to 260.
MOST_INSTRUCTIONS = {2: 190, 3: 260, 4: 190, 5: 260, 6: 260, 8: 150, "int4": 140}
MOST_INSTRUCTIONS |= dict.fromkeys(["IQ4_NL", "IQ4_XS", "MXFP4"], 260)


def kernels_on(arch, shape="qwen3-8b"):
    spec = SHAPES[shape][0]
    dtype = torch.bfloat16 if arch != 75 else torch.float32 if spec.overflows_float16 else torch.float16
    return triton_on(CPU, dtype, tensor_cores=arch != 75).kernels(NetworkPlan(spec, "none"))


def multiply(kernels, name, rows):
    kernels.linear(torch.zeros(rows, 1024, dtype=kernels.dtype), empty_tiles(name, 128, 1024, CPU))


def route(kernels, name, rows):
    """With biases, scales and a shared expert's gate, it has all that any mixture has."""
    spec = ExpertsSpec(128, 8, 1024, clamped=True)
    x = torch.zeros(rows, 1024, dtype=kernels.dtype)
    matrix = x if name == "floats" else empty_tiles(name, 64, 1024, CPU)
    kernels.experts(spec, x, x[0], ExpertWeights(x.new_zeros(129, 1024), *[matrix] * 3, *[x] * 5), x)


def launch_layer(kernels, rows, int8=False):
    """The launches are the product's own, so the constants and alignments are those that a card gets."""
    gain = torch.zeros(kernels.spec.hidden, dtype=kernels.dtype)
    x = gain.repeat(rows, 1)
    kernels.norm_gated(x, gain, gain.repeat(128, 1))
    if kernels.spec.post_norms:
        kernels.add_normed(x, x, PostNorm(gain, gain, gain))
    layout = torch.zeros(3, rows, dtype=torch.int64)
    for spec in set(kernels.spec.mixers):
        projected = gain.new_zeros(rows, spec.projected)
        placement = kernels.place(layout, 0, MaskSpec(spec.window, spec.window), Backlog(layout[0], 0, 0))
        if isinstance(spec, AttentionSpec):
            cache = kernels.new_cache(spec, 16, int8)
            weights = AttentionWeights(None, gain, gain if spec.sinks else None)
            kernels.attend(spec, projected, weights, gain, cache, placement)
        else:
            cache = kernels.new_delta_cache(spec, 16)
            kernels.delta_rule(spec, projected, DeltaWeights(gain, gain, gain), cache, placement)
        kernels.move_slots([cache], layout.new_zeros(2, MAX_TREE_ROWS))


@pytest.mark.parametrize(
    "arch",
    [each if each in (75, 86, 120) else pytest.param(each, marks=pytest.mark.thorough) for each in BY_ARCH],
)
def test_every_kernel_compiles_without_spills_and_within_shared_memory(monkeypatch, arch):
    monkeypatch.setattr(torch.version, "hip", None if isinstance(arch, int) else "any")
    shapes, types = BY_ARCH[arch]
    with emulated(arch, executes=False) as card:  # Triton refuses a launch that needs too much shared memory
        for rows in CHECKED_ROWS:
            for shape in shapes:
                launch_layer(kernels_on(arch, shape), rows)
            launch_layer(kernels_on(arch), rows, int8=True)
            for name in types:
                multiply(kernels_on(arch), name, rows)
            for name in (types[0], "floats"):
                route(kernels_on(arch), name, rows)
    kernels = set(card.launches)
    heavy = {"multiply_tiles", "multiply_experts", "attend_to_split"}
    assert (LAUNCHED if shapes[1:] else heavy) <= {kernel.name for kernel in kernels} <= LAUNCHED
    assert [kernel for kernel in kernels if spilled(kernel)] == []
    assert arch == 75 or all(uses_tensor_cores(kernel) for kernel in kernels if kernel.name in heavy)


@pytest.mark.parametrize(
    ("name", "launch"),
    [*((name, multiply) for name in TILE_TYPES), ("Q4_K", route), ("MXFP4", route), ("IQ4_XS", route)],
)
def test_the_loop_for_eight_rows_is_lean_and_waits_for_no_load_of_its_own(name, launch):
    with emulated(86, executes=False) as card:
        launch(kernels_on(86), name, 8)
    loop = main_loop(next(kernel for kernel in card.launches if kernel.name.startswith("multiply")))
    opcodes = [re.match(r"\w+", line)[0] for line in loop]
    print(f"\n{name}: {len(loop)} instructions")
    assert opcodes.count("HMMA") == 4  # so an iteration takes one tile: 32 weights for each thread
    assert len(loop) <= MOST_INSTRUCTIONS.get(name, MOST_INSTRUCTIONS[TILE_TYPES[name].bits])
    # Every load is an asynchronous copy, and a wait leaves at least a whole iteration's on their way.
    left_on_their_way = [int(line.rpartition(", ")[2], 16) for line in loop if line.startswith("DEPBAR")]
    assert opcodes.count("LDG") <= 8 * bool(TILE_TYPES[name].grid_bits)  # but a grid stays in the cache
    assert min(left_on_their_way) >= opcodes.count("LDGDEPBAR") > 0


@pytest.mark.parametrize(("cuda", "assembler"), [("12.8", "12."), ("13.0", "13.")])
def test_an_rtx_50_gets_code_that_its_driver_can_load(monkeypatch, cuda, assembler):
    if not triton.knobs.nvidia.ptxas_blackwell.version.startswith("13."):
        pytest.skip("this Triton has no CUDA 13")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with triton.knobs.nvidia.scope():
        toolchain.prepare_triton()
        tool = triton.knobs.nvidia.ptxas_blackwell
        assert tool.version.startswith(assembler)
        assert "sm_120a" in subprocess.check_output([tool.path, "--help"], text=True)


@pytest.mark.parametrize(
    ("platform", "has_headers", "advice"),
    [
        ("linux", False, "install python3-dev"),
        ("win32", False, "Python from python.org"),
        ("win32", True, "tcc.exe ended with status 2"),
    ],
)
def test_a_failed_build_names_its_cause(monkeypatch, tmp_path, platform, has_headers, advice):
    (tmp_path / ("Python.h" if has_headers else "other.h")).touch()
    scheme = "nt" if platform == "win32" else "posix_prefix"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(
            toolchain.sysconfig, "get_path", lambda name, asked: tmp_path if asked == scheme else "no"
        )
        explained = toolchain.explain(subprocess.CalledProcessError(2, ["tcc/tcc.exe", "driver.c"]))
    assert isinstance(explained, KernelBuildError) and advice in str(explained)


@pytest.mark.skipif(sys.platform != "linux", reason="the Windows package has its own compiler")
def test_zig_builds_tritons_driver_module(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    zig = toolchain.compilers()[-1]
    assert "ziglang" in zig
    # An empty library stands in for the card's driver, whose symbols are looked up only on import.
    (tmp_path / "empty.c").write_text("int nothing;")
    subprocess.run([*zig, "-shared", "-o", "libcuda.so.1", "empty.c"], cwd=tmp_path, check=True)
    nvidia = Path(triton.__file__).parent / "backends/nvidia"
    module = toolchain.build_module(
        "cuda_utils",
        str(nvidia / "driver.c"),
        str(tmp_path),
        [str(tmp_path)],
        [str(nvidia / "include")],
        ["libcuda.so.1"],
    )
    assert b"PyInit_cuda_utils" in Path(module).read_bytes()
