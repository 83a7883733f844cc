"""Long files, branching from a token, the view of unsure tokens and presets, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from draftlight.chats.records import ChatRecord
from tests.support.browser import ask, attach, await_reply, opened, visit
from tests.support.documents import FACT, pdf, words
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


def test_a_typed_token_an_edited_reply_and_a_deleted_turn(page, app):
    text = page.locator("[data-part=reply]")
    ask(page, "a strand?", 1)
    page.locator("[data-token='3']").click()
    page.get_by_label("Your own token").press_sequentially("un\n")  # both letters are also the card's keys
    expect(page.locator("[data-origin=chosen]")).to_have_text(["u", "n"])
    await_reply(page, 1)

    page.get_by_label("Edit the reply").click()
    page.get_by_label("The reply's text").fill("S<b>R")
    page.reload()
    expect(page.get_by_label("The reply's text")).to_have_value("S<b>R")
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.locator(".dl-version")).to_have_text("3 / 3")
    expect(page.locator("[data-origin=chosen]")).to_have_text(list("<b>"))
    page.locator("[data-action=continue]").click()
    expect(text).to_have_text("S<b>RD.")
    await_reply(page, 1)

    ask(page, "an otter?", 2)
    delete = page.locator("[data-action=delete]").first
    delete.dblclick()
    expect(delete).to_have_text("Delete this message and its reply?")
    assert page.locator("article").count() == 2
    delete.click()
    expect(text).to_have_text(["OTTER."])
    ask(page, "a seal?", 2)
    assert [each.content for each in app.tap.requests[-1].messages] == ["an otter?", "OTTER.", "a seal?"]


def test_a_long_file_goes_as_passages_or_as_a_range_and_the_message_says_which(page, app):
    filler = words(b"Nothing of note. " * 20)
    attach(page, {"a.pdf": pdf(*[filler] * 11, words(FACT.encode()), *[filler] * 8)})
    chip = page.locator("#attachments .dl-file")
    expect(chip).to_contain_text("20 pages Too long for the context")
    ask(page, "which locker?", 1)
    sent = page.locator(".dl-files .dl-file")
    expect(sent.locator("summary")).to_contain_text("Passages that match the message: pages 10–12 of 20")
    assert FACT in sent.locator("pre").text_content() in app.tap.requests[-1].messages[-1].content

    expect(chip).to_contain_text("a.pdf 20 pages · stays with this chat")
    chip.locator("[data-preview]").click()
    expect(page.locator("#first-part")).to_have_text("Take 1–4, which fit")
    page.locator("#span").fill("30")
    page.keyboard.press("Enter")
    expect(page.locator("#preview #problem")).to_contain_text("not within pages 1–20")
    page.locator("#span").fill("20")
    page.keyboard.press("Escape")  # what was typed counts, though it was not applied
    expect(chip).to_contain_text("page 20 of 20")
    expect(chip).not_to_contain_text("Too long")
    ask(page, "and now?", 2)
    assert re.findall(r"\[Page.*", app.tap.requests[-1].messages[-1].content) == ["[Page 20]"]
    page.get_by_label("Remove a.pdf").click()
    ask(page, "which locker?", 3)
    assert app.tap.requests[-1].messages[-1].content == "which locker?" and chip.count() == 0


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
    page.locator("#preset").focus()
    for key, value in [("Up", "0.5"), ("Up", "1"), ("Down", "0.5"), ("Down", "0.25")]:
        page.keyboard.press(f"Arrow{key}")
        expect(top_p).to_have_value(value)
        expect(system).to_have_value("Be <b>loud</b>")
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
