"""One module for each command, with `run(flags)`."""

from draftlight_backend.requests import LoadOptions
from draftlight_backend.worker import Replier
from draftlight_models.progress import Progress, Report

from ..terminal import StatusPrinter


def load(options: LoadOptions, report: Report) -> Replier:
    report(Progress("Starting PyTorch"))
    from draftlight_backend.loading import load_engine  # here, so that nothing else waits for torch

    return load_engine(options, report)


def load_in_terminal(options: LoadOptions, status: StatusPrinter) -> Replier:
    try:
        engine = load(options, status.progress)
    finally:
        status.clear()
    status.ready(engine.info)
    return engine
