"""How far the screen is behind a 2,000-token stream at 200 tok/s, in a chat of 40 messages."""

import json
import re
import statistics
import tempfile
import time
from bisect import bisect_left
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from draftlight_assets import read
from draftlight_backend.events import Finished, Round, Started, Stats
from tests.support import chatterbox
from tests.support.browser import await_reply, chromium, opened, send
from tests.support.replies import reply, says, scripted
from tests.support.serving import serving

TOKENS, RATE, ROUND_TOKENS, EARLIER_TURNS = 2000, 200, 4, 20
CODE = (
    "```python\n"
    + "for item in basket:\n    total += item.price * (1 - rate)  # after discounts\n" * 12
    + "```\n\n"
)
PIECES = re.findall(r"\s*\w{1,6}|\s*\W", read("html/how_it_works.md") + "\n" + CODE)
# After each frame is painted, notes the time and the last token on show.
WATCH = """() => {
  window.seen = [];
  let waiting = false;
  new MutationObserver(() => {
    if (waiting) return;
    waiting = true;
    requestAnimationFrame(() => {
      waiting = false;
      const blocks = document.querySelector("article:last-child [data-part=reply]");
      const last = [...blocks.lastElementChild?.querySelectorAll("[data-token]") ?? []].at(-1);
      if (last) setTimeout(() => window.seen.push([Number(last.dataset.token), Date.now() / 1000]));
    });
  }).observe(document.querySelector(".dl-turns"), { childList: true, subtree: true, characterData: true });
}"""


class Paced(chatterbox.Counter):
    """Streams Markdown, with real traces, and notes when each token left."""

    def __init__(self):
        engine = scripted(says("abcdefghij"), says("abcdXfghij"))
        self.info, self.whole_prompt = engine.info, engine.whole_prompt
        self.samples, self.sent = reply(engine, k=3, trace=True).tokens, []

    def reply(self, request, steering):
        timed = len(request.messages) > 2 * EARLIER_TURNS
        pairs = islice(zip(cycle(PIECES), cycle(self.samples)), TOKENS if timed else 250)
        tokens, began = [replace(sample, text=piece) for piece, sample in pairs], time.time()
        yield Started(())
        for start in range(0, len(tokens), ROUND_TOKENS):
            if timed:
                time.sleep(max(began + start / RATE - time.time(), 0))
                self.sent += [began + start / RATE] * ROUND_TOKENS
            stats = Stats(start, RATE + start % 7, 0.1, start // 4, start, start // 2, 4, 100, 2)
            yield Round(tuple(tokens[start : start + ROUND_TOKENS]), 4, stats, 3, "model", 0.005, 0.015)
        yield Finished("stop", (), stats)


if __name__ == "__main__":
    engine = Paced()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(lambda report: engine, database=Path(folder, "chats.sqlite")) as app,
        chromium() as browser,
        opened(browser, app) as page,
    ):
        for number in range(1, EARLIER_TURNS + 1):
            send(page, f"Message {number}")
            await_reply(page, number)
        send(page, "The long one")
        page.locator("article").nth(EARLIER_TURNS).wait_for()
        page.evaluate(WATCH)
        page.wait_for_timeout(1000 * TOKENS / RATE + 2000)
        shown, times = zip(*page.evaluate("window.seen"), strict=True)
    lags = [
        times[bisect_left(shown, index)] - sent for index, sent in enumerate(engine.sent[: shown[-1] + 1])
    ]
    figures = {
        "tokens": len(lags),
        "median_s": statistics.median(lags),
        "p95_s": statistics.quantiles(lags, n=20)[-1],
    }
    print(json.dumps(figures))
