"""Draftlight is local chat with visible speculative decoding. Only the names in `__all__` are public."""

import os

from draftlight_backend.events import Finished, Notice, Round, Stats, Token
from draftlight_models.errors import DraftlightError

from .engine import Engine

__all__ = ["DraftlightError", "Engine", "Finished", "Notice", "Round", "Stats", "Token"]

# Gradio and huggingface-hub read these as they are imported, which nothing above does.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
