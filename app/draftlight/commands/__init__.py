"""Each command has a module of its name here, with a function `run(flags)`."""

import os
import sys
from typing import TYPE_CHECKING

from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import LoadOptions
from draftlight_backend.serving.worker import Worker

from .terminal import StatusPrinter

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

CLOSE_WAIT_S = 2


def load_in_terminal(options: LoadOptions, status: StatusPrinter) -> "ReplyEngine":
    try:
        engine = Loader(options).load(None, status.progress)
    finally:
        status.clear()
    status.ready(engine.info)
    return engine


def close_or_exit(worker: Worker, exit_status: int) -> None:
    """An import or a compilation cannot be interrupted, and Python aborts if it shuts down around one."""
    if not worker.close(CLOSE_WAIT_S):
        print(file=sys.stderr, flush=True)
        os._exit(exit_status)
