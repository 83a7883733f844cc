"""The messages of these errors are written for users."""


class DraftlightError(Exception):
    """The user can put this right. The message names the cause, and is shown without a traceback."""


class Cancelled(DraftlightError):
    """A `Report` raises this to end the slow work that called it."""


class HubUnreachable(DraftlightError):
    """The machine is offline, or the hub has a fault that may pass."""


class DamagedFile(DraftlightError):
    """A file of weights is damaged or incomplete, which downloading it again would mend."""


class UnsuitableDraft(DraftlightError):
    """The target is fine, and can still run on context lookup."""


class NoSuchDevice(DraftlightError):
    """No choice of model would help."""


class RanOutOfMemory(DraftlightError):
    """The estimate said that the models would fit, but they did not."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed  # in bytes, by that estimate


class DoesNotFit(DraftlightError):
    """The models need more memory than is free."""

    def __init__(self, message: str, needed: int, free: int | None = None) -> None:
        super().__init__(message)
        self.free = free  # if it is not just the device's
        self.needed = needed  # in bytes
