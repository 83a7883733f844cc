"""The page in Chromium."""

import threading

import pytest
from playwright.sync_api import expect

from draftlight_backend.requests import Sampling
from draftlight_models.progress import Progress
from tests.support.browser import await_reply, opened, send
from tests.support.pretend_gpu import pretend_gpu
from tests.support.replies import certain, load, says, scripted
from tests.support.serving import serving

pytestmark = pytest.mark.browser


HOSTILE = (
    "<script>alert(1)</script> <img src=x onerror=alert(2)> List<Item> ${6*7} {{x}} "
    "![a](/x.png) [b](javascript:alert(3))"
)
CODE = "if a < b:\n    print('${6*7}')\n"


def test_text_stays_text_and_markdown_renders_in_a_narrow_dark_window(browser):
    answer = (
        f"{HOSTILE}\n\n- one\n- two\n\n| a | b |\n|---|---|\n| {'wide' * 30} | 2 |\n\n```python\n{CODE}```"
    )
    model, draft = (says(HOSTILE[1:], text) for text in (answer, answer.replace("t", "T")))
    with (
        serving(lambda report: scripted(model, draft, context=2000), api_key="k3y") as app,
        opened(
            browser,
            app,
            viewport={"width": 360, "height": 700},
            color_scheme="dark",
        ) as page,
    ):
        send(page, HOSTILE)
        await_reply(page, 1)
        expect(page.locator(".dl-message")).to_have_text(HOSTILE)
        expect(page.locator(".dl-reply > p")).to_have_text(HOSTILE)
        assert page.locator("article :is(script, img, a)").count() == 0
        assert (page.locator(".dl-reply li").count(), page.locator(".dl-reply td").count()) == (2, 2)
        page.locator(".dl-copy").click()
        expect(page.locator(".dl-copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == CODE

        assert page.locator(".dl-scroll").evaluate("e => e.scrollWidth <= e.clientWidth")
        for control in ("#message", "#send", "#speculation", "#k", "#new-chat", "#legend"):
            expect(page.locator(control)).to_be_in_viewport(ratio=1)
        spans = [
            page.locator(f"[data-origin={o}]").first for o in ("accepted", "resampled", "bonus", "plain")
        ]
        assert len({span.evaluate("e => getComputedStyle(e).textDecorationStyle") for span in spans}) == 4
        page.locator("#open-settings").click()
        page.locator("#highlights input").uncheck()
        expect(spans[1]).to_have_css("text-decoration-line", "none")


def test_progress_shows_while_loading_and_an_early_message_waits(browser):
    loaded = threading.Event()

    def slow_load(report):
        report(Progress("Downloading <b>it</b>", 250_000_000, 1_000_000_000, in_bytes=True))
        loaded.wait(120)
        engine = scripted(says("Hello"))
        engine.default_sampling = Sampling(top_p=0.8)
        engine.pair.fast_paths.findings.tell("Running uncompiled")
        return engine

    with serving(slow_load) as app, opened(browser, app) as page:
        expect(page.locator(".dl-loading")).to_contain_text("Downloading <b>it</b>25% · 250 of 1,000 MB")
        send(page, "?")
        expect(page.locator(".dl-waiting")).to_have_text("Waiting for the model to load…")
        loaded.set()
        expect(page.locator(".dl-reply")).to_have_text("Hello")
        expect(page.locator(".dl-banner")).to_have_text("Running uncompiled")
        expect(page.locator("#top_p input[type=number]")).to_have_value("0.8")


def test_settings_reach_the_decoder_and_mistakes_lose_nothing(browser):
    with (
        serving(lambda report: scripted(lambda tokens: certain(120), context=64)) as app,
        opened(browser, app) as page,
    ):
        app.worker.wait_until_loaded()
        page.locator("#open-settings").click()
        page.locator("#temperature input[type=range]").fill("0.25")
        page.locator("#max_tokens :is(input, textarea)").fill("5")
        page.locator("#system textarea").fill("S")
        page.locator("#stops textarea").fill("END\n\\n\\n")
        page.locator("#seed :is(input, textarea)").fill("<i>")
        send(page, "y" * 99)
        expect(page.locator("#problem")).to_contain_text("The seed must be a whole number, not '<i>'")
        expect(page.locator("#message textarea")).to_have_value("y" * 99)

        page.locator("#seed :is(input, textarea)").fill("42")
        page.locator("#message textarea").press("Enter")
        expect(page.locator("#problem")).to_contain_text("100 tokens")
        expect(page.locator("#message textarea")).to_have_value("y" * 99)
        assert page.locator("article").count() == 0
        send(page, "short")
        expect(page.locator(".dl-reply").last).to_have_text("xxxxx")
        sent = app.tap.requests[-1]
        assert [message.content for message in sent.messages] == ["S", "short"]
        assert (sent.sampling, sent.stop) == (Sampling(0.25, seed=42), ("END", "\n\n"))

        page.reload()
        expect(page.locator(".dl-reply").last).to_have_text("xxxxx")
        with opened(browser, app) as other_tab:
            expect(other_tab.locator("#model")).to_contain_text("scripted")
            assert other_tab.locator("article").count() == 0


def test_the_page_says_what_stepped_down(browser, pair, monkeypatch):
    def no_capture(work):
        raise RuntimeError("planted <failure>")

    pretend_gpu(monkeypatch, capture=no_capture, no_triton="Triton is not installed")
    with serving(lambda report: load(*pair), max_tokens=9) as app, opened(browser, app) as page:
        expect(page.locator("#model")).to_contain_text("Pretend GPU, float32, PyTorch kernels")
        expect(page.locator(".dl-banner")).to_contain_text(
            "without CUDA graphs. What failed: graphs (planted <failure>)"
        )
        send(page, "hello")
        expect(page.locator("[data-figure=from-draft]")).to_be_visible()
