"""The settings that a message is answered with, whenever and from whichever tab it is sent."""

import threading

import pytest
from playwright.sync_api import expect

from draftlight_backend.requests import Sampling
from tests.support.browser import ask, await_reply, opened, send
from tests.support.replies import echo, thinker
from tests.support.serving import serving

pytestmark = pytest.mark.browser


def test_a_message_sent_while_the_model_loads_gets_the_settings_of_a_later_one(browser):
    may_load = threading.Event()

    def load(report):
        assert may_load.wait(120)
        engine = thinker(echo)
        engine.default_sampling = Sampling(temperature=0.3, top_k=20, top_p=0.8)
        return engine

    with serving(load, max_tokens=3) as app, opened(browser, app) as page:
        page.locator("#open-settings").click()
        page.locator("#top_p input[type=range]").fill("0.5")
        send(page, "early?")
        expect(page.locator("article")).to_contain_text("Waiting for the model to load")
        may_load.set()
        await_reply(page, 1)
        expect(page.locator("#temperature input[type=number]")).to_have_value("0.3")
        expect(page.locator("#effort")).to_be_hidden()
        ask(page, "late?", 2)

        used = [events[0].sampling for events in app.tap.replies]
        assert used == [Sampling(temperature=0.3, top_k=20, top_p=0.5)] * 2
        assert [request.thinking for request in app.tap.requests] == [True, True]
        app.keeper.flush()
        early, late = app.keeper.store.open(app.keeper.store.listing()[0].id).turns.values()
        assert early.settings == late.settings and early.settings["sampling"]["top_k"] == 20


def test_each_tab_has_its_own_thinking_switch_and_effort(browser):
    engine = thinker(echo)
    engine.template.efforts = ("low", "high")
    with (
        serving(lambda report: engine, max_tokens=3) as app,
        opened(browser, app) as first,
        opened(browser, app) as second,
    ):
        for page in (first, second):
            page.locator("#open-settings").click()
            expect(page.locator("#thinking input")).to_be_checked()
        first.locator("#thinking input").uncheck()
        expect(second.locator("#effort option")).to_have_text(["The model's own", "low", "high"])
        second.get_by_label("Reasoning effort").select_option("low")
        ask(first, "one?", 1)
        ask(second, "two?", 1)
        assert [(each.thinking, each.effort) for each in app.tap.requests] == [(False, None), (True, "low")]
