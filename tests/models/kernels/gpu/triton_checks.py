"""Run by test_quant.py in a process of its own, because Triton reads TRITON_INTERPRET once."""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftlight_models.kernels.gpu.formats import quantise, reference_linear
from draftlight_models.kernels.gpu.triton_matmul import (
    LAUNCH_OPTIONS,
    constants_for,
    multiply_tiles,
    triton_linear,
)

CPU = torch.device("cpu")


def interpret():
    """The interpreter has no bfloat16 arithmetic."""
    torch.manual_seed(0)
    for bits, dtype, (outputs, inputs) in itertools.product(
        [8, 4], [torch.float32, torch.float16], [(100, 704), (64, 256)]
    ):
        matrix = quantise(torch.randn(outputs, inputs) * torch.rand(outputs, 1) + 0.3, bits, CPU)
        x = torch.randn(17, inputs).to(dtype)
        all_rows = triton_linear(x, matrix)
        tolerance = 1e-3 if dtype == torch.float32 else 0.1
        torch.testing.assert_close(
            all_rows.float(), reference_linear(x.float(), matrix), atol=tolerance, rtol=0
        )
        for rows in (1, 5, 16):
            torch.testing.assert_close(
                triton_linear(x[:rows], matrix), all_rows[:rows], atol=tolerance, rtol=0
            )
        print("right")


def compile_ahead():
    cases = [(80, "bf16", 5), (90, "bf16", 5), (80, "fp16", 17), (90, "fp16", 17)]
    for bits, (capability, dtype, rows) in itertools.product([8, 4], cases):
        constants = constants_for(rows, torch.empty(64, 64, 64, 8 * bits, device="meta"))
        pointers = {"x": f"*{dtype}", "levels": "*i8", "scales": "*fp16", "zeros": "*fp16", "out": "*fp32"}
        signature = pointers | {"rows": "i32"} | dict.fromkeys(constants, "constexpr")
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        source = triton.compiler.ASTSource(multiply_tiles, signature, constants, aligned)
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=LAUNCH_OPTIONS)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= 48 << 10
        assert "mma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"]  # tensor cores, pipelined loads
        print("compiled")


globals()[sys.argv[1]]()
