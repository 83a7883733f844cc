"""Compiles for a card that is not here each Triton kernel that a load would launch, and lists what it uses.

Triton reads TRITON_INTERPRET once, so test_triton_builds.py runs this in a process of its own:

    TRITON_INTERPRET=0 python -m tests.models.kernels.gpu.compile_ahead 86 [SHAPE ...] [GGUF_TYPE ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftlight_backend.running.selfcheck.kernels import CHECKED_ROWS
from draftlight_models.config.layers import AttentionSpec
from draftlight_models.config.shapes import SHAPES
from draftlight_models.kernels.gpu.formats import TILES
from draftlight_models.kernels.gpu.kernel_set import triton_kernel_set
from draftlight_models.kernels.gpu.quantised import Formats
from draftlight_models.kernels.interface import AttentionWeights, DeltaWeights, PostNorm
from draftlight_models.kernels.kv_cache import Backlog
from tests.support.blocks import random_blocks

CPU = torch.device("cpu")


def compile_for(target, shapes, block_types):
    """The launches are the product's own, so the constants and alignments are those that a card gets."""
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def launcher(kernel, grid):
        def launch(*args, **options):
            result = kernel.run(*args, grid=grid, warmup=True, **options)
            compiled[result.hash] = result

        return launch

    triton.JITFunction.__getitem__ = launcher
    torch.version.hip = "any" if target.backend == "hip" else None
    matrix_units = target.backend == "hip" or target.arch >= 80
    dtype = torch.bfloat16 if matrix_units else torch.float16
    for name in shapes:
        spec = SHAPES[name][0]
        build = partial(triton_kernel_set(matrix_units).build, spec, CPU, dtype)
        for form in TILES.values():
            launch_products(build(Formats(form)), torch.zeros(128, spec.hidden))
        for kind in block_types if name == shapes[0] else ():
            launch_products(build(Formats(TILES[8])), random_blocks(kind, 128, inputs=spec.hidden))
        for mixer in set(spec.mixers):
            launch_mixer(build(Formats()), mixer)
    return compiled.values()


def launch_products(kernels, weights):
    matrix = kernels.store_matrix(weights)
    gain = torch.zeros(kernels.spec.hidden, dtype=kernels.dtype)
    for rows in CHECKED_ROWS:
        x = gain.repeat(rows, 1)
        kernels.norm_gated(x, gain, matrix)
        if kernels.spec.post_norms:
            kernels.add_normed(x, x, gain.repeat(len(gain), 1), PostNorm(gain, gain, gain))


def launch_mixer(kernels, spec):
    vector = torch.zeros(16, dtype=kernels.dtype)
    for rows in CHECKED_ROWS:
        projected = vector.new_zeros(rows, spec.projected)
        layout = torch.zeros(3, rows, dtype=torch.int64)
        placement = kernels.place(layout, 0, backlog=Backlog(layout[0], 0, 0))
        if isinstance(spec, AttentionSpec):
            kernels.attend(
                spec,
                projected,
                AttentionWeights(None, vector),
                vector,
                kernels.new_cache(spec, 16),
                placement,
            )
        else:
            kernels.delta_rule(
                spec, projected, DeltaWeights(*[vector] * 3), kernels.new_delta_cache(spec, 16), placement
            )


def resources(kernel):
    facts = {
        "name": kernel.name,
        "constants": list(map(str, kernel.src.constants.values())),
        "shared": kernel.metadata.shared,
    }
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
        return facts | {"spilled": spilled, "mma": "wmma" in code or "mfma" in code}
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack, local = (
        int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")
    )
    return facts | {"registers": registers, "spilled": stack + local, "mma": "mma." in kernel.asm["ptx"]}


if __name__ == "__main__":
    arch, *rest = sys.argv[1:]
    shapes = [each for each in rest if each in SHAPES]
    card = GPUTarget("cuda", int(arch), 32) if arch.isdecimal() else GPUTarget("hip", arch, 32)
    for each in compile_for(card, shapes or ["qwen3-8b"], [each for each in rest if each not in SHAPES]):
        print(json.dumps(resources(each)))
