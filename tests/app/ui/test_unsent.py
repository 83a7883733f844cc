"""What was typed or attached is kept until the user is told otherwise, in Chromium."""

import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from draftlight.chats.documents import files as document_files
from draftlight.chats.records import ChatRecord
from tests.support.browser import ask, attach, await_reply, opened, send, visit
from tests.support.processes import owner_of, wait_for
from tests.support.replies import echoing
from tests.support.serving import serving

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def app():
    with serving(echoing) as served:
        served.worker.wait_until_loaded()
        yield served


@pytest.fixture(scope="module")
def tab(browser, app):
    with opened(browser, app) as page:
        yield page


@pytest.fixture
def page(tab, app, request):
    """Every test has a chat of its own in one tab, since a page is slow to load."""
    app.tap.hold_at = None
    visit(tab, app, ChatRecord(request.node.name))
    return tab


@pytest.fixture
def slow_pdf(monkeypatch):
    """A PDF is read only once this event is set."""
    may_end = threading.Event()
    monkeypatch.setattr(document_files, "_document_text", lambda *file: may_end.wait(120) and "On paper")
    yield may_end
    may_end.set()


def box(page):
    return page.locator("#message textarea")


def chips(page, within="#attachments"):
    return page.locator(f"{within} .dl-file")


def chat_id(app, page):
    return app.keeper.listing(page.title().partition(" ·")[0], 1)[0].id


def last_message(app):
    return app.tap.requests[-1].messages[-1].content


def test_send_waits_for_a_file_that_is_being_read(page, app, slow_pdf):
    attach(page, {"long.pdf": b"%PDF-"})
    send(page, "a summary?")
    expect(chips(page)).to_contain_text("reading")
    expect(page.locator("#attachments")).to_contain_text("“a summary?” will be sent once")
    assert page.locator("article").count() == 0
    box(page).fill("the next")
    slow_pdf.set()
    await_reply(page, 1)
    assert last_message(app) == "Here is the text of long.pdf:\n```\nOn paper\n```\n\na summary?"
    expect(page.locator("#attachments")).to_have_text("long.pdf 8 characters · stays with this chat×")
    expect(box(page)).to_have_value("the next")


@pytest.mark.parametrize("button", ["Cancel", "Remove long.pdf"])
def test_a_message_that_waits_comes_back_rather_than_go_without_its_file(page, slow_pdf, button):
    attach(page, {"long.pdf": b"%PDF-"})
    send(page, "a summary?")
    expect(page.locator("#attachments")).to_contain_text("will be sent once")
    page.locator("#attachments").get_by_role("button", name=button).click()
    expect(box(page)).to_have_value("a summary?")
    slow_pdf.set()
    expect(page.locator(".dl-reading")).to_have_count(0)
    assert page.locator("article").count() == 0


def test_a_refused_file_is_named_and_a_double_click_removes_one_of_the_others(page):
    attach(page, {"a.txt": b"1", "b.png": b"\x89PNG\r\n\x1a\n\0\0", "c.txt": b"22"})
    expect(chips(page)).to_contain_text(["a.txt 1 character", "c.txt 2 characters"])
    expect(page.locator(".dl-refused")).to_contain_text("b.png is damaged")
    page.get_by_label("Remove a.txt").hover()
    for count in (1, 2):  # the second half lands on what has moved under the pointer
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(chips(page)).to_contain_text(["c.txt"])
        expect(chips(page)).to_have_count(1)
    ask(page, "but which?", 1)
    expect(page.locator(".dl-files summary")).to_contain_text(["c.txt"])


def test_a_message_does_not_go_without_a_file_that_was_refused_after_send_was_pressed(page):
    held = []
    page.route("**/ui/files/attach*", lambda route: held.append(route), times=1)
    page.route("**/ui/act*", lambda route: held.append(route), times=1)
    attach(page, {"b.png": b"\x89PNG\r\n\x1a\n\0\0"})
    send(page, "a caption?")
    wait_for(lambda: page.title() and held)  # Playwright hears of a request only during a call
    held.pop().continue_()
    expect(page.locator(".dl-refused")).to_contain_text("b.png")
    wait_for(lambda: page.title() and held)
    held.pop().continue_()
    expect(page.locator("#problem")).to_contain_text("one of its files was left out")
    expect(box(page)).to_have_value("a caption?")
    page.locator("#send").click()
    expect(page.locator(".dl-reply")).to_have_text(["CAPTION."])


