"""These routes give a tab its settings, take each change to them, and keep the presets."""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from draftlight_backend.events import EngineInfo
from draftlight_backend.requests import Sampling

from ..presets import Preset
from ..tabs import Tab, Tabs

Text = Annotated[str, Body(embed=True)]


def setting_routes(tabs: Tabs) -> APIRouter:
    router = APIRouter(prefix="/ui")
    presets = tabs.preferences.presets

    def as_preset(tab: Tab) -> Preset:
        record = tab.conversation.record
        return Preset(record.system or "", tab.settings.for_preset(record.preset))

    @router.get("/settings")
    def settings(tab: str) -> dict[str, Any]:
        status = tabs.worker.status
        info = status if isinstance(status, EngineInfo) else None
        own = tabs.of(tab).settings
        record = tabs.of(tab).conversation.record
        name = record.preset.name if record.preset else ""
        return {
            "shown": own.shown(info.sampling if info else Sampling(), record.preset),
            "presets": {
                "names": sorted(presets.by_name, key=str.casefold),
                "default": presets.default,
                "chosen": name,
                "is_changed": bool(name) and presets.by_name.get(name) != as_preset(tabs.of(tab)),
            },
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
    def use_preset(tab: str, name: Text) -> dict[str, Any]:
        """With no name, the chat goes back to the tab's settings. A system prompt that was edited stays."""
        chat = tabs.of(tab).conversation
        if name:
            system, preset = presets.for_chat(name)
            chat.set_system(system)
            chat.set_preset(preset)
        elif before := chat.record.preset:
            if before.name in presets.by_name and presets.by_name[before.name].system == chat.record.system:
                chat.set_system("")
            chat.set_preset(None)
        tabs.of(tab).settings.drop_faults()
        return settings(tab)

    @router.post("/presets/save")
    def save_preset(tab: str, name: Text) -> dict[str, Any]:
        asking = tabs.of(tab)
        asking.settings.reply(None)  # which raises while a field is refused
        return use_preset(tab, presets.save(name, as_preset(asking)))

    @router.post("/presets/delete")
    def delete_preset(tab: str, name: Text) -> dict[str, Any]:
        presets.delete(name)
        return settings(tab)

    @router.post("/presets/default")
    def set_default_preset(tab: str, name: Text) -> dict[str, Any]:
        presets.set_default(name)
        return settings(tab)

    return router
