"""This prints tokens, figures and progress in a terminal."""

import os
import re
import shutil
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from draftlight.figures import describe_engine, further_figures, main_figures, progress_amount, text_of
from draftlight_backend.events import (
    EngineInfo,
    Event,
    Finished,
    Notice,
    Origin,
    Prefill,
    Round,
    Started,
    Stats,
    Token,
)
from draftlight_models.progress import Progress, size_in_words

# Underline and bold tell them apart where colour does not.
STYLES: dict[Origin, str] = {"accepted": "32", "resampled": "33;4", "bonus": "36;1", "plain": "0"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
BAR_WIDTH = 20


def printable(text: str) -> str:
    """Spells out control characters, so that no text can move the cursor or retitle the window."""
    return CONTROL_CHARACTERS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _takes_escapes(stream: TextIO) -> bool:
    if not stream.isatty() or os.environ.get("TERM") == "dumb":
        return False
    if os.name == "nt":
        os.system("")  # switches an older Windows console to ANSI mode
    return True


class TokenPrinter:
    def __init__(self, stream: TextIO) -> None:
        self.coloured = _takes_escapes(stream) and not os.environ.get("NO_COLOR")
        self.on_screen = stream.isatty()
        self._stream = stream
        self._line_open = False

    def write(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            if text := printable(token.text):
                self._stream.write(_styled(text, token.origin, token.reasoning) if self.coloured else text)
                self._line_open = not text.endswith("\n")
        self._stream.flush()

    def end_line(self) -> None:
        if self._line_open:
            self._line_open = False
            print(file=self._stream, flush=True)


def _styled(text: str, origin: Origin, italic: bool = False) -> str:
    return f"\x1b[{STYLES[origin]}{';3' * italic}m{text}\x1b[0m"


class StatusPrinter:
    """This prints all but results. Progress is a bar on a terminal, and a line for each tenth in a log."""

    def __init__(self, stream: TextIO) -> None:
        self.reasoning = TokenPrinter(stream)
        self._stream = stream
        self._redraws = _takes_escapes(stream)
        self._shown: object = None
        self._said: set[str] = set()
        self._engine = self._download = ""  # the last of each to have been announced

    def progress(self, progress: Progress) -> None:
        share = progress.done / progress.total if progress.total else 0
        label = printable(progress.label)
        amount = progress_amount(progress)
        if self._redraws:
            if progress.in_bytes and label != self._download:  # the bar leaves no room for the names
                self.line(f"{label} ({size_in_words(progress.total)})")
            self._download = label if progress.in_bytes else ""
            filled = round(share * BAR_WIDTH)
            tail = f" {'█' * filled}{'░' * (BAR_WIDTH - filled)} {amount}" if progress.total else "…"
            width = shutil.get_terminal_size().columns - 1
            line = (("" if progress.in_bytes else label[: max(width - len(tail), 12)]) + tail)[:width]
            print(f"\r{line}\x1b[K", end="", file=self._stream, flush=True)
            self._shown = line
        elif (stage := (label, int(share * 10) if progress.in_bytes else 0)) != self._shown:
            print(f"{label}: {amount}" if progress.in_bytes else label, file=self._stream, flush=True)
            self._shown = stage

    def clear(self) -> None:
        if self._redraws and self._shown:
            print("\r\x1b[K", end="", file=self._stream, flush=True)
        self._shown = None

    def line(self, text: str) -> None:
        self.clear()
        print(printable(text), file=self._stream, flush=True)

    def ready(self, info: EngineInfo) -> None:
        """Says what runs and why, leaving out what it has said before."""
        self.clear()
        if (engine := describe_engine(info)) != self._engine:
            self._engine = engine
            self.line(engine)
        for text in info.notices:
            if text not in self._said:
                self._said.add(text)
                self.line(text)

    def summary(self, stats: Stats, with_legend: bool) -> None:
        if with_legend and self._redraws:
            print("\n" + "  ".join(_styled(origin, origin) for origin in STYLES), file=self._stream)
        figures = [*main_figures(stats), *further_figures(stats)]
        self.line(" · ".join(f"{figure.value} {figure.unit}" for figure in figures))


class Reply(NamedTuple):
    prompt_ids: tuple[int, ...]
    tokens: list[Token]
    finished: Finished

    def text(self) -> str:
        return text_of(self.tokens)


def show_reply(events: Iterable[Event], status: StatusPrinter, printer: TokenPrinter | None) -> Reply:
    """Streams a reply and its figures. With no printer, shows only progress and notices."""
    prompt_ids: tuple[int, ...] = ()
    tokens: list[Token] = []
    try:
        for event in events:
            if isinstance(event, Started):
                prompt_ids = event.prompt_token_ids
            elif isinstance(event, Prefill) and not tokens:
                status.progress(Progress("Reading the prompt", event.done, event.total))
            elif isinstance(event, Notice):
                if printer and printer.on_screen:
                    printer.end_line()
                status.line(event.text)
            elif isinstance(event, Round | Finished):
                status.clear()
                tokens += event.tokens
                if printer:
                    status.reasoning.write([token for token in event.tokens if token.reasoning])
                    if answer := [token for token in event.tokens if not token.reasoning]:
                        status.reasoning.end_line()
                        printer.write(answer)
    finally:
        status.clear()
        status.reasoning.end_line()
        if printer:
            printer.end_line()
    assert isinstance(event, Finished)
    if printer:
        status.summary(event.stats, with_legend=printer.coloured)
    return Reply(prompt_ids, tokens, event)
