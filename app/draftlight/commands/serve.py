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

from ..guard import Access
from ..server import address_of, create_server, listen
from ..settings import load_options, reply_settings, speculation
from ..terminal import StatusPrinter
from . import close_or_exit, load

FAILURE_SHOWN_S = 2  # long enough for an open page to be told why


def run(flags: argparse.Namespace) -> None:
    options, settings, chosen = (
        load_options(flags, k_can_change=True),
        reply_settings(flags),
        speculation(flags),
    )
    from_environment = os.environ.get("DRAFTLIGHT_API_KEY") or None
    access = Access(flags.host, from_environment if flags.api_key is None else flags.api_key)
    listener = listen(flags.port, access.host)
    address = address_of(listener)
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
    server = create_server(worker, settings, chosen, access)
    printer.line(f"Draftlight is at {address} (Ctrl-C quits)")
    worker.start()
    if not flags.no_browser:
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    close_or_exit(worker, exit_status=0)
    if isinstance(worker.status, Failed):
        raise DraftlightError(worker.status.message)
