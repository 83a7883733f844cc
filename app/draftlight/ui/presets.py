"""A preset is a named system prompt with its reply settings. One of them may begin every new chat."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from draftlight.chats.conversation import Conversation
from draftlight.chats.records import ChatPreset, ChatRecord, Setup
from draftlight.chats.storage.keeper import Keeper
from draftlight_models.config.spec import SAMPLING_FIELDS
from draftlight_models.errors import DraftlightError

PRESET_FIELDS = (*SAMPLING_FIELDS, "seed", "max_tokens", "stops", "thinking", "effort")
MAX_PRESETS = 100
LONGEST_NAME = 60


class Preset(NamedTuple):
    system: str
    settings: dict[str, Any]  # as the fields show them; one that is absent follows the model


class Presets:
    def __init__(self, keeper: Keeper, stored: Mapping[str, Any]) -> None:
        self._keeper = keeper
        self._lock = threading.Lock()
        self.by_name = _sound(stored.get("presets"))
        default = stored.get("default_preset")
        self.default = default if isinstance(default, str) and default in self.by_name else None

    def for_chat(self, name: str) -> Setup:
        """Gives the system prompt, and a copy of the settings."""
        if name not in self.by_name:
            raise DraftlightError(f"There is no longer a preset named “{name[:LONGEST_NAME]}”.")
        system, settings = self.by_name[name]
        return Setup(system or None, ChatPreset(name, dict(settings)))

    def has(self, setup: Setup) -> bool:
        """Tells whether a setup could be had again from the list, so that replacing it loses nothing."""
        system, preset = setup
        return self.by_name.get(preset.name) == (system or "", preset.settings) if preset else not system

    def changed_in(self, record: ChatRecord) -> dict[str, Setup]:
        """Gives the setups that only this chat has, by the name of their preset, or under "" for none."""
        setups = dict(record.set_aside)
        if not (record.preset and self.has(record.setup())):
            setups[record.preset.name if record.preset else ""] = record.setup()
        return {name: setup for name, setup in setups.items() if not self.has(setup)}

    def use(self, chat: Conversation, name: str, as_changed: bool = False) -> None:
        """Gives the chat a preset, or none. What that replaces is set aside, and can be chosen again."""
        changed = self.changed_in(chat.record)
        setup = changed.get(name) if as_changed or not name else None
        chat.record.set_aside = changed
        chat.set_up(setup or (self.for_chat(name) if name else Setup()))

    def save(self, entered: str, preset: Preset) -> str:
        """Returns the name that it is saved under. One that differs only in case is the same preset."""
        name = " ".join(entered.split())
        if not 0 < len(name) <= LONGEST_NAME:
            raise DraftlightError(f"A preset needs a name of 1 to {LONGEST_NAME} characters.")
        with self._lock:
            name = next((each for each in self.by_name if each.casefold() == name.casefold()), name)
            if name not in self.by_name and len(self.by_name) >= MAX_PRESETS:
                raise DraftlightError(f"There can be {MAX_PRESETS} presets. Delete one first.")
            self._store(self.by_name | {name: preset}, self.default)
        return name

    def delete(self, name: str) -> None:
        with self._lock:
            self._store({other: each for other, each in self.by_name.items() if other != name}, self.default)

    def set_default(self, name: str | None) -> None:
        with self._lock:
            self._store(self.by_name, name)

    def _store(self, presets: dict[str, Preset], default: str | None) -> None:
        self.by_name = presets
        self.default = default if default in presets else None
        rows = {name: preset._asdict() for name, preset in presets.items()}
        self._keeper.save_settings({"presets": rows, "default_preset": self.default})


def _sound(stored: object) -> dict[str, Preset]:
    presets = {}
    for name, row in stored.items() if isinstance(stored, dict) else ():
        match row:
            case {"system": str(system), "settings": dict(settings)}:
                presets[name] = Preset(system, settings)
    return presets
