"""Driving the page in Chromium."""

import os
import shutil
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@contextmanager
def chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs chromium on PATH, or CHROMIUM set to it"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@contextmanager
def opened(browser, app, **options):
    """Fails if the page logs an error, opens a dialog or asks another origin for anything."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
    page, problems = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda r: r.url.startswith((app.address, "data:", "blob:")) or problems.append(r.url))
    try:
        page.goto(app.link)
        expect(page.locator("#model")).not_to_have_text("Connecting…")
        yield page
        assert problems == [], problems
    finally:
        print(*problems, sep="\n", end="", file=sys.stderr)  # they often explain another failure
        context.close()


def send(page, text):
    page.locator("#message textarea").fill(text)
    page.locator("#send").click()


def await_reply(page, number):
    expect(page.locator("article").nth(number - 1).locator("[data-action=regenerate]")).to_be_attached()
    expect(page.locator("#send")).to_be_visible()


def ask(page, text, number):
    send(page, text)
    await_reply(page, number)
    assert page.locator("article .dl-error").count() == 0


def choose(page, row, item):
    page.locator("#chat-list li").nth(row).locator("summary").click()
    page.locator("#chat-list details[open]").get_by_text(item).click()


def attach(page, files):
    """Picks these files, given as their bytes by name."""
    picked = [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in files.items()]
    page.locator("#attach-files").set_input_files(picked)


def paste(page, png):
    """Goes through the real clipboard, with HTML beside the image as a browser's Copy image has it."""
    page.evaluate(
        """bytes => navigator.clipboard.write([new ClipboardItem({
            "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }),
            "text/html": new Blob(["<img>"], { type: "text/html" }),
        })])""",
        list(png),
    )
    page.locator("#message textarea").press("Control+V")


def visit(page, app, chat):
    """Stores the chat and opens it, which is much quicker than a new page."""
    app.keeper.store.add_whole(chat)
    app.keeper.changes += 1
    page.evaluate("id => void (location.hash = id)", chat.id)
    expect(page).to_have_title(f"{chat.title} · Draftlight")
