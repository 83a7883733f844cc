"""`draftlight serve`: the app."""

import argparse
import contextlib
import os
import sys
import threading
import webbrowser

from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.loader import Loader
from draftlight_backend.worker import Replier, Status, Worker
from draftlight_models.errors import Cancelled, DraftlightError, NoSuchDevice
from draftlight_models.progress import Report

from ..guard import Access
from ..server import address_of, create_server, listen
from ..settings import load_options, reply_settings, speculation
from ..terminal import StatusPrinter
from . import close_or_exit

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
    loader, cannot_start = Loader(options), threading.Event()

    def load_first(report: Report) -> Replier:
        """A mistake in the flags ends the command. Anything else can be put right in the Models panel."""
        try:
            return loader.load(None, report)
        except Exception as error:
            named = options.model is not None or options.draft_model is not None
            in_flags = isinstance(error, NoSuchDevice) or (named and not isinstance(error, Cancelled))
            if in_flags and not announced.is_set():
                cannot_start.set()
            raise

    def show(status: Status) -> None:
        if isinstance(status, EngineInfo):
            printer.ready(status)
            if not announced.is_set():
                announced.set()
                printer.line(f"Ready at {address}")
            if status.compiling:
                printer.progress(status.compiling)
        elif isinstance(status, Failed) and not cannot_start.is_set():
            if not server.should_exit:
                printer.line(f"No model is loaded. {status.message}")
        elif isinstance(status, Failed):
            printer.clear()
            threading.Timer(FAILURE_SHOWN_S, setattr, (server, "should_exit", True)).start()
        else:
            printer.progress(status)

    worker = Worker(load_first, show, loader)
    server = create_server(worker, settings, chosen, access)
    printer.line(f"Draftlight is at {address} (Ctrl-C quits)")
    worker.start()
    if not flags.no_browser:
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    close_or_exit(worker, exit_status=0)
    if cannot_start.is_set() and isinstance(worker.status, Failed):
        raise DraftlightError(worker.status.message)
