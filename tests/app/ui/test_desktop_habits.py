"""Keys, scrolling, tabs, reloads and restarts, in Chromium."""

import webbrowser
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from draftlight.chats.records import ChatRecord, Turn
from tests.support.browser import ask, opened, send
from tests.support.processes import wait_for
from tests.support.replies import certain, echoing, says, scripted
from tests.support.serving import serving

pytestmark = pytest.mark.browser


def test_keys_scrolling_a_reload_and_a_second_tab_in_mid_reply(browser):
    lines = lambda tokens: certain(10 if len(tokens) % 2 else 120)  # noqa: E731
    with serving(lambda report: scripted(lines, lines, context=2000)) as app, opened(browser, app) as page:
        app.worker.wait_until_loaded()
        app.tap.hold_at, box = 40, page.locator("#message textarea")
        box.press_sequentially("a")
        box.press("Shift+Enter")
        keyboard = page.context.new_cdp_session(page)
        keyboard.send("Input.imeSetComposition", {"text": "にほ", "selectionStart": 2, "selectionEnd": 2})
        keyboard.send(
            "Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
        )
        keyboard.send("Input.insertText", {"text": "日本"})
        expect(box).to_have_value("a\n日本")
        box.press("Enter")
        expect(page.locator("[data-round]")).to_have_count(40)
        assert [request.messages[0].content for request in app.tap.requests] == ["a\n日本"]

        scroller, room = page.locator(".dl-scroll"), "e => e.scrollHeight - e.clientHeight - e.scrollTop"
        wait_for(lambda: scroller.evaluate(room) < 8)
        scroller.hover()
        page.mouse.wheel(0, -300)
        wait_for(lambda: scroller.evaluate(room) >= 299)
        top, app.tap.hold_at = scroller.evaluate("e => e.scrollTop"), 80
        expect(page.locator("[data-round]")).to_have_count(80)
        assert scroller.evaluate("e => e.scrollTop") == top

        box.fill("not sent yet")
        page.reload()
        expect(page.locator("[data-round]")).to_have_count(80)
        expect(box).to_have_value("not sent yet")
        with page.context.expect_page() as popup:  # it inherits the first tab's storage, as a duplicate does
            page.evaluate("void open('/')")
        expect(popup.value.locator("#chat-list li")).to_have_count(1)
        popup.value.locator("#new-chat").click()
        assert popup.value.locator("article").count() == 0
        popup.value.close()
        page.keyboard.press("Escape")
        expect(page.locator(".dl-ending")).to_have_text("Stopped")


def test_a_system_prompt_stays_with_its_chat_and_shows_in_every_tab(browser):
    with serving(echoing) as app, opened(browser, app) as page, opened(browser, app) as other:
        box, others_box = page.locator("#system textarea"), other.locator("#system textarea")
        page.locator("#open-settings").click()
        ask(page, "the first?", 1)
        other.locator("#chat-list .dl-open").click()
        expect(other.locator("article")).to_have_count(1)

        held = []
        page.route("**/ui/unsent/write*", lambda route: held.append(route), times=1)
        box.press_sequentially("Be loud")
        page.locator("#new-chat").click()
        expect(box).to_have_value("")
        held[0].continue_()
        expect(others_box).to_have_value("Be loud")
        ask(page, "a second?", 1)
        assert [message.content for message in app.tap.requests[-1].messages] == ["a second?"]
        page.keyboard.press("Escape")
        expect(box).to_be_hidden()


def test_an_open_page_goes_on_once_the_app_is_started_again(browser, tmp_path):
    database = tmp_path / "chats.sqlite"
    with closing(browser.new_page()) as page:
        with serving(echoing, database=database) as app:
            page.goto(app.link)
            expect(page.locator("#model")).to_contain_text("scripted")
            ask(page, "a before?", 1)
        expect(page.locator(".dl-banner")).to_contain_text("not running")
        with page.expect_event("requestfailed", lambda request: "/ui/act" in request.url):
            send(page, "an after?")
        with serving(echoing, database=database, port=urlsplit(app.address).port):
            expect(page.locator(".dl-banner")).to_be_empty()
            expect(page.locator("#message textarea")).to_have_value("an after?")
            expect(page.locator(".dl-reply")).to_have_text(["BEFORE."])
            page.locator("#send").click()
            expect(page.locator(".dl-reply")).to_have_text(["BEFORE.", "AFTER."])


def test_the_apps_window_hands_links_to_the_users_browser(browser, monkeypatch):
    links, model = [], says("[this](http://127.0.0.1:1/a)")
    monkeypatch.setattr(webbrowser, "open", lambda url: links.append(url) or True)
    with serving(lambda report: scripted(model)) as app, opened(browser, app) as page:
        page.goto(f"{app.link}&window")
        expect(page.locator("#model")).to_contain_text("scripted")
        ask(page, "?", 1)
        page.locator(".dl-reply a").click()
        assert wait_for(lambda: links) == ["http://127.0.0.1:1/a"] and len(page.context.pages) == 1
        for url in ("file:///etc/passwd", "--flag", "http://a/ --flag"):
            refusal = page.request.post(f"{app.address}/ui/open-link", data={"url": url}).json()
            assert "Only http" in refusal["problem"] and len(links) == 1


def test_earlier_messages_appear_above_without_moving_the_view(browser):
    chat = ChatRecord("Long")
    for number in range(30):
        turn = Turn(f"Message {number}", chat.leaf, ending="stop")
        chat.turns[turn.id], chat.leaf = turn, turn.id
    with serving(echoing) as app:
        app.keeper.store.add_whole(chat)
        with opened(browser, app) as page:
            page.locator("#chat-list .dl-open").click()
            expect(page.locator("article")).to_have_count(25)
            page.locator("#earlier").click()
            expect(page.locator("article")).to_have_count(30)
            expect(page.get_by_text("Message 5")).to_be_in_viewport()
            expect(page.get_by_text("Message 0")).not_to_be_in_viewport()
