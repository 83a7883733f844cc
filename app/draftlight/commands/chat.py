"""`draftlight chat` holds a chat in the terminal."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace

from draftlight.figures import text_of
from draftlight.settings import ReplySettings, load_options, read_k, reply_settings, speculation
from draftlight_backend.loading.loader import Loader
from draftlight_backend.requests import AUTO, Speculation, Steering
from draftlight_backend.serving.slot import Status
from draftlight_backend.serving.worker import Worker
from draftlight_models.errors import DraftlightError
from draftlight_models.progress import Progress
from draftlight_models.text.message import Message

from . import close_or_exit
from .signals import Terminated, exit_status
from .terminal import StatusPrinter, TokenPrinter, show_reply

HELP = """\
/spec [on|off]   switch speculation
/k N             draft N tokens a round, 1 to 16 or auto; 0 is off
/drafter NAME    auto, model, lookup or mtp
/think on|off    switch a model's reasoning
/new             forget this chat
/quit            leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with \\ to go on typing; start with // to send a /."""


def run(flags: argparse.Namespace) -> None:
    options = load_options(flags, k_can_change=True)
    status = StatusPrinter(sys.stderr)

    def show_loading(state: Status) -> None:
        if isinstance(state, Progress):
            status.progress(state)

    worker = Worker(Loader(options), show_loading)
    chat = TerminalChat(worker, reply_settings(flags), speculation(flags), status)
    worker.start()
    try:
        chat.run()
    except KeyboardInterrupt as interrupt:
        close_or_exit(worker, exit_status(interrupt))
        raise
    finally:
        status.clear()
    close_or_exit(worker, exit_status=0)
    if chat.failures and not sys.stdin.isatty():  # a script must not take a lost line for success
        raise DraftlightError(f"{chat.failures} of the input's lines failed.")


class TerminalChat:
    def __init__(
        self, worker: Worker, settings: ReplySettings, chosen: Speculation, status: StatusPrinter
    ) -> None:
        self.failures = 0
        self._worker = worker
        self._settings = settings
        self._status = status
        self._speculation = chosen
        self._last_k = chosen.k or AUTO
        self._history: list[Message] = []

    def run(self) -> None:
        self._status.ready(self._worker.wait_until_loaded())
        if sys.stdin.isatty():
            self._status.line("Type a message, or /help.")
        for entry in _entries():
            try:
                if entry.strip() in ("/quit", "/exit"):
                    return
                if entry.startswith("/") and not entry.startswith("//"):
                    self._status.line(self._obey(entry.split()))
                elif entry.strip():
                    self._reply_to(entry.removeprefix("/"))
            except DraftlightError as error:
                self.failures += 1
                self._status.line(str(error))

    def _obey(self, words: list[str]) -> str:
        now = self._speculation
        match words:
            case ["/help"]:
                return HELP
            case ["/new"]:
                self._history.clear()
                return "New chat."
            case ["/think", "on" | "off" as state]:
                if not self._worker.wait_until_loaded().can_switch_thinking:
                    raise DraftlightError("This model has no thinking switch.")
                self._settings = replace(self._settings, thinking=state == "on")
                return f"Thinking is {state}."
            case ["/spec"] | ["/spec", "on" | "off"]:
                on = words[1] == "on" if words[1:] else not now.k
                now = replace(now, k=self._last_k if on else 0)
            case ["/k", number]:
                now = replace(now, k=read_k(number))
            case ["/drafter", name]:
                now = replace(now, drafter=name)
            case _:
                raise DraftlightError(f"Cannot read {' '.join(words)!r}. /help lists the commands.")
        self._speculation = now
        self._last_k = now.k or self._last_k
        return f"Speculation is on: k = {now.k}, drafter {now.drafter}." if now.k else "Speculation is off."

    def _reply_to(self, text: str) -> None:
        info = self._worker.wait_until_loaded()
        steering = Steering(self._speculation)
        self._status.ready(info)  # news of a finished compilation, or of a step down
        messages = [*self._history, Message("user", text)]
        events = self._worker.events(self._settings.request(messages), steering)
        usual = signal.signal(signal.SIGINT, lambda *_: setattr(steering, "cancelled", True))
        try:
            reply = show_reply(events, self._status, TokenPrinter(sys.stdout))
        finally:
            signal.signal(signal.SIGINT, usual)
        answer = Message("assistant", reply.text(), reasoning=text_of(reply.tokens, reasoning=True))
        self._history = [*messages, answer] if answer.content else messages


def _entries() -> Iterator[str]:
    """Yields what the user types, or each line of a pipe."""
    typing = sys.stdin.isatty()
    if typing:
        with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline  # noqa: F401 - importing it gives input() editing and history
    lines: list[str] = []
    while True:
        try:
            line = _ask("… " if lines else "> ") if typing else input()
        except EOFError:
            yield "\n".join(lines)
            return
        except KeyboardInterrupt as interrupt:
            if not typing or isinstance(interrupt, Terminated):
                raise
            print("\nCtrl-D or /quit leaves.", file=sys.stderr)
            lines = []
            continue
        except UnicodeDecodeError as error:
            raise DraftlightError("The input is not UTF-8 text.") from error
        line = line.removeprefix("\ufeff").removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # input() would put it among the results
    return input()
