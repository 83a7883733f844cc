"""The peak memory that the hardest schemas add to a 12-token reply of SmolLM2-135M. Linux only.

Each reply runs in a fork of its own, under a cap on memory, and is compared with one that has no schema. The
figure counts the index of the vocabulary, and the process in which a doubtful grammar is tried. Words on the
command line choose among the schemas.

    python -m tests.measure.schema_memory
"""

import contextlib
import multiprocessing
import re
import resource
import signal
import sys
from dataclasses import replace
from pathlib import Path

import psutil

from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.structure import Structure
from draftlight_models.errors import DraftlightError
from tests.support.checkpoints import SMALL
from tests.support.hard_schemas import STRUCTURES
from tests.support.replies import Reply, load, request

CAP_BYTES = 1 << 30  # more than the loaded model has
CAP_S = 300


def status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def answer(engine, make, strict, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + CAP_BYTES,) * 2)
    signal.alarm(CAP_S)
    try:
        # The prompt is raw, since the largest lists of tools would not fit into the context.
        asked = replace(request(limit=12), raw_prompt="In JSON:\n", structure=make(strict))
        engine.whole_prompt(asked)  # as the API does first
        reply = Reply(list(engine.reply(asked, Steering(Speculation(8, "lookup")))))
        outcome = " ".join([repr(reply.text[:24]), *reply.notices[:1]])
    except DraftlightError as error:
        outcome = f"{type(error).__name__}: {error}"
    pipe.send((status_bytes("VmHWM"), outcome))


def peak(engine, make, strict):
    """Gives the bytes, and what became of the request."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    worker = forking.Process(target=answer, args=(engine, make, strict, theirs))
    worker.start()
    theirs.close()
    process, with_trial = psutil.Process(worker.pid), 0
    while not ours.poll(0.003):
        with contextlib.suppress(psutil.Error):
            trials = [child for child in process.children() if "-P" in child.cmdline()]
            with_trial = max(with_trial, sum(each.memory_info().rss for each in (process, *trials)))
    alone, outcome = ours.recv()
    worker.join()
    return max(alone, with_trial), outcome


if __name__ == "__main__":
    loaded = load(SMALL, threads=1, context=512)  # a fork has no other threads
    plain, _ = peak(loaded, lambda strict: Structure(), True)
    added = []
    for name, make in STRUCTURES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            for strict in (True, False):
                used, outcome = peak(loaded, make, strict)
                added.append((used - plain) / 1e6)
                print(f"{name:42} {'strict' * strict:6} {added[-1]:4.0f} MB  {outcome[:100]}", flush=True)
    print(f"The most is {max(added):.0f} MB, over {plain / 1e6:.0f} MB without a schema.")
