"""This hides the markers in a chat's texts from its template, which might cut a text at one.

Afterwards each is put back: as text, or as the model's own token if the model wrote it.
"""

import re
import secrets
from dataclasses import replace
from typing import Any

from .markers import WRITTEN_BY_MODEL
from .message import Message, Tool, ToolCall


class Escaper:
    def __init__(self, markers: re.Pattern[str]) -> None:
        self._markers = markers
        self._as_text = secrets.token_hex(8)
        self._as_token = secrets.token_hex(8)

    def hide(self, value: Any) -> Any:
        """Hides the markers in every text within messages, tools or JSON. They will stay text."""
        if isinstance(value, str):
            return self._markers.sub(lambda found: _stand_in(self._as_text, found[0]), value)
        if isinstance(value, Message | Tool | ToolCall):
            return replace(value, **self.hide(vars(value)))
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.hide, value))
        return value

    def hide_in_reply(self, text: str) -> str:
        """The tags of reasoning and calls will be tokens again. A marker of turns stays text here too."""
        return self._markers.sub(
            lambda found: _stand_in(
                self._as_token if found[0] in WRITTEN_BY_MODEL else self._as_text, found[0]
            ),
            text,
        )

    def restore_tokens(self, text: str) -> str:
        return _restored(self._as_token, text)

    def restore_text(self, text: str) -> str:
        return _restored(self._as_text, text)


def _stand_in(secret: str, marker: str) -> str:
    return f"{secret}{marker.encode().hex()}x"


def _restored(secret: str, text: str) -> str:
    # A template may have changed the letters' case.
    return re.sub(rf"(?i){secret}(\w+?)x", lambda found: bytes.fromhex(found[1]).decode(), text)
