"""Compiles the C kernels on first use and keeps the library in the user's cache folder."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder

SOURCES = Path(__file__).with_name("csrc")
# No contraction: the compiler could fuse differently for different row counts, and change the bits.
FLAGS = ["-O3", "-std=gnu11", "-shared", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-w"]
VARIANT_FLAGS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "neon": ["-DUSE_NEON", "-march=armv8.2-a+dotprod"],
    "portable": [],
}
ZIG_SPELLING = {"-march=armv8.2-a+dotprod": "-mcpu=baseline+v8_2a+dotprod"}


class KernelBuildError(DraftlightError):
    """No compiler on this machine could build the kernels."""


def compilers() -> list[list[str]]:
    """The commands to try, in order."""
    found = [shlex.split(os.environ["CC"], posix=os.name != "nt")] if os.environ.get("CC") else []
    if _may_use_system_compiler():
        found += [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    if importlib.util.find_spec("ziglang"):
        # Zig would otherwise tune for this very CPU, and a home folder can move to another.
        found.append([sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"])
    return found


def _may_use_system_compiler() -> bool:
    if sys.platform != "darwin":
        return True
    # Without the developer tools, macOS's `cc` only opens a dialog that offers them.
    return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode == 0


def build_library(variant: str) -> Path:
    """The path of the built kernels, compiled now unless these very sources were built before."""
    flags = FLAGS + VARIANT_FLAGS[variant] + ([] if os.name == "nt" else ["-fPIC"])
    digest = hashlib.sha256(repr((flags, sys.platform, platform.machine())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    suffix = ".dll" if os.name == "nt" else ".so"
    library = cache_folder() / "kernels" / f"{variant}-{digest.hexdigest()[:16]}{suffix}"
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # Built aside and moved in whole, so that a kill or a second launch never leaves half a library.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            _compile(flags, Path(scratch, library.name))
            Path(scratch, library.name).replace(library)
    except OSError as error:
        raise KernelBuildError(f"cannot write to {library.parent}: {error.strerror}") from error
    return library


def _compile(flags: list[str], output: Path) -> None:
    failures = []
    for compiler in compilers():
        spelt = [ZIG_SPELLING.get(flag, flag) for flag in flags] if "ziglang" in compiler else flags
        command = [*compiler, *spelt, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(output)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            failures.append(f"{compiler[0]}: {error.strerror}")
            continue
        if result.returncode == 0:
            return
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        failures.append(f"{compiler[0]}: {errors[0] if errors else f'exit status {result.returncode}'}")
    raise KernelBuildError("; ".join(failures) or "there is no C compiler and no ziglang package")
