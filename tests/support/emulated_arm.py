"""A stand-in for the kernels' pool that runs each program on the NEON build, under qemu-user."""

import ctypes
import functools
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from torch import Tensor

from draftlight_models.folders import cache_folder
from draftlight_models.kernels.cpu import build
from draftlight_models.kernels.cpu.pool import CALL_WORDS

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
KERNELS = ["pack", "repack", "embed", "quantise", "matmul", "write_cache", "attend"]
KERNELS += [
    "add_normed",
    "copy_channels",
    "delta_rule",
    "score_experts",
    "route",
    "sum_experts",
    "convolve_rows",
    "move_slots",
]


@functools.cache
def executable():
    if not os.environ.get("CI") and not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {COMPILER} and {EMULATOR}")
    output = cache_folder() / "emulated-arm"
    output.parent.mkdir(parents=True, exist_ok=True)
    sources = build.source_arguments()
    sources[-1:] = ["-include", sources[-1], Path(__file__).with_suffix(".c")]
    flags = [flag for flag in build.FLAGS if flag != "-shared"] + build.VARIANT_FLAGS["neon"]
    flags += [*build.WARNINGS, "-Werror"]
    subprocess.run([COMPILER, *flags, "-static", *sources, "-o", output], check=True)
    return output


class EmulatedPool:
    variant = "neon"

    def __init__(self, threads):
        self.threads, self.executable = threads, executable()

    def new_program(self):
        return EmulatedProgram(self)


class EmulatedProgram:
    def __init__(self, pool):
        self.pool, self.calls, self.memory_bytes = pool, [], 0
        self.places = {}  # for each tensor's address and size: its offset in the emulated memory, and itself

    def add(self, kernel, *arguments):
        is_pointer = sum(isinstance(argument, Tensor) << i for i, argument in enumerate(arguments))
        words = struct.pack("qq", KERNELS.index(kernel), is_pointer) + b"".join(map(self.word, arguments))
        self.calls.append(words.ljust(8 * (CALL_WORDS + 1), b"\0"))

    def mark(self):
        pass

    def add_handoff(self, work):
        raise NotImplementedError("an emulated program runs as a whole")

    def word(self, argument):
        if isinstance(argument, Tensor):
            region = (argument.data_ptr(), argument.nbytes)
            if region not in self.places:
                self.places[region] = (self.memory_bytes, argument)
                self.memory_bytes += argument.nbytes + -argument.nbytes % 64
            argument = self.places[region][0]
        return struct.pack("d" if isinstance(argument, float) else "q", argument or 0)

    def run(self, rows, length=0, shortened=False):
        memory = b"".join(ctypes.string_at(at, size) + bytes(-size % 64) for at, size in self.places)
        job = struct.pack("5q", self.pool.threads, rows, length, len(self.calls), len(memory))
        # The oldest kind of core that the build is meant for.
        command = [EMULATOR, "-cpu", "cortex-a76", self.pool.executable]
        result = subprocess.run(
            command, input=job + b"".join(self.calls) + memory, capture_output=True, check=True
        )
        for (address, size), (offset, _) in self.places.items():
            ctypes.memmove(address, result.stdout[offset : offset + size], size)
