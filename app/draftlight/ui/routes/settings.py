"""These routes give a tab its settings, take each change to them, and keep the presets."""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import Sampling
from draftlight_models.text.efforts import EFFORTS, nearest_effort

from ..presets import Preset
from ..tabs import Tabs

Text = Annotated[str, Body(embed=True)]


def setting_routes(tabs: Tabs) -> APIRouter:
    router = APIRouter(prefix="/ui")
    presets = tabs.preferences.presets

    @router.get("/settings")
    def settings(tab: str) -> dict[str, Any]:
        status = tabs.worker.status
        info = status if isinstance(status, EngineInfo) else None
        own = tabs.of(tab).settings
        record = tabs.of(tab).conversation.record
        shown = own.shown(info.sampling if info else Sampling(), record.preset)
        efforts = info.efforts if info else ()
        if efforts and shown["effort"] in EFFORTS:  # it may have been chosen for another model
            shown["effort"] = nearest_effort(shown["effort"], efforts)
        return {
            "shown": shown,
            "presets": {
                "names": sorted(presets.by_name, key=str.casefold),
                "default": presets.default,
                "chosen": record.preset.name if record.preset else "",
                "is_changed": bool(record.preset) and not presets.has(record.setup()),
                "changed": sorted(filter(None, presets.changed_in(record)), key=str.casefold),
            },
            "efforts": efforts,
            "faults": own.faults(),
            "can_think": bool(info and info.can_switch_thinking),
            "lacks_draft_model": bool(info and not info.draft_model),
            "has_mtp": bool(info and "mtp" in info.drafters),
        }

    @router.post("/settings")
    def change(
        tab: str,
        name: Annotated[str, Body()],
        entered: Annotated[Any, Body()] = None,
        edit: Annotated[str | None, Body()] = None,
    ) -> dict[str, Any]:
        tabs.of(tab).change_setting(name, entered, edit)
        return settings(tab)

    @router.post("/presets/use")
    def use_preset(tab: str, name: Text, as_changed: Annotated[bool, Body()] = False) -> dict[str, Any]:
        """With no name, the chat goes back to the tab's settings and to the system prompt that it had."""
        presets.use(tabs.of(tab).conversation, name, as_changed)
        tabs.of(tab).settings.drop_faults()
        return settings(tab)

    @router.post("/presets/save")
    def save_preset(tab: str, name: Text) -> dict[str, Any]:
        chat = tabs.of(tab).conversation
        own = tabs.of(tab).settings
        own.reply(None)  # which raises while a field is refused
        record = chat.record
        name = presets.save(name, Preset(record.system or "", own.for_preset(record.preset)))
        if record.preset:
            record.set_aside.pop(record.preset.name, None)
        else:
            record.set_aside = presets.changed_in(record)
            own.undo_changes_in(record.id)
        chat.set_up(presets.for_chat(name))
        return settings(tab)

    @router.post("/presets/delete")
    def delete_preset(tab: str, name: Text) -> dict[str, Any]:
        presets.delete(name)
        return settings(tab)

    @router.post("/presets/default")
    def set_default_preset(tab: str, name: Text) -> dict[str, Any]:
        presets.set_default(name)
        chat = tabs.of(tab).conversation
        if name and not chat.is_started() and presets.for_chat(name) == chat.record.setup():
            chat.record.has_default = True  # so that it gives way to the next default
            tabs.keeper.save_soon(chat.record)
        return settings(tab)

    return router
