"""`draftlight serve` runs the app."""

import argparse
import contextlib
import gc
import os
import sys
import threading
import webbrowser
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from draftlight.desktop.instance import Claim, UnusableFolder, claim
from draftlight.desktop.window import close_window, open_window
from draftlight.settings import load_options, named_speculation, reply_settings, speculation
from draftlight.web.access import Access
from draftlight.web.listening import address_of, listen
from draftlight.web.page_key import KEY_VARIABLE, PageKey, stored_key
from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.loading.loader import Loader, Overrides
from draftlight_backend.requests import LoadOptions, check_number
from draftlight_backend.running.prompt_files import disk_budget
from draftlight_backend.serving.slot import Status
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import Cancelled, DraftlightError, NoSuchDevice
from draftlight_models.folders import data_folder
from draftlight_models.hub.choice import PairChoice
from draftlight_models.hub.client import readable_proxies
from draftlight_models.progress import Report

from . import close_or_exit
from .terminal import StatusPrinter

if TYPE_CHECKING:
    from draftlight_backend.planning.hardware import Machine
    from draftlight_backend.reply.engine import ReplyEngine

NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1"}
MOST_IDLE_MINUTES = 7 * 24 * 60
FAILURE_SHOWN_S = 2  # long enough for an open page to be told why


class _StartUpLoader(Loader):
    """A mistake in the flags ends the command. Anything else can be put right in the Models panel."""

    def __init__(self, options: LoadOptions, on_bad_flags: Callable[[], None]) -> None:
        super().__init__(options, for_page=True)
        self._on_bad_flags = on_bad_flags
        self._is_first = True

    def load(self, choice: PairChoice | None, report: Report, **overrides: Any) -> "ReplyEngine":
        try:
            return super().load(choice, report, **overrides)
        except Exception as error:
            named = self.options.model is not None or self.options.draft_model is not None
            in_flags = isinstance(error, NoSuchDevice) or (named and not isinstance(error, Cancelled))
            if in_flags and choice is None and self._is_first:
                self._on_bad_flags()
            raise
        finally:
            self._is_first = False

    def _probe(self, overrides: Overrides, report: Report, afresh: bool) -> "Machine":
        is_first = self.machine is None
        machine = super()._probe(overrides, report, afresh)
        if is_first:
            # Gradio and torch are imported, and no model is loaded. Searching their objects for garbage
            # would stop the server and the reply for a tenth of a second each time.
            gc.freeze()
        return machine


def run(flags: argparse.Namespace) -> None:
    options = load_options(flags, k_can_change=True)
    settings = reply_settings(flags)
    speculation(flags)  # this and the next only check
    disk_budget()
    idle_s = None
    if flags.idle_unload is not None:
        check_number("--idle-unload, in minutes,", flags.idle_unload, 0.01, MOST_IDLE_MINUTES)
        idle_s = 60 * flags.idle_unload
    from_environment = os.environ.get("DRAFTLIGHT_API_KEY") or None
    api_key = from_environment if flags.api_key is None else flags.api_key
    access = Access(flags.host, api_key, tuple(flags.allow_host), tuple(flags.allow_origin))
    printer = StatusPrinter(sys.stderr)
    announced = threading.Event()
    held = _claim_or_tell(printer)
    if isinstance(held, str):
        _open_running_app(flags, held, printer)
        return
    access = replace(access, page_key=_page_key(printer))
    listener = listen(flags.port, access.host)
    address = address_of(listener)
    link = access.page_key.link(address)
    if held:
        with contextlib.suppress(DraftlightError):  # a full disk, which the keeper reports
            held.announce(link)
    # These are imported only now, since Gradio takes seconds.
    os.environ.update(NO_TELEMETRY)
    with readable_proxies():  # importing Gradio makes an HTTP client
        from draftlight.chats.storage.keeper import Keeper
        from draftlight.web.server import create_server

    cannot_start = threading.Event()

    def show(status: Status) -> None:
        if isinstance(status, EngineInfo) and status.is_unloaded:
            printer.line("The models are unloaded. The next request loads them again.")
        elif isinstance(status, EngineInfo):
            printer.ready(status)
            if not announced.is_set():
                announced.set()
                printer.line(f"Ready at {address} for clients, and at {link} for you")
        elif isinstance(status, Failed) and not cannot_start.is_set():
            if not server.should_exit:
                printer.line(f"No model is loaded. {status.message}")
        elif isinstance(status, Failed):
            printer.clear()
            threading.Timer(FAILURE_SHOWN_S, quit_app).start()
        else:
            printer.progress(status)

    worker = Worker(_StartUpLoader(options, cannot_start.set), show, idle_s)
    keeper = Keeper(data_folder() / "chats.sqlite")
    server = create_server(
        worker, settings, named_speculation(flags), access, keeper, printer.line, flags.store_api_prompts
    )
    printer.line(f"Draftlight is at {link} (Ctrl-C quits)")
    if keeper.problem:
        printer.line(keeper.problem)
    worker.slot.resume_last_choice()
    worker.start()
    quit_app = partial(setattr, server, "should_exit", True)
    ticket = access.page_key.ticket_link(address)
    threading.Thread(target=_show_page, args=(flags, ticket, printer, quit_app), daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    keeper.flush()  # now too, in case the engine cannot be stopped
    if losses := keeper.losses():
        printer.line(losses)
    close_window()
    close_or_exit(worker, exit_status=0)
    keeper.close()
    if cannot_start.is_set() and isinstance(worker.status, Failed):
        raise DraftlightError(worker.status.message)


def _claim_or_tell(printer: StatusPrinter) -> Claim | str | None:
    """A folder that cannot be written to is no reason not to chat."""
    try:
        return claim(data_folder())
    except UnusableFolder as error:
        printer.line(str(error))
        return None


def _page_key(printer: StatusPrinter) -> PageKey:
    if given := os.environ.get(KEY_VARIABLE):
        return PageKey(given)
    try:
        return stored_key(data_folder())
    except DraftlightError as error:
        printer.line(str(error))
        return PageKey()


def _open_running_app(flags: argparse.Namespace, link: str, printer: StatusPrinter) -> None:
    address, _, key = link.partition("/?key=")
    if flags.port not in (None, urlsplit(address).port):
        raise DraftlightError(
            f"Draftlight is running already at {address}, and a second one would overwrite its chats and "
            f"presets in {data_folder()}. Quit it, or give this one another folder in DRAFTLIGHT_HOME."
        )
    printer.line(f"Draftlight is running already, at {link} (other flags apply once it has been quit)")
    _show_page(flags, PageKey(unquote(key)).ticket_link(address), printer, on_closed=lambda: None)


def _show_page(
    flags: argparse.Namespace, link: str, printer: StatusPrinter, on_closed: Callable[[], None]
) -> None:
    if flags.window:
        if (reason := open_window(link, on_closed)) is None:
            return
        printer.line(reason if flags.no_browser else f"{reason} Using the browser instead.")
    if not flags.no_browser:
        webbrowser.open(link)
