"""Saved chats, versions and files, in Chromium."""

import codecs

import pytest
from playwright.sync_api import expect

from draftlight.chats.records import ChatRecord, Turn
from tests.support.browser import ask, choose, opened, send
from tests.support.processes import wait_for
from tests.support.replies import certain, echoing, says, scripted, thinker
from tests.support.serving import serving

pytestmark = pytest.mark.browser

HOSTILE = "<img src=x onerror=alert(1)> ${6*7} {{x}}"


def test_chats_settings_and_traces_outlive_the_app(browser, tmp_path):
    database = tmp_path / "chats.sqlite"
    with serving(echoing, database=database) as app, opened(browser, app) as page:
        page.locator("#open-settings").click()
        page.locator("#system textarea").fill("Be loud")
        page.locator("#top_p input[type=range]").fill("0.5")
        page.locator("#highlights input").uncheck()
        page.get_by_text("Advanced").click()
        page.get_by_label("Strict (lossy)").check()
        ask(page, f"{HOSTILE} walrus?", 1)
        origins = page.locator("[data-origin]").evaluate_all("spans => spans.map(s => s.dataset.origin)")
        rounds = page.locator("[data-round]").count()
        page.locator("#new-chat").click()
        expect(page.locator("#system textarea")).to_have_value("")
        ask(page, "an otter?", 1)
        assert [message.content for message in app.tap.requests[-1].messages] == ["an otter?"]
        page.reload()
        expect(page.locator("#top_p input[type=number]")).to_have_value("0.5")
        expect(page.locator("[data-origin]").first).to_have_css("text-decoration-line", "none")

    with serving(echoing, database=database, speculation={}) as app, opened(browser, app) as page:
        titles = page.locator("#chat-list b")
        expect(titles).to_have_text(["an otter?", f"{HOSTILE} walrus?"])
        page.locator("#chat-search").fill("WALR")
        expect(titles).to_have_count(1)
        titles.click()
        expect(page.locator(".dl-reply")).to_have_text("WALRUS.")
        assert page.locator("[data-origin]").evaluate_all("all => all.map(s => s.dataset.origin)") == origins
        assert page.locator("[data-round]").count() == rounds and page.locator("[data-rejected]").count()
        expect(page.locator("[data-figure=lossy]")).to_be_visible()
        page.locator("#open-settings").click()
        page.locator("#highlights input").check()
        page.locator("[data-origin=resampled]").first.click()
        expect(page.locator("#inspector")).to_contain_text("The draft model guessed “Z”")
        ask(page, "and seal?", 2)
        sent = app.tap.requests[-1]
        assert (sent.messages[0].content, sent.sampling.top_p, app.tap.steering.speculation.rule) == (
            "Be loud",
            0.5,
            None,
        )

        page.locator("#chat-search").fill("")
        expect(titles).to_have_count(2)
        choose(page, 0, "Rename")
        page.locator("#chat-list input").fill("Sea <b>life")
        page.keyboard.press("Enter")
        expect(page).to_have_title("Sea <b>life · Draftlight")
        choose(page, 0, "Delete")
        expect(titles).to_have_text(["an otter?"])
        expect(page.locator(".dl-welcome")).to_be_visible()
        page.locator("#undo-delete").click()
        expect(titles).to_have_text(["Sea <b>life", "an otter?"])


def test_a_chats_menu_stays_open_when_the_list_changes(browser):
    with serving(echoing, max_tokens=4) as app, opened(browser, app) as page:
        ask(page, "a penguin?", 1)
        page.locator("#chat-list summary").click()
        renaming = {"chat": page.url.partition("#")[2], "title": "Birds"}
        page.request.post(f"{app.address}/ui/chats/rename", data=renaming)
        expect(page.locator("#chat-list b")).to_have_text("Birds")
        assert page.locator("#chat-list details[open]").count() == 1


