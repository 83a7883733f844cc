"""What the self-check found, and what the user must be told."""

from draftlight_backend.events import Check

# What runs when each path does not.
INSTEAD = {
    "device": "Running on the CPU",
    "CPU kernels": "Running unquantised, where speculation rarely pays",
    "quantised kernel": "Running quantised weights through slower PyTorch code",
    "graphs": "Running without CUDA graphs",
    "compiled": "Running uncompiled",
}


class Findings:
    def __init__(self) -> None:
        self.checks: dict[str, Check] = {}
        self.notices: list[str] = []

    def tell(self, notice: str) -> None:
        self.notices.append(notice)

    def passed(self, path: str, difference: float) -> None:
        self.checks[path] = Check(path, "passed", f"differs from the reference by {difference:.2%}")

    def skip(self, path: str, reason: str, *, tell: bool = False) -> None:
        self.checks[path] = Check(path, "off", reason)
        if tell:
            self.tell(f"{INSTEAD[path]}: {reason}.")

    def failed(self, path: str, error: Exception) -> str:
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
        self.checks[path] = Check(path, "failed", reason)
        self.tell(f"{INSTEAD[path]}. What failed: {path} ({reason}).")
        return self.notices[-1]

    def is_on(self, path: str) -> bool:
        return path in self.checks and self.checks[path].result == "passed"
