"""Images on the page."""

from playwright.sync_api import expect

from tests.support.browser import ask, opened, paste, send
from tests.support.pictures import noise
from tests.support.replies import echoing, load
from tests.support.seeing import write_seer
from tests.support.serving import serving

PHOTO = noise(0, (60, 40)).data


def test_a_pasted_image_has_a_thumbnail_and_its_tokens_and_opens_from_the_chat(browser, tmp_path):
    engine = load(write_seer(tmp_path, "smolvlm"))
    with serving(lambda report: engine, max_tokens=3) as app, opened(browser, app) as page:
        paste(page, PHOTO)
        expect(page.locator("#attachments")).to_contain_text("60 × 40 · 130 tokens")
        expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 60)
        ask(page, "", 1)
        page.locator("article [data-image]").click()
        expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 60)


def test_a_model_that_cannot_see_says_so_before_the_message_goes(browser):
    with serving(echoing) as app, opened(browser, app) as page:
        paste(page, PHOTO)
        expect(page.locator("[data-unseen]")).to_contain_text("scripted cannot see images")
        send(page, "what?")
        expect(page.locator("#problem")).to_contain_text("cannot see")
        expect(page.locator("#message textarea")).to_have_value("what?")
