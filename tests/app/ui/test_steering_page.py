"""Long files, branching from a token, the view of unsure tokens and presets, in Chromium."""

import pytest
from playwright.sync_api import expect

from draftlight.chats.records import ChatRecord
from tests.support.browser import ask, attach, await_reply, opened, visit
from tests.support.documents import FACT, PICTURE, pdf, words
from tests.support.replies import certain, echo, scripted
from tests.support.serving import serving

pytestmark = pytest.mark.browser


def hesitant(tokens):
    """Echoes, but would nearly as soon write "#" as a vowel."""
    logits = echo(tokens)
    return logits + 0.99 * certain(ord("#")) if chr(logits.argmax()) in "AEIOU" else logits


@pytest.fixture(scope="module")
def app(browser):
    with (
        serving(lambda report: scripted(hesitant, context=2000), sampling={"temperature": 0}) as served,
        opened(browser, served) as served.page,
    ):
        served.worker.wait_until_loaded()
        yield served


@pytest.fixture
def page(app, request):
    visit(app.page, app, ChatRecord(request.node.name))
    return app.page


def test_the_keyboard_finds_an_unsure_token_and_continues_from_another(page):
    ask(page, "a strand?", 1)
    page.locator("[data-part=reply]").press("u")
    expect(page.locator("#unsure-legend")).to_be_visible()
    expect(page.locator("[data-token='0']")).to_have_css("background-color", "color(srgb 0 0 0 / 0)")
    expect(page.locator("[data-token='3']")).not_to_have_css("background-color", "color(srgb 0 0 0 / 0)")
    page.keyboard.press("n")
    expect(page.locator("#inspector header code")).to_have_text("A")
    page.keyboard.press("ArrowDown")
    expect(page.get_by_label("Continue from here with “#”")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("[data-part=reply]")).to_have_text("STR#ND.")
    page.locator("#unshade").click()
    expect(page.locator(".dl-legend [data-mark=chosen]")).to_be_visible()
    page.locator("[data-origin=chosen]").click()
    expect(page.locator("#inspector")).to_contain_text("You chose this token")
    await_reply(page, 1)
    page.keyboard.press("Escape")
    page.get_by_label("Previous version").click()
    expect(page.locator("[data-part=reply]")).to_have_text("STRAND.")


def test_a_long_file_goes_as_passages_or_as_a_range_and_the_message_says_which(page, app):
    filler = words(b"Nothing of note. " * 20)
    attach(page, {"a.pdf": pdf(PICTURE, *[filler] * 10, words(FACT.encode()), *[filler] * 8)})
    chip = page.locator("#attachments .dl-file")
    expect(chip).to_contain_text("20 pages No text could be read on page 1. Too long for the context")
    ask(page, "which locker?", 1)
    sent = page.locator(".dl-files .dl-file")
    expect(sent.locator("summary")).to_contain_text("best match the message, from pages 10–12 of 20")
    assert FACT in sent.locator("pre").text_content() in app.tap.requests[-1].messages[-1].content

    page.get_by_role("button", name="Ask the file again").click()
    chip.locator("[data-preview]").click()
    expect(page.locator("#first-part")).to_have_text("Take 1–5, which fit")
    page.locator("#span").fill("30")
    page.keyboard.press("Enter")
    expect(page.locator("#preview #problem")).to_contain_text("not within pages 1–20")
    page.locator("#span").fill("12")
    page.keyboard.press("Escape")  # what was typed counts, though it was not applied
    expect(chip).to_contain_text("page 12 of 20")
    expect(chip).not_to_contain_text("Too long")
    ask(page, "and now?", 2)
    assert f"```\n[Page 12]\n{FACT}\n```" in app.tap.requests[-1].messages[-1].content


def test_a_preset_begins_new_chats_and_leaves_other_chats_their_settings(page, app):
    system, top_p = page.locator("#system textarea"), page.locator("#top_p input[type=number]")
    page.locator("#open-settings").click()
    system.fill("Be <b>loud</b>")
    top_p.fill("0.5")
    page.locator("#save-preset").click()
    page.keyboard.type("<i>Loud\n")
    page.locator("#default-preset").check()
    top_p.fill("0.25")
    expect(page.locator("#preset option:checked")).to_have_text("<i>Loud (changed)")
    changed = page.title()
    ask(page, "an otter?", 1)
    assert app.tap.requests[-1].sampling.top_p == 0.25

    page.locator("#new-chat").click()
    expect(system).to_have_value("Be <b>loud</b>")
    expect(top_p).to_have_value("0.5")
    ask(page, "a seal?", 1)
    sent = app.tap.requests[-1]
    assert (sent.messages[0].content, sent.sampling.top_p) == ("Be <b>loud</b>", 0.5)
    page.locator("#delete-preset").click()
    expect(page.locator("#preset option:checked")).to_have_text("<i>Loud (not saved)")
    page.get_by_role("button", name=changed.partition(" ")[0]).click()
    expect(top_p).to_have_value("0.25")
    page.locator("#new-chat").click()
    expect(system).to_have_value("")
