"""This remembers between starts which fast paths have faulted on a GPU. It imports no torch.

One fault may have another cause, such as a closed terminal or a laptop's sleep, so the path is skipped for
that start and the next. After a second, it is skipped until `doctor` runs or torch or Triton changes.
"""

import contextlib
import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock, Timeout

from draftlight_models.errors import DraftlightError
from draftlight_models.folders import cache_folder

from .findings import FastPath, first_line

if TYPE_CHECKING:
    from .device import Device

THIS_START = uuid.uuid4().hex

_running_checks: set[Callable[[], None]] = set()


class Fault(NamedTuple):
    reason: str
    times: int
    starts: list[str]  # that have gone without the path since


class GpuFaulted(DraftlightError):
    """After an illegal access, every CUDA call fails for as long as the process lives."""

    def __init__(self, path: FastPath, error: Exception) -> None:
        way_out = "use the CPU" if path is FastPath.DEVICE else f"run without the {path}"
        super().__init__(
            f"The GPU faulted ({first_line(error)}). Start Draftlight again, and it will {way_out}."
        )


def reason_to_skip(device: "Device", path: FastPath) -> str | None:
    file = _file(device, path)
    with _alone(file) as is_alone:
        if not (is_alone and (fault := _read(file))):
            return None
    if fault.times == 1 and THIS_START not in fault.starts:
        if len(fault.starts) > 1:
            return None
        _write(file, fault._replace(starts=[*fault.starts, THIS_START]))
    return f"{fault.reason}; `doctor` tries again"


def record(device: "Device", path: FastPath, reason: str) -> Callable[[], None]:
    """Gives a function that takes the record back."""
    file = _file(device, path)
    earlier = _read(file)
    _write(file, Fault(reason, earlier.times + 1 if earlier else 1, [THIS_START]))
    return lambda: _write(file, earlier)


@contextlib.contextmanager
def watching(device: "Device", path: FastPath) -> Iterator[None]:
    """A check may kill the process, so it is recorded as a fault until it ends."""
    try:
        with _alone(_file(device, path)) as is_alone, contextlib.ExitStack() as afterwards:
            if is_alone:
                take_back = afterwards.callback(record(device, path, "the app died while it checked this"))
                _running_checks.add(take_back)
                afterwards.callback(_running_checks.discard, take_back)
            yield
    except Exception as error:
        if not device.has_faulted():
            raise
        record(device, path, f"the GPU faulted in this check: {first_line(error)}")
        raise GpuFaulted(path, error) from error


def excuse_running_checks() -> None:
    """A user who quits in the middle of a check has met no fault."""
    for take_back in list(_running_checks):
        take_back()


def forget_faults() -> None:
    shutil.rmtree(_folder(), ignore_errors=True)


@contextlib.contextmanager
def _alone(file: Path) -> Iterator[bool]:
    """Says no while another process is in this check, since the record is then of no fault yet."""
    with contextlib.ExitStack() as held:
        is_alone = True
        try:
            held.enter_context(FileLock(file.with_suffix(".lock"), timeout=0))
        except OSError as error:  # a folder that takes no lock takes no record either
            is_alone = not isinstance(error, Timeout)
        yield is_alone


def _folder() -> Path:
    return cache_folder() / "faults"


def _file(device: "Device", path: FastPath) -> Path:
    names = ("torch", "triton", "triton-windows", "triton-rocm")
    versions = [each.version for name in names for each in metadata.distributions(name=name)]
    return _folder() / hashlib.sha256(repr((device.name, path.name, versions)).encode()).hexdigest()[:16]


def _read(file: Path) -> Fault | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Fault(*json.loads(file.read_bytes()))
    return None


def _write(file: Path, fault: Fault | None) -> None:
    with contextlib.suppress(OSError):  # then the path is tried again, and --no-compile is the way out
        if fault:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(fault), encoding="utf-8")
        else:
            file.unlink()
