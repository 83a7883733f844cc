"""The cost of listing, searching and opening with 2,000 chats and one of 400 messages, and at a tenth."""

import argparse
import json
import random
import statistics
import tempfile
import time
from contextlib import closing
from itertools import accumulate
from pathlib import Path

from draftlight.chats.records import ChatRecord, RoundRecord, Turn
from draftlight.chats.storage.keeper import Keeper
from draftlight.chats.storage.store import ChatStore
from draftlight.settings import ReplySettings
from draftlight.ui.preferences import Preferences
from draftlight.ui.routes.stream import Screen
from draftlight.ui.tabs import Tabs
from draftlight_backend.events import Token
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions
from draftlight_backend.serving.worker import Worker
from draftlight_backend.traces import Candidate, Guess, Trace

REPLY_TOKENS = 200
ORIGINS = ("accepted", "accepted", "accepted", "resampled", "bonus")
COMMON, RARE = "the", "quokka"  # in every chat, and in one


class Writer:
    """Chats of made-up words that are as unevenly common as real ones."""

    def __init__(self):
        self.rng = rng = random.Random(0)
        made_up = ("".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 9))) for _ in range(20_000))
        self.vocabulary = [f" {word}" for word in (COMMON, *made_up)]
        self.weights = list(accumulate(1 / rank for rank in range(1, len(self.vocabulary) + 1)))
        self.traces = [self.trace() for _ in range(2000)]

    def words(self, count):
        return self.rng.choices(self.vocabulary, cum_weights=self.weights, k=count)

    def trace(self):
        share, (word, guessed) = self.rng.random, self.words(2)
        tops = [tuple(Candidate(text, share()) for text in self.words(8)) for _ in range(2)]
        guess = Guess(guessed, share(), share(), share(), share())
        return Trace(
            1, "model", "exact", 0.1, False, word, share(), share(), None, guess, None, *tops, (), ""
        )

    def chat(self, turns):
        chat = ChatRecord("".join(self.words(5)))
        for _ in range(turns):
            traces = self.rng.sample(self.traces, REPLY_TOKENS)
            pairs = zip(self.words(REPLY_TOKENS), traces, strict=True)
            turn = Turn("".join(self.words(20)), chat.leaf, ending="stop")
            turn.tokens = [Token(1000, word, self.rng.choice(ORIGINS), trace=trace) for word, trace in pairs]
            turn.rounds = [
                RoundRecord("model", 3, 2, self.rng.random(), self.rng.random()) for _ in range(70)
            ]
            chat.turns[turn.id], chat.leaf = turn, turn.id
        return chat


def median_ms(work, repeats):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 3)


def opened_on_page(keeper, chat_id):
    """All that the server does for a click in the sidebar: it reads the chat and draws its latest turns."""
    tabs = Tabs(Worker(Loader(LoadOptions()), print), keeper, Preferences(keeper, ReplySettings(), {}))
    tab = tabs.of("tab")
    tab.show(tabs.open(chat_id))
    assert Screen(tabs).patch(tab)["turns"]


def measure(chats, turns, repeats):
    writer = Writer()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.sqlite"
        with closing(Keeper(path)) as keeper, closing(keeper.store) as store:
            long = store.add_whole(writer.chat(turns))
            store.rename(long.id, RARE)
            for _ in range(chats - 1):
                store.add_whole(writer.chat(1))
            long_id = long.id
            del long  # or the collector would walk it during every timing
            assert len(store.listing(RARE)) == 1 and len(store.listing(COMMON)) == min(chats, 50)
            work = {
                "list": store.listing,
                "search_common": lambda: store.listing(COMMON),
                "search_rare": lambda: store.listing(RARE),
                "read": lambda: store.open(long_id),
                "open": lambda: opened_on_page(keeper, long_id),
                "start": lambda: ChatStore(path).close(),
            }
            times = {name: median_ms(each, repeats) for name, each in work.items()}
        return {"chats": chats, "messages": 2 * turns, "file_mb": path.stat().st_size / 1e6, "ms": times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=15)
    flags = parser.parse_args()
    tenth, full = (measure(flags.chats // part, flags.turns // part, flags.repeats) for part in (10, 1))
    ratios = {name: round(full["ms"][name] / tenth["ms"][name], 2) for name in full["ms"]}
    print(json.dumps({"tenth": tenth, "full": full, "ratio": ratios}, indent=2))


if __name__ == "__main__":
    main()
