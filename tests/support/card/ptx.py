"""This decodes a kernel's PTX into a table of instructions, and has launch.c run it."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from draftlight_models.kernels.cpu.build import compilers

GRID = ["%nctaid.x", "%nctaid.y", "%nctaid.z"]
FIRST_REGISTERS = ["_", "%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z", *GRID]  # as in warp.h
MOST_OPERANDS = 16
UNSET = 0xDEADDEADDEADDEAD
# These change nothing here: rounding to nearest, approximation, caching, scopes, and the length of a vector.
IGNORED = re.compile(r"rn|approx|full|ftz|sync|aligned|uni|c[ag]|nc|gpu|acq_rel|relaxed|[vx][124]")
UNTYPED = {"mov", "selp", "and", "or", "xor", "not"}


class CardFault(RuntimeError):
    pass


@cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "card.so")
        flags = ["-O3", "-march=native", "-fno-math-errno", "-fno-strict-aliasing", "-shared", "-fPIC"]
        source = Path(__file__).with_name("launch.c")
        subprocess.run([*compilers()[0], *flags, source, "-o", built], check=True)
        loaded = ctypes.PyDLL(built)  # it keeps the interpreter's lock, since its warps are static
    loaded.run_grid.restype = ctypes.c_char_p
    loaded.run_grid.argtypes = [ctypes.c_int64] * 10
    return loaded


class Kernel:
    """Every operand is a register: constants, parameters and labels are registers that start with a value."""

    def __init__(self, ptx):
        ptx = re.sub(r"//.*|\.loc\s.*", "", ptx)
        self.name, head, body = re.search(
            r"\.entry (\w+)\((.*?)\).*?\{(.*?)\n\}\s*(?:\.file|\Z)", ptx, re.S
        ).groups()
        self._parameters = re.findall(r"\w+_param_\d+", head)
        self._numbers = {name: number for number, name in enumerate([*FIRST_REGISTERS, *self._parameters])}
        self._values = {"global_smem": 0}
        self._lines = []
        for statement in body.split(";"):
            before, statement = re.fullmatch(r"((?:[\s{}]|[$\w]+:(?!:))*)(.*?)\s*", statement, re.S).groups()
            self._values |= dict.fromkeys(re.findall(r"([$\w]+):", before), len(self._lines))
            if statement and not statement.startswith("."):
                self._lines.append(" ".join(statement.split()))
        self._code = np.array(list(map(self._decoded, self._lines)), np.int64)
        self._initial = np.array([self._values.get(name, UNSET) for name in self._numbers], np.uint64)

    def run(self, grid, warps, shared_bytes, arguments, tensors, chance):
        """Runs the blocks in a random order. Gives the bytes touched in each range of addresses."""
        initial = self._initial.copy()
        first = self._numbers[GRID[0]]
        initial[first : first + len(GRID) + len(arguments)] = [*grid, *arguments]
        blocks = np.ascontiguousarray(chance.permutation(np.indices(grid, np.int64).reshape(3, -1).T))
        ranges = np.array([(*tensor, 0) for tensor in tensors], np.uint64)
        line = np.zeros(1, np.int64)
        fault = library().run_grid(
            *(self._code.ctypes.data, initial.ctypes.data, len(initial), blocks.ctypes.data, len(blocks)),
            *(warps, shared_bytes, ranges.ctypes.data, len(ranges), line.ctypes.data),
        )
        if fault:
            raise CardFault(f"{self.name} has {fault.decode()}: {self._lines[line[0]]}")
        return ranges[:, 2].tolist()

    def _decoded(self, line):
        negation, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", line).groups()
        operands = re.findall(r"[^\s,{}\[\]]+", rest.replace(" + ", "+"))
        name = _function_for(opcode, rest, len(operands))
        if not hasattr(library(), name) or "|" in rest:
            raise CardFault(f"{self.name} has an instruction that the emulator lacks: {line}")
        offsets = [int(each.partition("+")[2] or 0) for each in re.findall(r"\[(.*?)\]", rest)]
        registers = [self._register(operand.partition("+")[0], line) for operand in operands]
        return [
            ctypes.cast(getattr(library(), name), ctypes.c_void_p).value,
            self._register(guard or "_", line),
            not negation,
            len(registers),
            *_padded(offsets, 2),
            *_padded(registers, MOST_OPERANDS),
        ]

    def _register(self, name, line):
        if name not in self._numbers:
            if number := re.fullmatch(r"0[fF](\w{8})|(-?\d\w*?)U?", name):
                self._values[name] = int(number[1], 16) if number[1] else int(number[2], 0) % 2**64
            elif not (name in self._values or re.fullmatch(r"%[a-z]+\d+|[a-z_]\w*", name)):
                raise CardFault(f"{self.name} has an operand that the emulator lacks: {line}")
        return self._numbers.setdefault(name, len(self._numbers))


def _function_for(opcode, operands, count):
    name, *parts = (part.partition("::")[0] for part in opcode.split(".") if not IGNORED.fullmatch(part))
    parts = [re.sub(r"^b(?=\d)", "u", part) for part in parts]
    if name == "ld" and parts[0] == "param":
        return f"cvt_s64_{parts[1]}" if parts[1].startswith("s") else "mov"
    if name == "mov" and count == 3:
        return f"{'unpack' if operands.startswith('{') else 'pack'}_{parts[0]}"
    if name == "mov" and count == 5 and parts[0] == "u32" and operands.startswith("{"):
        return "unpack_bytes"
    if name in ("ld", "st"):
        parts[-1] = parts[-1].replace("f", "u")
    return name if name in UNTYPED and count <= 4 else "_".join([name, *parts])


def _padded(values, length):
    return values + [0] * (length - len(values))
