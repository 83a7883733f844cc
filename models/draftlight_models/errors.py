"""The messages of these errors are written for users."""


class DraftlightError(Exception):
    """The user can put this right. The message names the cause, and is shown without a traceback."""


class Cancelled(DraftlightError):
    """A `Report` raises this to end the slow work that called it."""


class HubUnreachable(DraftlightError):
    """The machine is offline, or the hub has a fault that may pass."""


class UnsuitableDraft(DraftlightError):
    """The target is fine, and can still run on context lookup."""


class NoSuchDevice(DraftlightError):
    """No choice of model would help."""
