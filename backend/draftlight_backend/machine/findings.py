"""The findings record what the self-check made of each fast path, and what the user must be told."""

import logging
import traceback
from dataclasses import dataclass, field
from enum import StrEnum

from draftlight_backend.events import Check

log = logging.getLogger(__name__)


class FastPath(StrEnum):
    """The values are the names that `doctor` and the notices show."""

    DEVICE = "device"
    CPU_KERNELS = "CPU kernels"
    TRITON = "Triton kernels"
    QUANTISED_KERNEL = "quantised kernel"
    GRAPHS = "graphs"
    COMPILED = "compiled"
    STREAMING = "streamed prompts"


FALLBACKS = {
    FastPath.DEVICE: "Running on the CPU",
    FastPath.CPU_KERNELS: "Running unquantised, where speculation rarely pays",
    FastPath.TRITON: "Running on PyTorch's slower kernels",
    FastPath.QUANTISED_KERNEL: "Running without a fast kernel for quantised weights",
    FastPath.GRAPHS: "Running without CUDA graphs",
    FastPath.COMPILED: "Running uncompiled",
    FastPath.STREAMING: "Leaving the CPU its share of long prompts",
}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__


@dataclass
class Findings:
    checks: dict[FastPath, Check] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    too_many_bytes: int | None = None  # a plan that needed these ran out of the card's memory in a reply

    def tell(self, notice: str) -> None:
        self.notices.append(notice)

    def passed(self, path: FastPath, difference: float) -> None:
        self.checks[path] = Check(path.value, "passed", f"differs from the reference by {difference:.2%}")

    def skip(self, path: FastPath, reason: str, *, tell: bool = False) -> None:
        self.checks[path] = Check(path.value, "off", reason)
        if tell:
            self.tell(f"{FALLBACKS[path]}: {reason}.")

    def failed(self, path: FastPath, error: Exception) -> str:
        """Records the failure, and returns the notice that tells the user of it."""
        reason = first_line(error)
        if error.__traceback__ and path is not FastPath.CPU_KERNELS:  # whose notice has the whole cause
            # As text, since a handler that kept the error would keep the models that its frames hold.
            log.error("What failed: %s\n%s", path, "".join(traceback.format_exception(error)))
        self.checks[path] = Check(path.value, "failed", reason)
        self.tell(f"{FALLBACKS[path]}. What failed: {path} ({reason}).")
        return self.notices[-1]

    def paths_that(self, result: str) -> frozenset[FastPath]:
        return frozenset(path for path, check in self.checks.items() if check.result == result)
