"""One module for each command, with `run(flags)`."""

import os
import sys

from draftlight_backend.requests import LoadOptions
from draftlight_backend.serving.slot import Replier
from draftlight_backend.serving.worker import Worker
from draftlight_models.progress import Progress, Report

from .terminal import StatusPrinter

CLOSE_WAIT_S = 2


def load(options: LoadOptions, report: Report) -> Replier:
    report(Progress("Starting PyTorch"))
    from draftlight_backend.loading.building import load_engine  # here, so that nothing else waits for torch

    return load_engine(options, report)


def load_in_terminal(options: LoadOptions, status: StatusPrinter) -> Replier:
    try:
        engine = load(options, status.progress)
    finally:
        status.clear()
    status.ready(engine.info)
    return engine


def close_or_exit(worker: Worker, exit_status: int) -> None:
    """An import or a compilation cannot be interrupted, and Python aborts if it shuts down around one."""
    if not worker.close(CLOSE_WAIT_S):
        print(file=sys.stderr, flush=True)
        os._exit(exit_status)
