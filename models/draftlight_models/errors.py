"""The one error whose message is written for users."""


class DraftlightError(Exception):
    """Something the user can put right. The message names the cause and is shown without a traceback."""