def test_typing_straight_after_enter_is_the_next_message(page, app):
    box(page).focus()
    page.keyboard.type("a first?\nand a second")
    await_reply(page, 1)
    assert last_message(app) == "a first?"
    expect(box(page)).to_have_value("and a second")


def test_a_double_click_on_send_does_not_stop_the_reply(page, app):
    app.tap.hold_at = 1
    send(page, "a porcupine?")
    expect(page.locator("#stop")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    box(page).fill("too soon?")
    box(page).press("Enter")
    expect(page.locator("#problem")).to_contain_text("still being written")
    app.tap.hold_at = None
    expect(page.locator(".dl-reply")).to_have_text(["PORCUPINE."])
    expect(page.locator("#problem")).to_be_hidden()
    expect(box(page)).to_have_value("too soon?")


def test_an_edit_adds_and_removes_files_and_outlives_a_reload(page, app):
    attach(page, {"old.txt": b"old", "kept.txt": b"kept"})
    ask(page, "and these?", 1)
    page.locator("[data-action=edit]").click()
    page.locator(".dl-editor textarea").fill("and those?")
    page.locator(".dl-editor").get_by_label("Remove old.txt").click()
    with page.expect_file_chooser() as chooser:
        page.locator(".dl-editor [data-attach]").click()
    chooser.value.set_files({"name": "new.txt", "mimeType": "text/plain", "buffer": b"new"})
    expect(chips(page, ".dl-editor")).to_contain_text(["kept.txt", "new.txt"])
    page.reload()
    expect(page.locator(".dl-editor textarea")).to_have_value("and those?")
    page.locator(".dl-editor .dl-primary").click()
    expect(page.locator(".dl-reply")).to_have_text("THOSE.")
    expect(page.locator(".dl-files summary")).to_contain_text(["kept.txt", "new.txt"])
    assert "old" not in last_message(app) and page.locator(".dl-editor").count() == 0


def test_an_unsent_message_stays_with_its_chat(page, app):
    first = page.url
    attach(page, {"mine.txt": b"mine"})
    box(page).fill("for the first")
    visit(page, app, ChatRecord("Another"))
    expect(box(page)).to_have_value("")
    expect(chips(page)).to_have_count(0)
    page.get_by_role("button", name="test_an_unsent_message_stays").click()
    expect(page).to_have_url(first)
    expect(box(page)).to_have_value("for the first")
    expect(chips(page)).to_contain_text(["mine.txt"])


def test_two_tabs_on_one_chat_share_its_text_and_neither_writes_over_the_other(browser, page, app):
    with opened(browser, app) as second:
        second.evaluate(
            "url => void (location.href = url)", page.url.partition("#")[0] + "#" + chat_id(app, page)
        )
        expect(second).to_have_title(page.title())
        box(page).fill("a long thought")
        expect(box(second)).to_have_value("a long thought")
        second.route("**/ui/unsent/texts*", lambda route: route.fulfill(json={"problem": "It lags behind."}))
        box(second).clear()
        expect(box(page)).to_have_value("")
        box(page).fill("another thought")
        wait_for(lambda: app.keeper.store.open(chat_id(app, page)).unsent)
        box(second).press("x")
        expect(box(second)).to_have_value("another thought\nx")
        box(second).press("Backspace")
        expect(box(page)).to_have_value("another thought\n")


def test_a_chip_names_a_regional_encoding_previews_the_text_and_reads_it_again(page, app):
    attach(page, {"city.txt": "Łódź".encode("cp1250"), "days.csv": "day,open\n月,9\n火,10".encode("cp932")})
    expect(page.locator(".dl-encoding")).to_have_text(["Windows-1250", "Shift-JIS"])
    chips(page).first.locator("[data-preview]").click()
    text = page.locator("#preview pre")
    expect(text).to_have_text("Łódź")
    page.locator("#encoding").select_option("utf-8")
    expect(page.locator("#preview #problem")).to_contain_text("is not in UTF-8")
    page.locator("#encoding").select_option("cp1252")
    expect(text).to_have_text("£ódŸ")
    page.keyboard.press("Escape")
    expect(page.locator(".dl-encoding").first).to_have_text("Windows-1252")
    expect(chips(page).first.locator("[data-preview]")).to_be_focused()
    ask(page, "but where?", 1)
    assert "£ódŸ" in last_message(app) and "月,9\n火,10" in last_message(app)


def test_a_message_over_the_limit_names_it_until_it_is_shortened(page):
    box(page).evaluate(
        """box => {
            box.hidden = true; // laying out so much text would take longer than the rest of this file
            box.value = "x".repeat(5 << 20);
            box.dispatchEvent(new Event("input", { bubbles: true }));
        }"""
    )
    page.locator("#send").click()
    expect(page.locator("#problem")).to_contain_text("the limit is 4 MiB")
    wait_for(lambda: box(page).evaluate("box => box.value.length") == 5 << 20)
    box(page).evaluate(
        """box => {
            Object.assign(box, { value: "short", hidden: false });
            box.dispatchEvent(new Event("input", { bubbles: true }));
        }"""
    )
    expect(page.locator("#problem")).to_be_hidden()


@pytest.mark.parametrize("last_words", [["join"], ["join", "leave"], ["leave", "join"]])
def test_a_new_tab_takes_up_the_text_of_a_closed_one_but_not_of_a_hidden_one(last_words):
    with serving(echoing) as app, owner_of(app, "/ui") as http:

        def post(route, tab, **fields):
            return http.post(route, params={"tab": tab}, json=fields).raise_for_status().json()

        chat = post("join", "first", chat="", hidden=False)["chat"]
        post("unsent/write", "first", chat=chat, place="", text="half a thought")
        for route in last_words:
            post(route, "first", chat=chat, hidden=True)
        texts = post("join", "second", chat="", hidden=False)["texts"]
        assert texts.get("") == ("half a thought" if "leave" in last_words else None)


def test_nothing_is_lost_to_a_restart_or_to_a_model_that_is_still_loading(browser, tmp_path):
    database = tmp_path / "chats.sqlite"
    may_load = threading.Event()

    def slowly(report):
        assert may_load.wait(120)
        return echoing(report)

    with closing(browser.new_page()) as page:
        with serving(slowly, database=database) as app:
            page.goto(app.link)
            expect(page.locator(".dl-loading")).to_be_visible()
            page.locator("#open-settings").click()
            page.locator("#system textarea").fill("Be loud")
            attach(page, {"long.txt": b"x" * 900})
            send(page, "a summary")
            expect(page.locator("#attachments")).to_contain_text("will be sent once the model has loaded")
            may_load.set()
            expect(page.locator("#problem")).to_contain_text("long.txt")
            expect(chips(page)).to_contain_text("Too long for the context")
            expect(box(page)).to_have_value("a summary")
            expect(page.locator("article")).to_have_count(0)
        expect(page.locator(".dl-banner")).to_contain_text("not running")
        page.locator("#max_tokens :is(input, textarea)").fill("3")
        box(page).press("End")
        page.keyboard.type(" please?")

        with serving(echoing, database=database, port=urlsplit(app.address).port) as app:
            expect(page.locator(".dl-banner")).to_be_empty()
            wait_for(lambda: app.keeper.settings() == {"max_tokens": "3"})
            expect(box(page)).to_have_value("a summary please?")
            page.close()
            with opened(browser, app) as page:
                expect(box(page)).to_have_value("a summary please?")
                page.get_by_label("Remove long.txt").click()
                page.locator("#send").click()
                expect(page.locator(".dl-reply")).to_have_text("PLE")
                assert app.tap.requests[-1].messages[0].content == "Be loud"
