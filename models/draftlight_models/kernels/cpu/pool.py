"""The pool holds the native library, and the threads that replay recorded kernel calls on it."""

import ctypes
import struct
import threading
import weakref
from functools import partial

from torch import Tensor

from ..handoff import Work
from .build import load_library

Argument = Tensor | int | float | None
MAX_ARGUMENTS = 25
CALL_WORDS = 1 + MAX_ARGUMENTS  # a Call in pool.c holds the kernel's address and its arguments


class Pool:
    """The caller of `run` is thread 0. Only one thread may call it at a time."""

    def __init__(self, variant: str, threads: int) -> None:
        self.variant = variant
        self.threads = threads
        self.library = load_library(variant)
        pointer = ctypes.c_void_p
        number = ctypes.c_int64
        self.library.pool_init.argtypes = self.library.pool_help.argtypes = [pointer, number]
        self.library.pool_run.argtypes = [pointer, pointer, number, number, number]
        self._state = (number * self.library.pool_bytes())()
        self.library.pool_init(self._state, threads)
        self._helpers = [_Helper(self.library, self._state, index) for index in range(1, threads)]
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, helper.retire)

    def new_program(self) -> "Program":
        return Program(self)

    def run(self, calls: bytes, rows: int, length: int) -> None:
        for helper in self._helpers:
            helper.wanted.set()
        self.library.pool_run(self._state, calls, len(calls) // (8 * CALL_WORDS), rows, length)


class _Helper(threading.Thread):
    def __init__(self, library: ctypes.CDLL, state: object, index: int) -> None:
        super().__init__(name=f"draftlight-kernels-{index}", daemon=True)
        self.wanted = threading.Event()
        self._retired = False
        self._help = partial(library.pool_help, state, index)

    def run(self) -> None:
        while self.wanted.wait():
            self.wanted.clear()
            if self._retired:
                return
            self._help()

    def retire(self) -> None:
        self._retired = True
        self.wanted.set()


class Program:
    """A program is a list of kernel calls on fixed buffers. It is replayed for any number of rows."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._calls = b""
        self._marked = 0
        self._handoffs: list[tuple[int, Work]] = []  # each after so many bytes of calls
        self._buffers: list[Tensor] = []  # the calls hold only their addresses

    def add(self, kernel: str, *arguments: Argument) -> None:
        """The arguments are the fields of the kernel's struct, in order."""
        if len(arguments) > MAX_ARGUMENTS:
            raise ValueError(f"a kernel takes at most {MAX_ARGUMENTS} arguments, not {len(arguments)}")
        address = ctypes.addressof(ctypes.c_char.in_dll(self._pool.library, kernel))
        self._calls += b"".join(map(self._word, (address, *arguments))).ljust(8 * CALL_WORDS, b"\0")

    def mark(self) -> None:
        """Notes that a shortened run must get at least this far."""
        self._marked = len(self._calls)

    def add_handoff(self, work: Work) -> None:
        self._handoffs.append((len(self._calls), work))

    def run(self, rows: int, length: int = 0, shortened: bool = False) -> None:
        if rows < 1:
            raise ValueError("a pass needs at least one row")
        first = 0
        end = self._marked if shortened else len(self._calls)
        for place, work in self._handoffs:
            if place < end:
                self._pool.run(self._calls[first:place], rows, length)
                work()
                first = place
        self._pool.run(self._calls[first:end], rows, length)

    def _word(self, argument: Argument) -> bytes:
        if isinstance(argument, float):
            return struct.pack("d", argument)
        if isinstance(argument, Tensor):
            if not argument.is_contiguous():
                raise ValueError("the native kernels take contiguous tensors")
            self._buffers.append(argument)
            argument = argument.data_ptr()
        return struct.pack("Q", argument or 0)
