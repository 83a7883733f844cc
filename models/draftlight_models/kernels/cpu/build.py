"""This compiles the C kernels on first use, and keeps the library in the user's cache folder."""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder

from .variants import core_family

SOURCES = Path(__file__).with_name("csrc")
# No contraction: the compiler could fuse differently for different row counts, and change the bits.
FLAGS = ["-O3", "-std=gnu11", "-shared", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]
# Every kernel has one signature, and no vector is passed between libraries.
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-psabi"]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
AVX512_FLAGS = [*AVX2_FLAGS, "-DUSE_AVX512", "-mavx512f", "-mavx512bw", "-mavx512vl"]
VARIANT_FLAGS = {
    "avx512vnni": [*AVX512_FLAGS, "-DUSE_VNNI", "-mavx512vnni"],
    "avxvnni": [*AVX2_FLAGS, "-DUSE_VNNI", "-mavxvnni"],
    "avx512": AVX512_FLAGS,
    "avx2": AVX2_FLAGS,
    "neon": ["-DUSE_NEON", "-march=armv8.2-a+dotprod"],
    "portable": [],
}
# Zig would otherwise tune for this very CPU, and a home folder can move to another.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
# Zig compiles its own C library on first use, which takes many times as long as the kernels.
WITHOUT_LIBC = ["-nostdlib", "-ffreestanding", "-g0"]
WINDOWS_LIBRARIES = ["-lkernel32"]
# Windows aligns the stack to 16 bytes, yet gcc spills wider vectors there with aligned moves (its bug 54412).
WINDOWS_GCC_FLAGS = ["-Wa,-muse-unaligned-vector-move"]
GCC_NAME = re.compile(r"\bg?cc(-\d+)?(\.exe)?$", re.IGNORECASE)
ZIG_SPELLING = {"-march=armv8.2-a+dotprod": "-mcpu=baseline+v8_2a+dotprod"}


class KernelBuildError(DraftlightError):
    """No compiler on this machine could build kernels that load."""


def compilers() -> list[list[str]]:
    """Lists the commands to try, in order."""
    found = [_words_of(chosen)] if (chosen := os.environ.get("CC", "").strip()) else []
    if _may_use_system_compiler():
        found += [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    if sys.platform == "win32":
        found = [each + WINDOWS_GCC_FLAGS if GCC_NAME.search(each[0]) else each for each in found]
    if importlib.util.find_spec("ziglang"):
        found.append(ZIG + WITHOUT_LIBC + (WINDOWS_LIBRARIES if os.name == "nt" else []))
        found.append(ZIG)  # for a platform whose code needs more of the library than system.h supplies
    return found


def _words_of(command: str) -> list[str]:
    """Splits a command, whose program may be in a folder with spaces, quoted or not."""
    if Path(command).is_file():
        return [command]
    try:
        return [word.strip('"') for word in shlex.split(command, posix=sys.platform != "win32")]
    except ValueError:  # an open quote, which then fails as any other unknown program does
        return [command]


def source_arguments() -> list[str]:
    """Names the sources as one translation unit, since reading the intrinsics' headers is slow."""
    *others, last = map(str, sorted(SOURCES.glob("*.c")))
    return [*(argument for source in others for argument in ("-include", source)), last]


def _may_use_system_compiler() -> bool:
    if sys.platform != "darwin":
        return True
    # Without the developer tools, macOS's `cc` only opens a dialog that offers them.
    return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode == 0


def load_library(variant: str, *, rebuild: bool = False) -> ctypes.CDLL:
    """Loads the kernels. They are built first, unless a sound build of these very sources is at hand.

    With `rebuild` they are built in any case, which shows whether this machine has a working compiler.
    """
    flags = FLAGS + WARNINGS + VARIANT_FLAGS[variant] + ([] if os.name == "nt" else ["-fPIC"])
    flags += [f"-DFOR_{core_family()}"]
    recipe = [repr((flags, sys.platform, platform.machine())).encode()]
    recipe += [source.read_bytes() for source in sorted(SOURCES.glob("*.[ch]"))]
    prefix = cache_folder() / "kernels" / f"{variant}-{_digest(b''.join(recipe))}"
    for path in [] if rebuild else prefix.parent.glob(f"{prefix.name}-*"):
        with contextlib.suppress(OSError):
            return _load_or_discard(path)

    failures = []
    for compiler in compilers():
        try:
            return _load_or_discard(_build(compiler, flags, prefix))
        except OSError as error:
            name = "ziglang" if "ziglang" in compiler else compiler[0]
            failures.append(f"{name}: {error.strerror or error}")
    raise KernelBuildError(
        "; ".join(dict.fromkeys(failures)) or "there is no C compiler and no ziglang package"
    )


def _load_or_discard(path: Path) -> ctypes.CDLL:
    try:
        # Loading a library that is cut short would crash the process, so its name ends with its checksum.
        if not path.stem.endswith(_digest(path.read_bytes())):
            raise OSError("the library is damaged")
        return ctypes.CDLL(str(path))
    except OSError as error:
        with contextlib.suppress(OSError):
            path.unlink()
        reason = str(error).removeprefix(f"{path}: ")
        raise OSError(f"its library cannot be loaded: {reason}") from error


def _build(compiler: list[str], flags: list[str], prefix: Path) -> Path:
    """Builds aside and moves the result in whole, so a kill or a second launch leaves no half library."""
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=prefix.parent)
    except OSError as error:
        raise KernelBuildError(f"cannot write to {prefix.parent}: {error.strerror}") from error
    with scratch:
        output = Path(scratch.name, "kernels.dll" if os.name == "nt" else "kernels.so")
        spelt = [ZIG_SPELLING.get(flag, flag) for flag in flags] if "ziglang" in compiler else flags
        command = [*compiler, *spelt, *source_arguments(), "-o", str(output)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
        if result.returncode:
            errors = [line for line in result.stderr.splitlines() if "error" in line]
            raise OSError(errors[0] if errors else f"exit status {result.returncode}")
        library = Path(f"{prefix}-{_digest(output.read_bytes())}{output.suffix}")
        try:
            output.replace(library)
        except PermissionError:
            if not library.exists():  # Windows cannot replace the copy that another launch has loaded
                raise
        return library


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