def test_edit_regenerate_continue_copy_and_the_context_meter(browser):
    with serving(echoing, max_tokens=4) as app, opened(browser, app) as page:
        replies = page.locator(".dl-reply")
        ask(page, "a penguin?", 1)
        page.locator("[data-action=continue]").click()
        expect(replies).to_have_text("PENGUIN.")
        expect(page.locator("#context")).to_have_text("382 of 400 tokens left")
        expect(page.locator("[data-figure=accepted] b")).to_contain_text(
            f"{page.locator('[data-origin=accepted]').count()} of"
        )
        page.locator("[data-action=copy]").click()
        wait_for(lambda: page.evaluate("navigator.clipboard.readText()") == "PENGUIN.")
        ask(page, "an ox?", 2)

        page.locator("[data-action=edit]").first.click()
        page.locator(".dl-editor textarea").fill("a cat?")
        page.keyboard.press("Enter")
        expect(replies).to_have_text(["CAT."])
        page.locator("[data-action=regenerate]").click()
        expect(page.locator(".dl-version")).to_have_text("3 / 3")
        assert [message.content for message in app.tap.requests[-1].messages] == ["a cat?"]
        for version in ("2 / 3", "1 / 3"):
            page.get_by_label("Previous version").click()
            expect(page.locator(".dl-version")).to_have_text(version)
        expect(replies).to_have_text(["PENGUIN.", "OX."])

        ask(page, "x" * 380 + " a?", 3)
        expect(page.locator("#context")).to_contain_text("1 oldest turn left out")
        marks = [article.locator(".dl-left-out").count() for article in page.locator("article").all()]
        assert marks == [1, 0, 0]
        for number in (4, 5):
            ask(page, " ?", number)
            expect(page.locator("#context")).to_contain_text("2 oldest turns left out")
            expect(page.get_by_text("outgrew the context")).to_have_count(2)


def test_attachments_exports_and_imports(browser, tmp_path):
    with serving(echoing) as app, opened(browser, app) as page:

        def bring(selector, name, data):
            page.locator(selector).set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})

        bring("#attach-files", "a.png", b"\x89PNG\r\n\x1a\n\0\0")
        expect(page.locator(".dl-refused")).to_contain_text("a.png")
        page.get_by_label("Dismiss a.png").click()
        for name in ("wrong.txt", "<b>é.csv"):
            bring("#attach-files", name, codecs.BOM_UTF16_LE + "één,<i>\r\n".encode("utf-16-le"))
            expect(page.locator("#attachments")).to_contain_text(name)
        page.locator("[data-detach]").first.click()
        expect(page.locator("[data-detach]")).to_have_count(1)
        ask(page, f"{HOSTILE} <script>alert(2)</script>?", 1)
        prompt = app.tap.requests[-1].messages[0].content
        assert "<b>é.csv" in prompt and "één,<i>\n" in prompt and "wrong" not in prompt
        expect(page.locator("#attachments .dl-file")).to_contain_text(["stays with this chat"])

        for kind in ("Markdown", "HTML", "JSON"):
            with page.expect_download() as download:
                choose(page, 0, f"Export as {kind}")
            download.value.save_as(tmp_path / f"chat.{kind.lower()}")
        assert "één" in (tmp_path / "chat.markdown").read_text(encoding="utf-8")
        answer, marks = (
            page.locator(".dl-reply").text_content(),
            page.locator("[data-origin=accepted]").count(),
        )

        bring("#import-file", "bad.json", b'{"format": 1')
        expect(page.locator("#problem")).to_contain_text("bad.json")
        original = page.url
        page.locator("#import-file").set_input_files(tmp_path / "chat.json")
        expect(page.locator("#chat-list li")).to_have_count(2)
        expect(page).not_to_have_url(original)
        page.locator("[data-origin=accepted]").first.click()
        expect(page.locator("#inspector [data-bars=target]")).to_be_visible()

        page.set_content((tmp_path / "chat.html").read_text(encoding="utf-8"))
        assert page.locator(".dl-reply").text_content() == answer and page.locator("script, img").count() == 0
        assert page.locator("[data-origin=accepted]").count() == marks > 0
        expect(page.locator("[data-origin=accepted]").first).to_have_css("text-decoration-line", "underline")


