"""The slot owns which pair is in use and which is wanted, and saves that. This imports no torch."""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from draftlight_backend.events import EngineInfo, Failed
from draftlight_backend.loading import remembered
from draftlight_backend.loading.loader import Loader, Overrides
from draftlight_backend.machine.faults import excuse_running_checks
from draftlight_models.errors import Cancelled, DraftlightError, HubUnreachable
from draftlight_models.hub.choice import PairChoice, RunSettings, save_choice, save_fields
from draftlight_models.hub.identity import lasting_name
from draftlight_models.hub.sources import is_in_cache
from draftlight_models.hub.verifying import drop_damaged_files
from draftlight_models.progress import Progress

if TYPE_CHECKING:
    from draftlight_backend.reply.engine import ReplyEngine

log = logging.getLogger(__name__)

POLL_S = 0.2  # on Windows, Ctrl-C cannot interrupt an endless wait
CLOSED = "The engine has been closed."
CANCELLED = "Cancelled. Choose a model under Models; a download goes on from where it stopped."

Status = Progress | EngineInfo | Failed  # loading, ready, or unable to load


class Selection(NamedTuple):
    pair: PairChoice | None  # None takes the pair that a start would
    overrides: Overrides  # the settings chosen on the page since the start


@dataclass(eq=False)
class Attempt:
    """One try at downloading and loading a selection."""

    selection: Selection
    is_new_pair: bool = True  # False if only the settings change
    repairs: bool = False  # whether the pair's files in the cache are checked, and damaged ones fetched again
    progress: Progress = field(default_factory=lambda: Progress("Starting"))
    downloaded: threading.Event = field(default_factory=threading.Event)
    has_begun_download: bool = False
    is_over: bool = False

    def report(self, progress: Progress) -> None:
        if self.is_over:
            raise Cancelled(CANCELLED)
        self.progress = progress
        self.has_begun_download |= progress.in_bytes


def message_of(error: Exception) -> str:
    if isinstance(error, DraftlightError):
        return str(error)
    log.error("Unexpected error", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}"


