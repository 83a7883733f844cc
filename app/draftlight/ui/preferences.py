"""This owns the page's settings. A change is checked here once, and every reply reads the result."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from draftlight.chats.conversation import Conversation
from draftlight.chats.records import ChatPreset, ChatRecord, Setup
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight_backend.requests import AUTO, LOSSY_RULES, Sampling, Speculation
from draftlight_models.config.spec import SAMPLING_FIELDS
from draftlight_models.errors import DraftlightError

from .fields import FIELDS, USUAL, Checked, checked
from .presets import PRESET_FIELDS, Presets

Undo = Callable[[], object]


class FirstChange(NamedTuple):
    """This is how a shared setting stood before it was changed in a chat."""

    chat_id: str
    before: Checked | None
    undo: Undo


class BadSetting(DraftlightError):
    """A reply would use a field that holds something refused."""


class Preferences:
    """A tab starts with these settings. A flag overrides what was saved, until its field is next changed."""

    def __init__(self, keeper: Keeper, flags: ReplySettings, speculation: Mapping[str, Any]) -> None:
        """`speculation` holds those fields of a Speculation that flags have set."""
        self._keeper = keeper
        self._system = flags.system
        self._from_flags = _from_flags(flags, speculation)
        stored = keeper.settings()
        self._saved = _usable(stored)
        self.presets = Presets(keeper, stored)

    @property
    def chosen(self) -> dict[str, Checked]:
        return self._saved | self._from_flags

    def new_record(self) -> ChatRecord:
        system, preset = self._default_setup()
        return ChatRecord(system=system, preset=preset, has_default=True)

    def renew(self, chat: Conversation, is_asked_for: bool = False) -> None:
        """Gives a new chat that was left today's default preset, unless the user has made it their own.

        If a new chat `is_asked_for`, a preset that was merely chosen in an empty one gives way too.
        """
        record = chat.record
        if record.has_default or (is_asked_for and not record.unsent and not self.presets.changed_in(record)):
            chat.set_up(self._default_setup(), is_default=True)

    def save(self, name: str, setting: Checked | None, from_flag: Checked | None = None) -> Undo:
        undo = partial(self.save, name, self._saved.get(name), self._from_flags.get(name))
        self._saved = _with(self._saved, name, setting)
        self._from_flags = _with(self._from_flags, name, from_flag)
        self._keeper.save_settings({name: setting and setting.shown})
        return undo

    def _default_setup(self) -> Setup:
        """Flags override the default preset."""
        system, preset = self.presets.for_chat(self.presets.default) if self.presets.default else Setup()
        if preset:
            preset.settings.update(_shown_of_preset(self._from_flags))
        return Setup(system if self._system is None else self._system, preset)


class TabSettings:
    """In a chat that has a preset, the preset's fields are the chat's own. All others are the tab's."""

    def __init__(self, preferences: Preferences) -> None:
        self._preferences = preferences
        self._chosen = preferences.chosen
        self._refused: dict[str, tuple[object, str]] = {}  # what was entered in a field, and why not
        self._edit: tuple[str, str | None] | None = None
        self._before_edit: Checked | None = None
        self._first_changes: dict[str, FirstChange] = {}

    def change(
        self, name: str, entered: object, edit: str | None = None, chat: Conversation | None = None
    ) -> None:
        """Takes and saves what was entered, or refuses it. None gives a field its default again.

        The keystrokes that spell one value share an `edit`, so that a refused 99 does not leave its 9 saved.
        """
        if name not in FIELDS:
            raise DraftlightError("This page is out of date. Reload it.")
        preset = chat.record.preset if chat and name in PRESET_FIELDS else None
        chosen = self._chosen_with(preset)
        if edit is None or self._edit != (name, edit):
            self._edit = (name, edit)
            self._before_edit = chosen.get(name)
        try:
            setting = None if entered is None else checked(name, entered)
            self._refused.pop(name, None)
        except DraftlightError as error:
            self._refused[name] = (entered, str(error))
            setting = self._before_edit
            if setting == chosen.get(name):
                return
        if chat and preset:
            changed = preset._replace(settings=_shown_of_preset(_with(chosen, name, setting)))
            chat.set_up(Setup(chat.record.system, changed))
            return
        self._chosen = _with(self._chosen, name, setting)
        undo = self._preferences.save(name, setting)
        first = self._first_changes.get(name)
        if chat and name in PRESET_FIELDS and not (first and first.chat_id == chat.record.id):
            self._first_changes[name] = FirstChange(chat.record.id, chosen.get(name), undo)

    def undo_changes_in(self, chat_id: str) -> None:
        """What was set in a chat and then saved as its preset was meant for that, and not for all chats."""
        for name, first in list(self._first_changes.items()):
            if first.chat_id == chat_id:
                del self._first_changes[name]
                self._chosen = _with(self._chosen, name, first.before)
                first.undo()

    def for_preset(self, preset: ChatPreset | None) -> dict[str, Any]:
        """Gives the settings that a preset would keep of a chat which has this one."""
        return _shown_of_preset(self._chosen_with(preset))

    def drop_faults(self) -> None:
        """Call this when a preset fills its fields."""
        self._refused = {name: each for name, each in self._refused.items() if name not in PRESET_FIELDS}

    def shown(self, model_defaults: Sampling, preset: ChatPreset | None = None) -> dict[str, Any]:
        """Gives what each control should show."""
        return (
            {name: field.default for name, field in FIELDS.items()}
            | {name: getattr(model_defaults, name) for name in SAMPLING_FIELDS}
            | {name: setting.shown for name, setting in self._chosen_with(preset).items()}
            | {name: entered for name, (entered, _) in list(self._refused.items())}
        )

    def faults(self) -> dict[str, str]:
        return {name: fault for name, (_, fault) in list(self._refused.items())}

    def speculation(self, as_if_on: bool = False) -> Speculation:
        """A field that is refused keeps its last good value here, since a running reply cannot wait."""
        k: Any = AUTO if self._value("auto_k") else self._value("k")
        return Speculation(
            k if self._value("speculation") or as_if_on else 0,
            self._value("drafter"),
            self._value("rule"),
            self._value("threshold"),
            tree=self._value("tree"),
            history=self._value("history"),
        )

    def reply(self, system: str | None, preset: ChatPreset | None = None) -> ReplySettings:
        """Raises while a field that the reply would use is refused."""
        is_used = {
            "k": self._value("speculation") and not self._value("auto_k"),
            "threshold": self._value("rule") == "threshold",
        }
        for name, fault in self.faults().items():
            if is_used.get(name, True):
                raise BadSetting(fault if name == "k" else f"{fault} See Settings.")
        chosen = self._chosen_with(preset)
        sampling = {name: _value(chosen, name) for name in SAMPLING_FIELDS if name in chosen}
        return ReplySettings(
            sampling | {"seed": _value(chosen, "seed")},
            system,
            _value(chosen, "max_tokens"),
            _value(chosen, "stops"),
            _value(chosen, "thinking"),
            _value(chosen, "effort"),
        )

    def _value(self, name: str) -> Any:
        return _value(self._chosen, name)

    def _chosen_with(self, preset: ChatPreset | None) -> dict[str, Checked]:
        if not preset:
            return self._chosen
        own = {name: setting for name, setting in self._chosen.items() if name not in PRESET_FIELDS}
        return own | _usable({name: preset.settings.get(name) for name in PRESET_FIELDS})


