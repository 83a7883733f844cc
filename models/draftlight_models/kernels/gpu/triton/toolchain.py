"""Triton builds a small C module on first use. This gives it a compiler where the system has none."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from draftlight_models.folders import cache_folder

from ...cpu.build import KernelBuildError, compilers


def prepare_triton() -> None:
    """Call this before the first launch. The Windows package brings a compiler of its own."""
    from triton import knobs

    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
    if sys.platform == "linux" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        knobs.build.impl = build_module
    # Triton assembles for an RTX 50 with CUDA 13, whose code the driver of a CUDA 12 torch may refuse.
    if (torch.version.cuda or "").startswith("12.") and not knobs.nvidia.ptxas_blackwell.version.startswith(
        "12."
    ):
        knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path


def explain(error: Exception) -> Exception:
    """Triton reports only a compiler's command and exit status."""
    is_build = isinstance(error, subprocess.CalledProcessError | KernelBuildError)
    if is_build and not (_python_headers() / "Python.h").exists():
        cure = "Python from python.org" if sys.platform == "win32" else "python3-dev or python3-devel"
        return KernelBuildError(f"Triton needs Python's headers: install {cure}")
    if isinstance(error, subprocess.CalledProcessError):
        program = Path(error.cmd[0]).name
        return KernelBuildError(
            f"{program} ended with status {error.returncode}; the terminal has its messages"
        )
    return error


def build_module(
    name: str,
    source: str,
    folder: str,
    library_dirs: list[str],
    include_dirs: list[str],
    libraries: list[str],
) -> str:
    """Builds a Python extension and returns its path, as `triton.knobs.build.impl` must."""
    if not (found := compilers()):
        raise KernelBuildError("Triton needs a C compiler, or the ziglang package")
    module = Path(folder) / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
    command = [*found[-1], source, "-O2", "-shared", "-fPIC", "-o", str(module)]
    command += [f"-I{each}" for each in (*include_dirs, folder, _python_headers())]
    command += [f"-L{each}" for each in library_dirs]
    for library in libraries:
        # Triton names a versioned library by its file, and zig finds such a one only by its path.
        paths = [Path(each, library) for each in library_dirs]
        command.append(next((str(path) for path in paths if path.is_file()), f"-l{library}"))
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise KernelBuildError(result.stderr.strip() or f"{command[0]} could not build Triton's launcher")
    return str(module)


def _python_headers() -> Path:
    """Debian's own scheme names a folder that does not exist."""
    return Path(sysconfig.get_path("include", "nt" if sys.platform == "win32" else "posix_prefix"))
