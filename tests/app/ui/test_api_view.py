"""The API view shows clients' requests, and can stop them."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect

from draftlight_backend.requests import LoadOptions
from tests.support.browser import ask, opened
from tests.support.replies import echoing
from tests.support.serving import serving


def test_requests_are_listed_opened_and_stopped(browser):
    with serving(echoing) as app, opened(browser, app) as page, ThreadPoolExecutor() as threads:
        app.worker.wait_until_loaded()
        client = openai.OpenAI(
            base_url=f"{app.address}/v1", api_key="none", default_headers={"User-Agent": "<i>"}
        )
        client.responses.create(model="default", input="say <img/src=x/onerror=alert(1)>?")
        page.locator("#open-api").click()
        page.locator("#api-settings button").first.click()
        assert page.evaluate("navigator.clipboard.readText()") == f"{app.address}/v1"
        rows = page.locator(".dl-exchange")
        expect(rows.first).to_contain_text("<i> · scripted")
        rows.first.locator("[data-open]").click()
        expect(rows.first.locator(".dl-reply")).to_have_text("<IMG/SRC=X/ONERROR=ALERT(1)>.")
        rows.first.locator("[data-origin=accepted]").first.click()

        app.tap.hold_at = 2
        long = threads.submit(client.responses.create, model="default", input="say abcdefghijklmnop?")
        expect(page.locator("#open-api")).to_have_attribute("data-busy", "")
        rows.first.locator("[data-stop]").click()
        with pytest.raises(openai.BadRequestError, match="stopped on Draftlight's page"):
            long.result()
        expect(rows.first).to_contain_text("stopped")
        expect(rows).to_have_count(2)  # so the client did not send it again
        page.locator("#clear-api").click()
        expect(page.locator("#no-exchanges")).to_be_visible()


def test_unload_frees_the_pair_until_the_next_message(browser, pair):
    with serving(LoadOptions(str(pair[0]), device="cpu"), max_tokens=3) as app, opened(browser, app) as page:
        page.locator("#open-models").click()
        page.get_by_role("button", name="Unload").click()
        expect(page.locator("#unload")).to_have_text("Load")
        assert app.worker.slot.engine is None
        page.keyboard.press("Escape")
        ask(page, "Hi", 1)
        expect(page.locator("#model")).not_to_contain_text("unloaded")