def test_reasoning_folds_is_highlighted_and_stays_out_of_the_next_prompt(browser):
    model = says("<think>", "hmm</think>\nYes")
    with serving(lambda report: thinker(model)) as app, opened(browser, app) as page:
        page.locator("#open-settings").click()
        expect(page.locator("#thinking")).to_be_visible()
        ask(page, "?", 1)
        thought = page.locator(".dl-thinking .dl-reply")
        expect(page.locator("[data-part=reply]")).to_have_text("Yes")
        expect(thought).to_be_hidden()
        page.locator(".dl-thinking summary").click()
        expect(thought).to_have_text("hmm")
        expect(thought.locator("[data-origin=accepted]").first).to_be_visible()
        page.locator("#thinking input").uncheck()
        ask(page, "so", 2)
        assert [request.thinking for request in app.tap.requests] == [True, False]
        assert app.tap.requests[1].messages[1].content == "Yes"


def test_a_damaged_database_is_reported_and_left_alone(browser, tmp_path):
    (database := tmp_path / "chats.sqlite").write_bytes(b"not a database" * 99)
    with serving(echoing, database=database) as app, opened(browser, app) as page:
        expect(page.locator(".dl-banner .dl-error")).to_contain_text("damaged")
        ask(page, "still here?", 1)
    assert database.read_bytes() == b"not a database" * 99


def test_what_cannot_fit_is_refused_while_the_user_still_has_it(browser):
    endless = lambda report: scripted(lambda tokens: certain(120), context=64)  # noqa: E731
    with serving(endless) as app, opened(browser, app) as page:
        app.worker.wait_until_loaded()
        for name, size in {"big.txt": 999, "small.txt": 9}.items():
            file = {"name": name, "mimeType": "text/plain", "buffer": b"<" * size}
            page.locator("#attach-files").set_input_files(file)
            expect(page.locator("#alerts")).to_contain_text(name)
        expect(page.locator("#attachments .dl-file").first).to_contain_text("Too long for the context")
        page.get_by_label("Remove big.txt").click()
        expect(page.locator("#attachments .dl-file")).to_have_text(["small.txt 9 characters×"])
        send(page, "y" * 40)
        expect(page.locator("#problem")).to_contain_text("With small.txt, the prompt has 90 tokens")
        expect(page.locator("#message textarea")).to_have_value("y" * 40)
        page.locator("#attach-files").set_input_files(file | {"buffer": b"\0"})
        expect(page.locator(".dl-refused").last).to_contain_text("binary")
        page.locator("#send").click()
        expect(page.locator("#problem")).to_contain_text("90 tokens")
        ask(page, "y", 1)
        expect(page.locator("#problem")).to_be_hidden()
        page.locator(".dl-files summary").click()
        expect(page.locator(".dl-files pre")).to_have_text("<" * 9, use_inner_text=True)

        page.locator("[data-action=continue]").click()
        expect(page.locator("#problem")).to_contain_text("This reply fills the context of 64 tokens")
        expect(page.locator(".dl-ending")).to_have_text("Reached the length limit")


def test_a_long_list_keeps_its_length_through_a_delete_and_an_undo(browser):
    with serving(echoing) as app:
        for number in range(60):
            turn = Turn("hello", ending="stop")
            app.keeper.store.add_whole(ChatRecord(f"Chat {number}", None, turn.id, {turn.id: turn}))
        with opened(browser, app) as page:
            rows = page.locator("#chat-list li")
            expect(rows).to_have_count(50)
            page.locator("#more-chats").click()
            page.get_by_text("Chat 3", exact=True).click()
            expect(page).to_have_title("Chat 3 · Draftlight")
            choose(page, 56, "Delete")
            expect(rows).to_have_count(59)
            expect(page).to_have_title("Draftlight")
            page.locator("#undo-delete").click()
            expect(rows).to_have_count(60)
            expect(page).to_have_title("Chat 3 · Draftlight")
