#!/usr/bin/env python3
"""This sets Draftlight up in .venv on the first run, and then runs it.

python launch.py [ARGS]        run `draftlight ARGS`
python launch.py test [ARGS]   run the tests, passing ARGS to pytest
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 11):  # noqa: UP036 - this file is where an older Python is told so
    sys.exit(f"Draftlight needs Python 3.11 or later; this is {sys.version.split()[0]}.")

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
TORCH = "torch==2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl/"
BUILD_KERNELS = """
from draftlight_models.kernels.cpu import pool, variants
pool.Pool(variants.best_variant(), 1)
"""


class SetupError(Exception):
    pass


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def venv_python() -> str:
    return str(VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))


def nvidia_card() -> tuple[int, float] | None:
    """Gives the driver's major version and the first NVIDIA card's compute capability, if there is one."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout
        driver, capability = answer.splitlines()[0].split(",")
        return int(driver.split(".")[0]), float(capability)
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return None


def torch_build(system: str, card: tuple[int, float] | None) -> str | None:
    """Names the build to take from PyTorch's index, or None where PyPI's is the right one.

    PyPI has a CUDA 13 build for Linux and CPU builds for the rest.
    """
    if card is None:
        return "cpu" if system == "linux" else None
    driver, capability = card
    if capability < 7.5 or (driver < 580 and capability < 10):  # too old for CUDA 13
        return "cu126"
    return None if system == "linux" else "cu130"


def pip_install(*arguments: str) -> bool:
    command = [venv_python(), "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
    # A file name relative to the checkout: pip would split a path with spaces.
    command += ["-c", "constraints.txt", *arguments]
    return subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode == 0


def must_install(*arguments: str) -> None:
    if not pip_install(*arguments):
        raise SetupError(
            "pip failed; its message is above. Check the connection and free disk space, and run again."
        )


def project() -> dict[str, list[str]]:
    """Reads the requirements of the app and of its tests."""
    table = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return {"app": table["dependencies"], "test": table["optional-dependencies"]["test"]}


def install_app() -> None:
    say("Setting up Draftlight in .venv. This takes a few minutes, once.")
    # An interrupted pip can leave a package half written yet listed as installed, so start clean.
    shutil.rmtree(VENV, ignore_errors=True)
    if subprocess.run([sys.executable, "-m", "venv", str(VENV)], stdout=sys.stderr).returncode:
        raise SetupError("Python could not make .venv. On Debian and Ubuntu, install python3-venv.")

    build = torch_build(sys.platform, nvidia_card())
    if build and not pip_install("--no-deps", "--retries", "2", "--index-url", TORCH_INDEX + build, TORCH):
        if build != "cpu":
            raise SetupError(f"The CUDA build of torch could not be installed from {TORCH_INDEX}{build}.")
        say("PyTorch's CPU build is out of reach, so the much larger one from PyPI is used.")
    compiler = [r for r in project()["app"] if r.startswith("ziglang")]
    must_install(TORCH, *(r for r in project()["app"] if r not in compiler))
    must_install("--no-deps", "--editable", ".")

    say("Building the CPU kernels.")
    if subprocess.run([venv_python(), "-c", BUILD_KERNELS], capture_output=True).returncode:
        say("No C compiler here could build them, so one is installed into .venv.")
        must_install(*compiler)


def install_tests() -> None:
    say("Installing the test tools.")
    was_interrupted = (VENV / "test.begun").exists()
    if was_interrupted:
        install_app()
        mark_installed("app")
    (VENV / "test.begun").touch()
    must_install(*project()["test"])
    (VENV / "test.begun").unlink()


def fingerprint() -> str:
    """Changes when the environment must be made again: other versions are wanted, or the folder has moved."""
    pins = (ROOT / "constraints.txt").read_bytes()
    return hashlib.sha256(repr((TORCH, project(), pins, str(ROOT))).encode()).hexdigest()


def is_installed(part: str) -> bool:
    stamp = VENV / f"{part}.done"
    return Path(venv_python()).exists() and stamp.exists() and stamp.read_text() == fingerprint()


def mark_installed(part: str) -> None:
    (VENV / f"{part}.done").write_text(fingerprint())


@contextlib.contextmanager
def only_installer() -> Iterator[None]:
    """The system drops the lock when its process dies, so a kill leaves nothing to clean up."""
    with (ROOT / ".venv.lock").open("a") as lock:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise SetupError(
                "Another launch is setting Draftlight up. Run again when it has finished."
            ) from None
        yield


def set_up(with_tests: bool) -> None:
    steps = {"app": install_app, "test": install_tests} if with_tests else {"app": install_app}
    for part, install in steps.items():
        if not is_installed(part):
            with only_installer():
                (VENV / f"{part}.done").unlink(missing_ok=True)
                install()
                mark_installed(part)


def main(arguments: list[str]) -> int:
    testing = arguments[:1] == ["test"]
    try:
        set_up(testing)
    except (SetupError, OSError) as error:
        say(f"Set-up failed: {error}")
        return 1
    except KeyboardInterrupt:
        say("\nSet-up was interrupted. The next run starts it again.")
        return 130
    if testing:
        os.chdir(ROOT)
    # -P keeps the current folder off the import path, where the user's files could shadow a module.
    command = [
        venv_python(),
        "-P",
        "-m",
        *(["pytest", *arguments[1:]] if testing else ["draftlight", *arguments]),
    ]
    if os.name != "nt":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the app's to handle
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