def _value(settings: Mapping[str, Checked], name: str) -> Any:
    return (settings.get(name) or checked(name, FIELDS[name].default)).value


def _shown_of_preset(settings: Mapping[str, Checked]) -> dict[str, Any]:
    """A field at its default is left out, unless the model has a default of its own for it."""
    shown = {name: settings[name].shown for name in PRESET_FIELDS if name in settings}
    return {
        name: each for name, each in shown.items() if name in SAMPLING_FIELDS or each != FIELDS[name].default
    }


def _with(settings: Mapping[str, Checked], name: str, setting: Checked | None) -> dict[str, Checked]:
    others = {other: each for other, each in settings.items() if other != name}
    return others | {name: setting} if setting else others


def _usable(stored: Mapping[str, Any]) -> dict[str, Checked]:
    """A lossy rule is never a default, so it is not taken up again."""
    settings = {}
    for name, shown in stored.items():
        if name in FIELDS and shown is not None and not (name == "rule" and shown in LOSSY_RULES):
            with contextlib.suppress(DraftlightError):
                settings[name] = checked(name, shown)
    return settings


def fields_for_k(k: int | str) -> dict[str, Any]:
    if not k:
        return {"speculation": False}
    return {"speculation": True, "auto_k": k == AUTO} | ({} if k == AUTO else {"k": k})


def _from_flags(flags: ReplySettings, speculation: Mapping[str, Any]) -> dict[str, Checked]:
    """Flags have been checked already, and can say things that no control can, such as `--rule exact`."""
    values = {**flags.sampling, **speculation}
    values |= {"thinking": flags.thinking, "effort": flags.effort, "max_tokens": flags.max_tokens}
    if (k := values.pop("k", None)) is not None:
        values |= fields_for_k(k)
    settings = {
        name: Checked(str(value) if FIELDS[name].default == "" else value, value)
        for name, value in values.items()
        if name in FIELDS and value is not None
    }
    if values.get("rule") == "exact":
        settings["rule"] = Checked(USUAL, "exact")
    if flags.stop:
        settings["stops"] = Checked("\n".join(stop.replace("\n", r"\n") for stop in flags.stop), flags.stop)
    return settings
