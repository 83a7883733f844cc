"""`draftlight serve`: the app."""

import argparse
import contextlib
import os
import sys
import threading
import webbrowser
from functools import partial

from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.worker import Status, Worker
from draftlight_models.errors import DraftlightError

from ..server import HOST, create_server, listen
from ..settings import load_options, reply_settings, speculation
from ..terminal import StatusPrinter
from . import load

FAILURE_SHOWN_S = 2  # long enough for an open page to be told why
CLOSE_WAIT_S = 2


def run(flags: argparse.Namespace) -> None:
    options, settings, chosen = (
        load_options(flags, k_can_change=True),
        reply_settings(flags),
        speculation(flags),
    )
    listener = listen(flags.port)
    address = f"http://{HOST}:{listener.getsockname()[1]}"
    printer, announced = StatusPrinter(sys.stderr), threading.Event()

    def show(status: Status) -> None:
        if isinstance(status, EngineInfo):
            printer.ready(status)
            if not announced.is_set():
                announced.set()
                printer.line(f"Ready at {address}")
            if status.compiling:
                printer.progress(status.compiling)
        elif isinstance(status, Failed):
            printer.clear()
            threading.Timer(FAILURE_SHOWN_S, setattr, (server, "should_exit", True)).start()
        else:
            printer.progress(status)

    worker = Worker(partial(load, options), show)
    server = create_server(worker, settings, chosen)
    printer.line(f"Draftlight is at {address} (Ctrl-C quits)")
    worker.start()
    if not flags.no_browser:
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    if not worker.close(CLOSE_WAIT_S):
        printer.clear()
        os._exit(0)  # a download or a compile cannot be interrupted, and Python aborts if it exits around one
    if isinstance(worker.status, Failed):
        raise DraftlightError(worker.status.message)
