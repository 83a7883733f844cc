"""Choosing, saving and defaulting presets loses nothing and changes no other chat."""

from contextlib import closing

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.ui.preferences import Preferences
from draftlight.ui.presets import Preset
from draftlight.ui.routes.chats import chat_routes
from draftlight.ui.routes.settings import setting_routes
from draftlight.ui.routes.unsent import unsent_routes
from draftlight.ui.tabs import Tabs
from draftlight_backend.serving.worker import Worker


class App:
    """The page's routes with one tab, and no model."""

    def __init__(self, keeper, **flags):
        keeper.flush()
        self.tabs = Tabs(
            Worker(None, lambda status: None), keeper, Preferences(keeper, ReplySettings(**flags), {})
        )
        routes = FastAPI()
        for router in (chat_routes(self.tabs, "", bool), setting_routes(self.tabs), unsent_routes(self.tabs)):
            routes.include_router(router)
        self._http = TestClient(routes)
        self.tab = self.tabs.of("1")

    def post(self, route, tab="1", **fields):
        return self._http.post(f"/ui/{route}", params={"tab": tab}, json=fields).raise_for_status().json()

    def write(self, place, text, **fields):
        return self.post(
            "unsent/write", chat=self.tab.conversation.record.id, place=place, text=text, **fields
        )

    def leave(self):
        self.tab.show(self.tabs.open_or_begin("0" * 16))
        self.tab.conversation.rename("Another")

    def used(self):
        record = self.tab.conversation.record
        settings = self.tab.settings.reply(record.system, record.preset)
        return settings.system, settings.sampling.get("temperature")


@pytest.fixture
def keeper():
    with closing(Keeper(None)) as keeper:
        presets = Preferences(keeper, ReplySettings(), {}).presets
        presets.save("Poet", Preset("Rhyme.", {"temperature": 1.5}))
        presets.save("Terse", Preset("Be brief.", {}))
        yield keeper


def test_what_a_preset_replaces_can_be_chosen_again_even_after_a_restart(keeper):
    app = App(keeper)
    app.write("system", "Mine.")
    app.post("presets/use", name="Poet")
    app.write("system", "Rhyme well.")
    assert app.post("presets/use", name="Terse")["presets"]["changed"] == ["Poet"]
    chat = app.tab.conversation.record.id
    app = App(keeper)
    app.post("join", chat=chat, hidden=False)
    for choice, used in [
        ({"name": "Poet"}, ("Rhyme.", 1.5)),
        ({"name": ""}, ("Mine.", None)),
        ({"name": "Poet", "as_changed": True}, ("Rhyme well.", 1.5)),
    ]:
        app.post("presets/use", **choice)
        assert app.used() == used


@pytest.mark.parametrize(("typed", "way"), [("", "stay"), ("", "leave"), ("half a thought", "restart")])
def test_a_new_chat_begins_with_the_default_of_today(keeper, typed, way):
    app = App(keeper)
    app.post("presets/use", name="Poet")
    app.post("presets/default", name="Poet")
    for text in ("x", typed):
        app.write("", text)
    if way == "leave":
        app.leave()
    app.post("presets/default", name="Terse")
    app = App(keeper) if way == "restart" else app
    assert app.post("chats/new")["texts"].get("", "") == typed
    assert app.used() == ("Be brief.", None)


def test_a_new_chat_keeps_a_system_prompt_that_was_written_in_it(keeper):
    app = App(keeper)
    app.write("system", "Mine.")
    app.leave()
    app.post("presets/default", name="Poet")
    app.post("chats/new")
    assert app.used() == ("Mine.", None)


@pytest.mark.parametrize(("flags", "before"), [({}, 0.4), ({"temperature": 0.2}, 0.2)])
def test_what_is_saved_as_a_preset_stays_out_of_other_chats(keeper, flags, before):
    keeper.save_settings({"temperature": 0.4})
    app = App(keeper, sampling=flags)
    for name, entered in [("temperature", "1"), ("temperature", "1.9"), ("effort", "low"), ("k", "7")]:
        app.post("settings", name=name, entered=entered)
    assert app.post("presets/save", name="Wild")["shown"]["effort"] == "low"
    assert app.used() == (None, 1.9)
    app.leave()
    assert app.used() == (None, before) and app.tabs.preferences.chosen["temperature"].shown == before
    after_restart = App(keeper).tabs.preferences
    assert {name: each.shown for name, each in after_restart.chosen.items()} == {"temperature": 0.4, "k": 7}


@pytest.mark.parametrize("place", ["", "system"])
def test_a_tab_cannot_write_over_text_that_it_has_not_seen(keeper, place):
    app = App(keeper)
    app.write(place, "Long worded", seen=0)
    app.write(place, "Long word", seen=0)  # the answer to its own write has not come yet
    answer = app.write(place, "x", seen=0, tab="2")
    assert answer["missed"] == "Long word"
    assert app.write(place, "Long", seen=answer["stamp"], tab="2")["missed"] == ""
