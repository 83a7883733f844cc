"""The time from Send to the start of the prefill, in chats of 20, 200 and 2,000 turns, on SmolLM2-135M."""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path

from draftlight.chats.conversation import Conversation
from draftlight.chats.records import ChatRecord, Turn
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight_assets import read
from draftlight_backend.events import Started, Token
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions, Speculation
from draftlight_backend.serving.worker import Worker
from tests.support.checkpoints import SMALL
from tests.support.processes import wait_for

WORDS = [f" {word}" for word in read("html/how_it_works.md").split() if word.isalpha()]
MESSAGE_WORDS, REPLY_WORDS, SENDS = 20, 200, 15


class StopsAtThePrefill(Conversation):
    started = threading.Event()

    def _receive(self, running, event):
        super()._receive(running, event)
        if isinstance(event, Started):
            self.stop()
            self.started.set()


def saved_chat(keeper, turns):
    chance, chat = random.Random(0), ChatRecord("long")
    for _ in range(turns):
        turn = Turn("".join(chance.choices(WORDS, k=MESSAGE_WORDS)), chat.leaf, ending="stop")
        turn.tokens = [Token(1000, word, "plain") for word in chance.choices(WORDS, k=REPLY_WORDS)]
        chat.turns[turn.id], chat.leaf = turn, turn.id
    return keeper.store.add_whole(chat).id


def send_ms(chat):
    chat.started.clear()
    began = time.perf_counter()
    chat.send("And what then?", [], ReplySettings(), Speculation(0))
    chat.started.wait()
    elapsed = time.perf_counter() - began
    wait_for(lambda: not chat.running)
    return 1000 * elapsed


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    worker = Worker(Loader(LoadOptions(SMALL, load_draft=False)), lambda status: None)
    worker.start()
    worker.wait_until_loaded()
    with tempfile.TemporaryDirectory() as folder:
        keeper = Keeper(Path(folder, "chats.sqlite"))
        ids = {turns: saved_chat(keeper, turns) for turns in (20, 200, 2000)}
        times = {turns: {"first after opening": [], "later": []} for turns in ids}
        for _ in range(SENDS):
            for turns, chat_id in ids.items():
                chat = StopsAtThePrefill(keeper.store.open(chat_id), worker, keeper)
                for each in times[turns].values():
                    each.append(send_ms(chat))
        keeper.close()
    for turns, kinds in times.items():
        print(turns, json.dumps({kind: round(statistics.median(ms), 1) for kind, ms in kinds.items()}))
