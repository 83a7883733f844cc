import queue
import threading
from types import SimpleNamespace

from draftlight_backend.events import Failed, Finished, Unavailable
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.serving.line import Job
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from tests.support.replies import Reply, request, says, scripted


def run_jobs(load, *jobs):
    """Queues (prompt, cancelled) pairs before the model has loaded, and returns each one's events."""
    worker, inboxes = (
        Worker(SimpleNamespace(load=lambda choice, report: load(report)), lambda status: None),
        [queue.SimpleQueue() for _ in jobs],
    )
    for (prompt, cancelled), inbox in zip(jobs, inboxes, strict=True):
        worker.submit(Job(request(prompt), Steering(Speculation(2), cancelled), inbox.put))
    worker.start()
    results = []
    for inbox in inboxes:
        results.append([inbox.get(timeout=30)])
        while not isinstance(results[-1][-1], Finished | Failed):
            results[-1].append(inbox.get(timeout=30))
    assert worker.close(timeout=30)
    return results


def test_one_thread_serves_every_job_and_outlives_a_failure():
    threads = set()

    def model(tokens):
        threads.add(threading.current_thread().name)
        return says("fine")(tokens) if tokens[0] != ord("!") else 1 / 0

    jobs = [("x" * 999, False), ("!", False), ("?", True), ("?", False)]
    too_long, crashed, cancelled, good = run_jobs(lambda report: scripted(model), *jobs)
    assert "999 tokens" in too_long[-1].message and "ZeroDivisionError" in crashed[-1].message
    assert [event.reason for event in cancelled] == ["cancelled"]
    assert (Reply(good).text, threads) == ("fine", {"draftlight-engine"})


def test_waiting_jobs_learn_why_loading_failed():
    def load(report):
        raise DraftlightError("no such model")

    assert run_jobs(load, ("?", False)) == [[Unavailable("no such model")]]
