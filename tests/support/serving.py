"""The real server in this process, with a tap on the decoder's events."""

import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from draftlight.chats.storage.keeper import Keeper
from draftlight.settings import ReplySettings
from draftlight.web.access import Access
from draftlight.web.listening import listen
from draftlight.web.page_key import PageKey
from draftlight.web.server import create_server
from draftlight_backend.events import Round
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions
from draftlight_backend.serving.worker import Worker
from tests.support.processes import wait_for

PAGE_KEY = "the-page-key"
FIXED_K = {"k": 3}  # `auto` follows timings, which no test may


class Tap:
    """Records each reply, and can hold the decoder after a round so that a test acts at a known point."""

    def __init__(self, engine):
        self.engine = engine
        self.requests, self.replies, self.steering = [], [], None
        self.hold_at = None

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def rounds(self):
        return [event for event in self.replies[-1] if isinstance(event, Round)] if self.replies else []

    def reply(self, request, steering):
        self.steering = steering
        self.requests.append(request)
        self.replies.append([])
        for event in self.engine.reply(request, steering):
            self.replies[-1].append(event)
            yield event
            wait_for(lambda: len(self.rounds()) != self.hold_at or steering.cancelled)


@contextmanager
def serving_puppet(puppet, **options):
    with serving(lambda report: puppet.engine, **options) as app:
        app.worker.wait_until_loaded()
        app.puppet = puppet
        yield app


def stream_of(app, route, body):
    """Gives the data of each named event, as it stands on the wire."""
    with httpx.Client(trust_env=False) as client:
        frames = client.post(app.address + route, json=body | {"stream": True}).text.split("\n\n")
    named = [frame.split("\n") for frame in frames if frame and not frame.startswith(":")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in named]
    assert [name for name, _ in named] == [f"event: {event['type']}" for event in events]
    return events


@contextmanager
def serving(
    load,
    api_key=None,
    speculation=FIXED_K,
    database=None,
    port=0,
    access=None,
    stores_api_prompts=False,
    **settings,
):
    """`load` is a function, or the LoadOptions of a command line. `app.tap` is on the latest engine."""
    app = SimpleNamespace(tap=None, log=[])

    class TappedLoader(Loader):
        def load(self, choice, report, **overrides):
            app.tap = None  # or it would keep the old pair in memory
            is_real = choice or has_options
            app.tap = Tap(super().load(choice, report, **overrides) if is_real else load(report))
            return app.tap

    has_options = isinstance(load, LoadOptions)
    loader = TappedLoader(load if has_options else LoadOptions(device="cpu"), for_page=True)
    worker, listener = Worker(loader, lambda status: None), listen(port)
    app.keeper = Keeper(database)
    access = access or Access(api_key=api_key, page_key=PageKey(PAGE_KEY))
    server = create_server(
        worker, ReplySettings(**settings), speculation, access, app.keeper, app.log.append, stores_api_prompts
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    app.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    app.link = access.page_key.link(app.address)
    app.worker = worker
    worker.slot.resume_last_choice()
    worker.start()
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield app
    finally:
        server.should_exit = True
        thread.join(30)
        worker.close(30)
        app.keeper.close()
