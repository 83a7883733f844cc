"""Kills the real app 20 times in mid-reply, and compares the database with what the page showed."""

import json
import random
import tempfile
from contextlib import closing
from pathlib import Path

from draftlight.chats.storage.store import ChatStore
from tests.support.browser import await_reply, chromium, send
from tests.support.checkpoints import MEDIUM
from tests.support.processes import running_app

LONG = "Count from 1 to 300, in words, one number a line."
# When each round first showed on the page.
WATCH = """() => {
  window.seen = [];
  setInterval(() => {
    const rounds = document.querySelectorAll("article:last-child [data-round]").length;
    while (window.seen.length < rounds) window.seen.push(Date.now() / 1000);
  }, 20);
}"""

if __name__ == "__main__":
    chance, losses = random.Random(0), []
    with tempfile.TemporaryDirectory() as home, chromium() as browser:
        for _ in range(20):
            with running_app("--model", MEDIUM, "--temperature", 0, DRAFTLIGHT_HOME=home) as app:
                page = browser.new_page()
                page.goto(app.link)
                page.locator("#model b").wait_for()
                send(page, "What is the capital of France?")
                await_reply(page, 1)
                send(page, LONG)
                page.locator("article").nth(1).locator("[data-round]").first.wait_for()
                page.evaluate(WATCH)
                page.wait_for_timeout(chance.uniform(1200, 2200))
                killed_at = page.evaluate("Date.now() / 1000")
                app.process.kill()
                seen, chat_id = page.evaluate("window.seen"), page.url.partition("#")[2]
                page.close()
            with closing(ChatStore(Path(home, "chats.sqlite"))) as store:
                finished, cut = store.open(chat_id).turns.values()
                assert len(store.listing()) == len(losses) + 1
            assert "Paris" in finished.answer() and (finished.ending, cut.ending) == ("stop", "interrupted")
            assert cut.message == LONG and cut.answer()
            losses.append(max(killed_at - min(seen[len(cut.rounds) :], default=killed_at), 0))
    print(json.dumps({"kills": len(losses), "most_lost_s": max(losses)}))
