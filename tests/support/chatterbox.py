"""A chat on a stand-in engine, with no torch and no page. As a program, it chats until it is killed."""

import itertools
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from draftlight.chats.conversation import Conversation
from draftlight.chats.records import ChatRecord
from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight_backend.events import EngineInfo, Finished, Round, Started, Stats, Token
from draftlight_backend.requests import Sampling, Speculation
from draftlight_backend.serving.worker import Worker
from tests.support.processes import wait_for


class Counter:
    """Counts up to the number that it is sent."""

    info = EngineInfo("counter", None, "nowhere", False, 4096, Sampling(), ())
    needs_new_plan = False

    def whole_prompt(self, request):
        return ()

    def forget(self, chat_id):
        pass

    def reply(self, request, steering):
        yield Started(())
        for number in range(int(request.messages[-1].content)):
            time.sleep(0.001)
            yield Round((Token(number, f"{number} ", "plain"),), 0, Stats(number + 1))
        yield Finished("stop", (), Stats())


def counted(length):
    return "".join(f"{number} " for number in range(length))


def new_chat(keeper):
    worker = Worker(SimpleNamespace(load=lambda choice, report: Counter()), lambda status: None)
    worker.start()
    return Conversation(ChatRecord(), worker, keeper)


def say(chat, number):
    chat.send(str(number), [], ReplySettings(), Speculation())


if __name__ == "__main__":
    chat = new_chat(Keeper(Path(sys.argv[1])))
    for length in itertools.cycle(map(int, sys.argv[2:])):
        say(chat, length)
        print("sent", chat.record.id, flush=True)
        wait_for(lambda: not chat.running)
        print("finished", flush=True)
