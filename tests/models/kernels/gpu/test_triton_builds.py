"""The Triton kernels compile for each generation of card, and its launcher builds with no system compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from draftlight_models.kernels.gpu.triton import toolchain
from tests.support.traffic import LAUNCHED

triton = pytest.importorskip("triton")

# Every GGUF type for every card would take minutes, so each type is compiled for one of them. The layers of
# Qwen3.5 and Gemma are compiled for one card with tensor cores and one without.
EXTRAS_BY_ARCH = {
    "75": ["Q4_1", "qwen3.5-9b", "gemma-4-e2b"],
    "80": ["Q5_1"],
    "86": ["Q4_K", "Q5_0", "qwen3.5-9b", "gemma-4-e2b"],
    "89": ["Q6_K"],
    "90": ["Q5_K"],
    "120": ["Q8_0", "Q4_0"],
    "gfx1100": [],
}


@pytest.mark.parametrize(
    "arch",
    [
        each if each in ("75", "86", "120") else pytest.param(each, marks=pytest.mark.thorough)
        for each in EXTRAS_BY_ARCH
    ],
)
def test_every_kernel_compiles_without_spills(tmp_path, arch):
    pytest.importorskip("gguf")
    changes = {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    script = Path(__file__).with_name("compile_ahead.py")
    command = [sys.executable, script, arch, "qwen3-8b", *EXTRAS_BY_ARCH[arch]]
    output = subprocess.check_output(command, env=os.environ | changes, text=True)
    kernels = list(map(json.loads, output.splitlines()))
    names = {kernel["name"] for kernel in kernels}
    assert (
        names == LAUNCHED
        if arch in ("75", "86")
        else {"multiply_tiles", "attend_to_split"} < names < LAUNCHED
    )
    most_shared = (64 if arch in ("75", "gfx1100") else 99) << 10
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > most_shared] == []
    if arch != "75":
        assert all(each["mma"] for each in kernels if each["name"] in ("multiply_tiles", "attend_to_split"))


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
