"""Draftlight: local chat with visible speculative decoding. Its modules are internal."""

import os

# Both libraries read these as they are imported.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"

__all__: list[str] = []
