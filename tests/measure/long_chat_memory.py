"""The app's resident memory over 200 turns of one chat in Chromium, on SmolLM2-135M. Linux only."""

import json
import re
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import chromium, opened, send
from tests.support.checkpoints import SMALL
from tests.support.processes import running_app

if __name__ == "__main__":
    megabytes = {}
    # A small context is full after a few turns, so that the cache's growth hides nothing.
    flags = ["--model", SMALL, "--drafter", "lookup", "--context", 256, "--max-tokens", 40]
    with (
        tempfile.TemporaryDirectory() as home,
        running_app(*flags, DRAFTLIGHT_HOME=home) as app,
        chromium() as browser,
        opened(browser, app) as page,
    ):
        for turn in range(1, 201):
            send(page, f"Tell me about the number {turn}.")
            last = page.locator("article").last
            expect(last.locator(".dl-message")).to_contain_text(f"number {turn}.")
            expect(last.locator("[data-action=regenerate]")).to_be_attached()
            if turn in (20, 50, 100, 150, 200):
                status = Path(f"/proc/{app.process.pid}/status").read_text()
                megabytes[turn] = round(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024 / 1e6, 1)
    print(json.dumps({"resident_mb_by_turn": megabytes}))
