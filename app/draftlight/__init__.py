"""Draftlight is local chat with visible speculative decoding. Only the names in `__all__` are public."""

from draftlight_backend.events import Finished, Notice, Round, Stats, Token
from draftlight_models.errors import DraftlightError

from .engine import Engine

__all__ = ["DraftlightError", "Engine", "Finished", "Notice", "Round", "Stats", "Token"]
