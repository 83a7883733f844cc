"""The errors whose messages are written for users."""


class DraftlightError(Exception):
    """Something the user can put right. The message names the cause and is shown without a traceback."""


class Cancelled(DraftlightError):
    """Raised by a `Report` to end the slow work that called it."""


class HubUnreachable(DraftlightError):
    """Offline, or a fault that may pass."""


class UnsuitableDraft(DraftlightError):
    """The target is fine, and can still run on context lookup."""


class NoSuchDevice(DraftlightError):
    """No choice of model would help."""
