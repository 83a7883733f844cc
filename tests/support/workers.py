"""Workers that start as the app's does, against the mock hub."""

import weakref

import pytest

from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions, Speculation, Steering
from draftlight_backend.serving.worker import Worker
from draftlight_models.hub.choice import load_remembered
from draftlight_models.progress import Progress
from tests.support.processes import wait_for
from tests.support.replies import Reply, request


class WatchedLoader(Loader):
    def __init__(self, options):
        super().__init__(options, for_page=True)
        self.pairs, self.alive_at_loads, self.before_load = [], [], lambda: None

    def load(self, choice, report, **overrides):
        self.alive_at_loads.append(sum(pair() is not None for pair in self.pairs))
        self.before_load()
        engine = super().load(choice, report, **overrides)
        self.pairs.append(weakref.ref(engine.pair.target))
        return engine


@pytest.fixture
def started(hub):
    workers = []

    def start(model=None, **options):
        options = {"device": "cpu", "context": 128, "threads": 1} | options
        workers.append(
            Worker(WatchedLoader(LoadOptions(model and str(model), **options)), lambda status: None)
        )
        workers[-1].slot.resume_last_choice()
        workers[-1].start()
        return workers[-1]

    yield start
    assert all(worker.close(30) for worker in workers)


@pytest.fixture
def worker(started, pair):
    worker = started(pair[0])
    worker.wait_until_loaded()
    return worker


def settled(worker):
    wait_for(lambda: not worker.slot.attempt and not isinstance(worker.status, Progress))
    return worker.status


def saved_pair():
    return load_remembered().chosen


def answer(worker):
    return Reply(list(worker.events(request("the fox", limit=8), Steering(Speculation(2))))).ids
