"""The CPU time that the server and Chromium take from a model while a reply streams, and while none does."""

import argparse
import json
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import psutil

from draftlight_backend.events import Finished, Round, Started, Stats
from tests.measure.stream_lag import PIECES
from tests.support import chatterbox
from tests.support.browser import chromium, opened, send
from tests.support.replies import reply, says, scripted
from tests.support.serving import serving

ROUND_TOKENS = 3


class Paced(chatterbox.Counter):
    """Sleeps where a model on a CPU would compute, so that all the CPU time spent is the page's."""

    def __init__(self, tokens, rate):
        engine = scripted(says("abcdefghij"), says("abcdXfghij"))
        self.info = replace(engine.info, on_cpu=True, context=8192)
        self.whole_prompt = engine.whole_prompt
        samples = reply(engine, k=3, trace=True).tokens
        pairs = islice(zip(cycle(PIECES), cycle(samples)), tokens)
        self._tokens = [replace(sample, text=piece) for piece, sample in pairs]
        self._rate = rate

    def reply(self, request, steering):
        yield Started((1,))
        for start in range(0, len(self._tokens), ROUND_TOKENS):
            time.sleep(ROUND_TOKENS / self._rate)
            speed = self._rate + start % 7
            stats = Stats(start, speed, 0.1, start // 3, start, start // 2, 3, 20, speed / 20)
            tokens = tuple(self._tokens[start : start + ROUND_TOKENS])
            yield Round(tokens, 2 + start % 4, stats, 2, "model", 0.01, 0.05 + start % 5 / 1000, auto=True)
        yield Finished("stop", (), stats)


def cpu_seconds():
    browser = [child for child in psutil.Process().children(recursive=True) if "chrom" in child.name()]
    return Counter(server=time.process_time(), chromium=sum(sum(each.cpu_times()[:2]) for each in browser))


def share_of_a_core(seconds):
    before = cpu_seconds()
    time.sleep(seconds)
    return {name: round((used - before[name]) / seconds, 3) for name, used in cpu_seconds().items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=40, help="in tokens a second")
    parser.add_argument("--seconds", type=float, default=15)
    flags = parser.parse_args()
    engine = Paced(int(flags.rate * (flags.seconds + 3)), flags.rate)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(lambda report: engine, database=Path(folder, "chats.sqlite")) as app,
        chromium() as browser,
        opened(browser, app) as page,
    ):
        page.wait_for_timeout(5000)  # for Gradio to finish loading
        print(json.dumps({"idle": share_of_a_core(5)}), flush=True)
        send(page, "Go on")
        page.locator("[data-token]").first.wait_for()
        print(json.dumps({"streaming": share_of_a_core(flags.seconds)}))
