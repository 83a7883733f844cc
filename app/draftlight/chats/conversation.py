"""A conversation is an open chat. It sends, edits, regenerates and continues, and follows the reply."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from draftlight.settings import ReplySettings
from draftlight_backend.events import (
    Closed,
    EngineInfo,
    Event,
    Failed,
    Finished,
    Notice,
    Prefill,
    Round,
    Started,
    Stats,
)
from draftlight_backend.reply.prompt import LEFT_OUT_NOTICE
from draftlight_backend.reply.stats import joined
from draftlight_backend.requests import Speculation, Steering
from draftlight_backend.serving.worker import Job, Worker
from draftlight_models.config.spec import SAMPLING_FIELDS
from draftlight_models.errors import DraftlightError

from .branching import branched
from .composer import Composer
from .prompting import check_room, reply_request, turns_holding
from .records import MESSAGE_BOX, Attachment, ChatPreset, ChatRecord, RoundRecord, Turn, storable
from .room import Room
from .storage.keeper import Keeper

TITLE_LENGTH = 60
SEND_AGAIN = "If a file is now marked as too long, sending again gives the model its best passages."


class Busy(DraftlightError):
    """This must wait for the reply that is being written."""


@dataclass
class Running:
    turn: Turn
    steering: Steering
    history: list[Turn]
    stats_before: Stats  # of the part that it continues
    rounds_before: int
    take_back: Callable[[str], None] | None = None  # for a new message, until the model has found room for it
    prefill: Prefill | None = None
    old_news: str = ""  # a notice that the turn before has given


class Conversation:
    def __init__(self, record: ChatRecord, worker: Worker, keeper: Keeper) -> None:
        self.record = record
        self.running: Running | None = None  # until its last event has been saved
        self._worker = worker
        self._keeper = keeper
        self._lock = threading.RLock()
        self.composer = Composer(record, self._save_soon, Room(worker, record))

    def shown(self) -> list[Turn]:
        return self.record.branch(self.record.leaf)

    def is_started(self) -> bool:
        return bool(self.record.turns or self.record.title)

    def turn(self, turn_id: str) -> Turn:
        if turn_id not in self.record.turns:
            raise DraftlightError("That message is no longer in this chat.")
        return self.record.turns[turn_id]

    def versions(self, turn: Turn) -> list[Turn]:
        return [other for other in list(self.record.turns.values()) if other.parent == turn.parent]

    def send(
        self,
        message: str,
        attachments: Sequence[Attachment],
        settings: ReplySettings,
        speculation: Speculation,
        place: str = MESSAGE_BOX,
    ) -> None:
        """In a turn's place, the message is a new version of that turn. The old one stays as a branch."""
        if not message.strip() and not attachments:
            raise DraftlightError("The message is empty.")
        leaf = self.record.leaf
        turn = Turn(message, leaf if place == MESSAGE_BOX else self.turn(place).parent, tuple(attachments))
        self._start(turn, settings, speculation, partial(self._take_back, turn, place, leaf))

    def regenerate(self, turn: Turn, settings: ReplySettings, speculation: Speculation) -> None:
        self._start(Turn(turn.message, turn.parent, turn.attachments), settings, speculation)

    def resume(self, turn: Turn, settings: ReplySettings, speculation: Speculation) -> None:
        status = self._worker.status
        if turn.id != self.record.leaf or not turn.was_cut_off():
            raise DraftlightError("Only a last reply that was cut off can be continued.")
        if turn.tokens and not (isinstance(status, EngineInfo) and status.model == turn.model):
            raise DraftlightError(f"This reply can be continued only while {turn.model} is loaded.")
        self._start(turn, _going_on(turn, settings), speculation)

    def branch(
        self, turn: Turn, index: int, option: int, settings: ReplySettings, speculation: Speculation
    ) -> None:
        """Starts a version of the reply that has another token at `index`, and stops the old one."""
        tokens = self._keeper.traced_tokens(turn)
        if not 0 <= index < len(tokens):
            raise DraftlightError("The reply has no such token.")
        settings = _going_on(turn, settings)
        branch = branched(self._worker, turn, tokens[: index + 1], option, settings)
        with self._lock:
            if (running := self.running) and running.turn is turn:
                running.steering.cancelled = True
            if branch.ending:
                self._check_idle()
                self._add(branch)
                self._keeper.save(self.record, branch)
            else:
                remainder = tuple(token.id for token in tokens[index:])
                self._start(branch, settings, speculation, suggested=remainder)

    def wait_again(self) -> None:
        """Queues a last message that was still waiting for a model when the app quit."""
        turn = self.record.turns.get(self.record.leaf or "")
        if not turn or turn.ending != "interrupted" or turn.model or turn.tokens:
            return
        with contextlib.suppress(DraftlightError, KeyError, TypeError):  # it is left to be regenerated
            saved = dict(turn.settings)
            saved["stop"] = tuple(saved["stop"])
            speculation = Speculation(**saved.pop("speculation"))
            self._start(turn, ReplySettings(**saved), speculation)

    def show_version(self, turn: Turn) -> None:
        self._check_idle()
        self.record.show(turn)
        self._keeper.save(self.record)

    def rename(self, title: str) -> None:
        if not (title := storable(" ".join(title.split()))):
            raise DraftlightError("A chat's name cannot be empty.")
        self._keeper.store.rename(self.record.id, title)
        self.record.title = title
        self._keeper.changes += 1

    def set_system(self, text: str) -> None:
        if (system := storable(text) or None) != self.record.system:
            self.record.system = system
            self._keeper.save_soon(self.record)

    def set_preset(self, preset: ChatPreset | None) -> None:
        self.record.preset = preset
        self._keeper.save_soon(self.record)

    def steer(self, speculation: Speculation) -> None:
        if running := self.running:
            running.steering.speculation = speculation

    def stop(self) -> None:
        self.composer.call_off()
        if running := self.running:
            running.steering.cancelled = True

    def _check_idle(self) -> None:
        if (running := self.running) and not running.steering.cancelled:
            raise Busy("A reply is still being written. Wait for it, or press Stop.")

    def _save_soon(self) -> None:
        self._keeper.save_soon(self.record)

    def _take_back(self, turn: Turn, place: str, leaf: str | None, problem: str) -> None:
        """Undoes the sending of a turn. `leaf` is the turn that was last on show before it."""
        record = self.record
        with self._lock:
            record.leaf = leaf
            record.turns = {each.id: each for each in record.turns.values() if each is not turn}
            if not record.turns and record.title == _title(turn):
                record.title = ""
        self.composer.take_back(place, turn.message, turn.attachments, problem)
        self._keeper.withdraw(record, turn)

    def _start(
        self,
        turn: Turn,
        settings: ReplySettings,
        speculation: Speculation,
        take_back: Callable[[str], None] | None = None,
        suggested: tuple[int, ...] = (),
    ) -> None:
        with self._lock:
            self._check_idle()
            check_room(self._worker, turn, settings)
            record = self.record
            history = self.record.branch(turn.parent)
            request = replace(reply_request(history, turn, settings), suggested=suggested)
            turn.settings = asdict(settings) | {
                "stop": list(settings.stop),
                "speculation": asdict(speculation),
            }
            turn.ending = None
            turn.error = ""
            record.system = settings.system
            self._add(turn)
            self.running = running = Running(
                turn, Steering(speculation), history, turn.stats, len(turn.rounds), take_back
            )
            self._keeper.save(record, turn)
            try:
                model = turn.model if turn.tokens else None  # its ids mean nothing to another model
                self._worker.submit(Job(request, running.steering, partial(self._receive, running), model))
            except DraftlightError as error:
                self._receive(running, Failed(str(error)))

    def _add(self, turn: Turn) -> None:
        record = self.record
        record.updated = time.time()
        record.title = record.title or _title(turn)
        record.turns[turn.id] = turn
        record.show(turn)  # which notes the versions that were on show
        record.leaf = turn.id

    def _receive(self, running: Running, event: Event) -> None:
        turn = running.turn
        if isinstance(event, Closed):  # with no ending saved, the message waits again after the next start
            return
        take_back = running.take_back
        running.take_back = None
        # A message that was sent while the model loaded could not be measured until now.
        if isinstance(event, Failed) and take_back and not running.steering.cancelled:
            try:
                check_room(self._worker, turn, ReplySettings(system=self.record.system))
            except DraftlightError as error:
                take_back(f"{error} {SEND_AGAIN * bool(turn.attachments)}".strip())
                self.running = None
                return
        if isinstance(event, Started):
            if isinstance(info := self._worker.status, EngineInfo):
                turn.model = info.model
                turn.draft_model = info.draft_model
                turn.context = info.context
            if event.sampling:  # only now are the model's own defaults known
                defaults = {name: getattr(event.sampling, name) for name in SAMPLING_FIELDS}
                turn.settings = turn.settings | {"sampling": defaults | turn.settings["sampling"]}
            turn.prompt_tokens = len(event.prompt_token_ids) - len(turn.tokens)
            turn.left_out = turns_holding(running.history, event.left_out)
            if running.history and running.history[-1].left_out == turn.left_out:
                running.old_news = LEFT_OUT_NOTICE.format(event.left_out)
        elif isinstance(event, Prefill):
            running.prefill = event
        elif isinstance(event, Notice) and event.text not in (*turn.notices, running.old_news):
            turn.notices.append(event.text)
        elif isinstance(event, Round | Finished):
            _extend(running, event)

        if isinstance(event, Finished | Failed):
            turn.error = event.message if isinstance(event, Failed) else ""
            turn.ending = event.reason if isinstance(event, Finished) else "failed"
            self._keeper.save(self.record, turn)
            if self.running is running:
                self.running = None
        else:
            self._keeper.save_soon(self.record, turn)


def _extend(running: Running, event: Round | Finished) -> None:
    turn = running.turn
    if isinstance(event, Round):
        turn.rounds.append(RoundRecord._make(getattr(event, name) for name in RoundRecord._fields))
    for token in event.tokens:
        if token.trace and running.rounds_before:
            token = replace(
                token, trace=token.trace._replace(round=token.trace.round + running.rounds_before)
            )
        turn.tokens.append(token)
    stats = joined(running.stats_before, event.stats)
    # A branch has no time of its own until its first new token comes.
    turn.stats = replace(stats, first_token_s=stats.first_token_s or event.stats.first_token_s)


def _going_on(turn: Turn, settings: ReplySettings) -> ReplySettings:
    """The thinking switch is part of the prompt that a reply began from."""
    thinking = turn.settings.get("thinking")
    return replace(settings, thinking=thinking if isinstance(thinking, bool) else None)


def _title(turn: Turn) -> str:
    words = " ".join(turn.message.split()) or ", ".join(each.name for each in turn.attachments)
    return words if len(words) <= TITLE_LENGTH else words[: TITLE_LENGTH - 1].rstrip() + "…"