class Slot:
    def __init__(
        self, loader: Loader, on_status: Callable[[Status], None], queue: Callable[[Attempt], None]
    ) -> None:
        """`queue` hands an attempt to the thread that owns the models, which then calls `take_up`."""
        self.loader = loader
        self.status: Status = Progress("Starting")
        self.engine: ReplyEngine | None = None
        self.current = Selection(None, {})  # what is loaded, or loads again if a switch fails
        self.latest = Attempt(self.current)  # it stays when it is over, to be tried again
        self.latest.downloaded.set()  # with no old pair to keep answering, the load can download for itself
        self.error = ""  # why the wanted selection did not load, or could not be saved
        self.closing = False
        self._unloaded: EngineInfo | None = None  # of the current pair, while it is not in memory
        self._kept: Overrides = {}  # these hold even if the wanted pair never loads
        self._at_start = remembered.read()
        self._pending: PairChoice | None = None  # a switch that the last run did not finish
        self._on_status = on_status
        self._queue = queue
        self._lock = threading.RLock()
        self._loaded = threading.Event()

    # For any thread.

    @property
    def wanted(self) -> Selection:
        pair, overrides = self.latest.selection
        return Selection(pair or self.loader.first_pair, overrides)

    @property
    def attempt(self) -> Attempt | None:
        return None if (latest := self.latest).is_over else latest

    @property
    def model(self) -> str | None:
        return pair.model if (pair := self.current.pair) else None

    @property
    def is_settled(self) -> bool:
        """Says whether the status has caught up with the last attempt, and is no progress."""
        status = self.status
        if isinstance(status, EngineInfo):
            return (status.model, status.is_unloaded) == (self.model, not self.engine)
        return isinstance(status, Failed) and not self.engine

    @property
    def why_empty(self) -> str:
        return self.error or CANCELLED

    @property
    def overrides(self) -> Overrides:
        """Those that are on their way count too."""
        return attempt.selection.overrides if (attempt := self.attempt) else self._kept

    def overrides_for(self, settings: RunSettings | None) -> Overrides:
        """A flag's value that is left as it is was not chosen on the page, and does not outlast this run."""
        if not settings:
            return self.overrides
        flags = remembered.settings_of(self.loader.flags).given().items()
        chosen = settings._asdict().items()
        return {name: value for name, value in chosen if name in self.overrides or (name, value) not in flags}

    def wait_until_loaded(self) -> EngineInfo:
        while True:
            is_settled = self._loaded.wait(POLL_S)
            status = self.status
            if is_settled and isinstance(status, Failed):
                raise DraftlightError(status.message)
            if is_settled and isinstance(status, EngineInfo):
                return status

    def resume_last_choice(self) -> None:
        """Call this before the first load. A switch that a quit cut short then follows that load."""
        if self.loader.flags.model is None:
            self._pending = self._at_start.pending

    def switch(self, pair: PairChoice, settings: RunSettings | None = None, repair: bool = False) -> None:
        """Takes the place of any load under way. The current pair answers until the new one is on disk.

        Settings that come with the pair are given up with it.
        """
        with self._lock:
            selection = Selection(PairChoice(*map(lasting_name, pair.names())), self.overrides_for(settings))
            earlier = self.attempt
            if earlier and (earlier.selection, earlier.repairs) == (selection, repair):
                return
            if earlier and not earlier.is_new_pair:
                self._kept = earlier.selection.overrides
            self._begin(Attempt(selection, repairs=repair))

    def reload(self, settings: RunSettings | None = None) -> None:
        """Loads the pair that is on its way, in use or last tried once more, with any new settings.

        They are a choice of their own, which outlasts a pair that never arrives.
        """
        with self._lock:
            overrides = self.overrides_for(settings)
            if self.model and not self.attempt:
                self._begin(Attempt(Selection(self.current.pair, overrides), is_new_pair=False))
                return
            latest = self.latest
            selection = Selection(self.wanted.pair, overrides) if settings else self.wanted
            if settings and (latest.is_new_pair or not self.model):
                self._kept = overrides
            self._begin(Attempt(selection, latest.is_new_pair, latest.repairs))

    def wake(self) -> None:
        """Loads a pair that was unloaded. Until it is back, it is as if there had been none."""
        with self._lock:
            if self._unloaded and not (self.attempt or self.closing):
                selection = self.current
                self._unloaded = None
                self.current = Selection(None, selection.overrides)
                self._begin(Attempt(selection, is_new_pair=False))

    def cancel_loading(self) -> None:
        with self._lock:
            if not self.attempt:
                return
            with self._saving():
                self._end_first_run()
                for pair in (self.wanted.pair, self._pending):
                    remembered.give_up(pair, can_resume=True)
            self._pending = None
            self._roll_back(self.error if self.model else "")

    def dismiss_error(self) -> None:
        if self.model:  # or else it says why there is none
            self.error = ""

    def close(self) -> None:
        """Unlike a cancel, this leaves the saved choice to the next start."""
        with self._lock:
            self.closing = True
            self.latest.is_over = True
        excuse_running_checks()

    # For the thread that owns the models.

    def plan_again_if_needed(self) -> None:
        """A pair that has lost its Triton kernels finishes its reply slowly, and is then loaded anew."""
        with self._lock:
            is_idle = not (self.attempt or self.closing)
            if is_idle and self.engine and self.engine.needs_new_plan:
                self.reload()

    def unload(self) -> None:
        if self.engine:
            info = replace(self.engine.info, is_unloaded=True)
            with self._lock:
                self.engine, self._unloaded = None, info
            self.loader.release_memory()

    def settle(self) -> Status:
        """Returns once there is a model, or none is on its way."""
        while not self.engine and (attempt := self.attempt):
            self._set_status(attempt.progress)
            attempt.downloaded.wait(POLL_S)
            self.take_up(attempt)
        self._set_status(self.engine.info if self.engine else self._unloaded or Failed(self.why_empty))
        self._loaded.set()
        return self.status

    def take_up(self, attempt: Attempt) -> None:
        """Frees the old pair first, so that the new one's precision is chosen with all the memory in hand."""
        if attempt.is_over or not attempt.downloaded.is_set():
            return
        if self.engine:
            self._set_status(Progress("Freeing the old model"))
            self.engine = None
            gc.collect()
        try:
            self._load(attempt)
            return
        except Exception as error:  # only its words are kept, since its traceback holds the models
            message = message_of(error)
            is_hub_down = isinstance(error, HubUnreachable)
        if self.model and not (self.closing or self._unloaded):
            gc.collect()
            pair, overrides = self.current
            try:
                self._adopt(self.loader.load(pair, self._set_status, **overrides), overrides)
            except Exception as error:
                self.current = Selection(None, overrides)
                message += f" The old model failed too: {message_of(error)}"
                if not self.attempt:  # it was cancelled, so `_fail` will say nothing
                    self.error = message
        self._fail(attempt, message, is_hub_down)

    def _begin(self, attempt: Attempt) -> None:
        if self.closing:
            raise DraftlightError(CLOSED)
        replaced = self.latest
        pair, overrides = attempt.selection
        replaces_start = self.attempt and not replaced.selection.pair
        self.latest = attempt
        replaced.is_over = True
        self.error = ""
        with self._saving():
            if overrides or replaced.selection.overrides:
                self._save_settings(overrides)
            if pair:
                self._end_first_run()
            elif self._at_start.first_run:  # trying again takes back a cancel of the default pair
                save_fields(first_run=True)
            if pair and replaces_start:
                remembered.give_up(self.loader.first_pair, can_resume=True)
            if pair and attempt.is_new_pair:
                remembered.set_pending(pair)
        if pair:
            self._pending = None
            threading.Thread(
                target=self._download, args=(attempt, pair), name="draftlight-pull", daemon=True
            ).start()
        else:
            attempt.downloaded.set()
        self._queue(attempt)  # wakes a thread that has no model, to show the progress

    def _download(self, attempt: Attempt, pair: PairChoice) -> None:
        overrides = attempt.selection.overrides
        try:
            if not attempt.is_new_pair:
                remembered.refuse_missing(pair.names())
            if attempt.repairs:
                for name in filter(is_in_cache, pair.names()):
                    drop_damaged_files(name, attempt.report)
            attempt.selection = Selection(self.loader.download(pair, attempt.report, **overrides), overrides)
            attempt.report(Progress("Waiting for the reply to end"))
        except Exception as error:
            self._fail(attempt, message_of(error), isinstance(error, HubUnreachable))
        else:
            attempt.downloaded.set()
            self._queue(attempt)

    def _load(self, attempt: Attempt) -> None:
        def report(progress: Progress) -> None:
            attempt.report(progress)
            self._set_status(progress)

        pair, overrides = attempt.selection
        engine = self.loader.load(pair, report, **overrides)
        with self._lock:
            # Under the lock, a cancel either comes in time to undo the switch, or finds nothing to cancel.
            attempt.report(attempt.progress)
            self._adopt(engine, overrides)
            self._kept = overrides
            if pair and attempt.is_new_pair:
                with self._saving():
                    save_choice(pair)
            self._finish()

    def _adopt(self, engine: "ReplyEngine", overrides: Overrides) -> None:
        self.engine, self._unloaded = engine, None
        self.current = Selection(PairChoice(engine.info.model, engine.info.draft_model), overrides)

    def _fail(self, attempt: Attempt, message: str, is_hub_down: bool) -> None:
        with self._lock:
            if attempt.is_over:
                return
            if is_hub_down and not self.model:  # the choice stays saved, and the next start tries again
                self.error = message
                self._finish()
                return
            with self._saving():
                remembered.give_up(attempt.selection.pair, attempt.has_begun_download)
            unchanged = "The model was" if attempt.is_new_pair else "The settings were"
            self._roll_back(f"{unchanged} not changed. {message}" if self.model else message)

    def _roll_back(self, error: str) -> None:
        """Goes back to the current pair, with any settings that were applied while another was on its way."""
        kept = self._kept
        if self.latest.selection.overrides != kept:
            with self._saving():
                self._save_settings(kept)
        self.error = error
        if self.model and kept != self.current.overrides:
            self._kept = self.current.overrides  # in case these fail too
            self._begin(Attempt(Selection(self.current.pair, kept), is_new_pair=False))
            self.error = error
        else:
            self._finish()

    def _finish(self) -> None:
        self.latest.is_over = True
        pending = self._pending
        self._pending = None
        if pending and pending != self.wanted.pair:
            self.switch(pending)

    def _end_first_run(self) -> None:
        """Once the user has cancelled or chosen a pair, no later start downloads the default unasked."""
        if self.loader.flags.model is None:
            save_fields(first_run=False)

    def _save_settings(self, overrides: Overrides) -> None:
        save_fields(settings=self._at_start.settings._replace(**overrides))

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except DraftlightError as error:
            self.error = f"This choice will not be remembered: {error}"

    def _set_status(self, status: Status) -> None:
        if status != self.status:
            if isinstance(status, Progress):
                self._loaded.clear()
            self.status = status
            self._on_status(status)
