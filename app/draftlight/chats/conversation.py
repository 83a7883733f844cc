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
from draftlight_backend.serving.line import Job
from draftlight_backend.serving.worker import NoModel, Worker
from draftlight_models.config.spec import SAMPLING_FIELDS
from draftlight_models.errors import DraftlightError
from draftlight_models.text.efforts import EFFORTS

from .branching import branched, edited
from .composer import Composer
from .kept_files import brought_by, kept_files
from .prompting import check_room, reply_request, turns_holding
from .records import MESSAGE_BOX, REPLY_BOX, ChatRecord, RoundRecord, Setup, Turn, UnsentFile
from .room import Room
from .storage.keeper import Keeper

TITLE_LENGTH = 60
BUSY = "A reply is still being written. Wait for it, or press Stop."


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
        self.composer = Composer(record, self._save_soon, worker)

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
        files: Sequence[UnsentFile],
        settings: ReplySettings,
        speculation: Speculation,
        place: str = MESSAGE_BOX,
    ) -> None:
        """In a turn's place, the message is a new version of that turn. The old one stays as a branch."""
        if not message.strip() and not files:
            raise DraftlightError("The message is empty.")
        self._check_idle()
        record = self.record
        leaf = record.leaf
        parent = leaf if place == MESSAGE_BOX else self.turn(place).parent
        turn = self.new_turn(message, parent, files, settings, record.removed)
        self._start(turn, settings, speculation, partial(self._take_back, turn, place, leaf))
        record.removed -= {file.digest for file in files}
        self._save_soon()

    def regenerate(self, turn: Turn, settings: ReplySettings, speculation: Speculation) -> None:
        """Searches the turn's files again, removed or not, since the context may hold more or less now."""
        self._check_idle()
        removed = self.record.removed - {each.file for each in turn.attachments}
        try:
            again = self.new_turn(turn.message, turn.parent, [*brought_by(turn).values()], settings, removed)
        except NoModel:
            again = Turn(turn.message, turn.parent, turn.attachments)
        self._start(again, settings, speculation)

    def new_turn(
        self,
        message: str,
        parent: str | None,
        files: Sequence[UnsentFile],
        settings: ReplySettings,
        removed: frozenset[str],
    ) -> Turn:
        """Gives a message what it needs of its own files and the chat's. That takes a loaded model."""
        history = self.record.branch(parent)
        kept = kept_files(history, removed, files)
        if not files and not kept:
            return Turn(message, parent)
        check_room(self._worker, Turn(message), settings)  # before any file is searched for it
        room = Room(self._worker.engine(), settings.request([]))
        return Turn(message, parent, room.attachments(message, files, kept, history))

    def resume(self, turn: Turn, settings: ReplySettings, speculation: Speculation) -> None:
        status = self._worker.status
        if turn.id != self.record.leaf or not turn.was_cut_off():
            raise DraftlightError("Only a last reply that was cut off can be continued.")
        if turn.tokens and not (isinstance(status, EngineInfo) and status.model == turn.model):
            raise DraftlightError(f"This reply can be continued only while {turn.model} is loaded.")
        self._start(turn, _going_on(turn, settings), speculation)

    def branch(
        self, turn: Turn, index: int, option: int | str, settings: ReplySettings, speculation: Speculation
    ) -> None:
        """Starts a version of the reply with another token or a typed text at `index`. The old one stops."""
        tokens = self._keeper.traced_tokens(turn)
        if not 0 <= index < len(tokens):
            raise DraftlightError("The reply has no such token.")
        settings = _going_on(turn, settings)
        branch = branched(self._worker, turn, tokens[: index + 1], option, settings)
        if settings.max_tokens:  # it counts the whole version
            settings = replace(settings, max_tokens=max(settings.max_tokens - len(branch.tokens), 1))
        with self._lock:
            if (running := self.running) and running.turn is turn:
                running.steering.cancelled = True
            if branch.ending:
                self._add_ended(branch)
            else:
                remainder = tuple(token.id for token in tokens[index:])
                self._start(branch, settings, speculation, suggested=remainder)

    def edit_reply(self, turn: Turn, text: str, settings: ReplySettings) -> None:
        """Adds a version with this answer, from which the model can go on."""
        if text != turn.answer():
            tokens = self._keeper.traced_tokens(turn)
            self._add_ended(edited(self._worker, turn, tokens, text, _going_on(turn, settings)))
        self.composer.discard(turn.id + REPLY_BOX)

    def delete_turn(self, turn: Turn) -> None:
        """Removes one version of a message with its reply. Whatever followed it moves up."""
        with self._lock:
            if self.running:
                raise Busy(BUSY)
            others = [each for each in self.versions(turn) if each is not turn]
            if self.record.leaf == turn.id and others:
                self.record.show(others[-1])
            self._remove(turn, turn.parent if self.record.leaf == turn.id else self.record.leaf)
        for place in (turn.id, turn.id + REPLY_BOX):
            self.composer.discard(place)
        self._keeper.withdraw(self.record, turn)
        self._worker.forget(self.record.id)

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
        if not (title := " ".join(title.split())):
            raise DraftlightError("A chat's name cannot be empty.")
        self._keeper.store.rename(self.record.id, title)
        self.record.title = title
        self._keeper.changes += 1

    def set_system(self, text: str) -> None:
        self.set_up(Setup(text or None, self.record.preset))

    def set_up(self, setup: Setup, is_default: bool = False) -> None:
        record = self.record
        if setup != record.setup():
            record.system, record.preset = setup
            record.has_default = is_default
            self._save_soon()

    def steer(self, speculation: Speculation) -> None:
        if running := self.running:
            running.steering.speculation = speculation

    def stop(self) -> None:
        self.composer.call_off()
        if running := self.running:
            running.steering.cancelled = True

    def _check_idle(self) -> None:
        if (running := self.running) and not running.steering.cancelled:
            raise Busy(BUSY)

    def _save_soon(self) -> None:
        self._keeper.save_soon(self.record)

    def _take_back(self, turn: Turn, place: str, leaf: str | None, problem: str) -> None:
        """Undoes the sending of a turn. `leaf` is the turn that was last on show before it."""
        with self._lock:
            self._remove(turn, leaf)
        self.composer.take_back(place, turn.message, brought_by(turn), problem)
        self._keeper.withdraw(self.record, turn)

    def _remove(self, turn: Turn, leaf: str | None) -> None:
        record = self.record
        for each in record.turns.values():
            each.parent = turn.parent if each.parent == turn.id else each.parent
        record.leaf = leaf
        record.chosen -= {turn.id}
        record.turns = {each.id: each for each in record.turns.values() if each is not turn}
        if record.title == _title(turn):
            record.title = next(map(_title, record.turns.values()), "")

    def _add_ended(self, turn: Turn) -> None:
        with self._lock:
            self._check_idle()
            self._add(turn)
            self._keeper.save(self.record, turn)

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
            request = replace(reply_request(history, turn, settings), suggested=suggested, chat_id=record.id)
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
        record.has_default = False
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
                take_back(str(error))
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
    stats = joined(running.stats_before, event.stats)
    if isinstance(event, Round):
        fields = {
            name: getattr(event, name) for name in RoundRecord._fields if name not in ("tokens", "seconds")
        }
        seconds = max(stats.decode_s - turn.stats.decode_s, 0)
        turn.rounds.append(
            RoundRecord(**fields, tokens=max(stats.decoded - turn.stats.decoded, 0), seconds=seconds)
        )
    for token in event.tokens:
        if token.trace and running.rounds_before:
            token = replace(
                token, trace=token.trace._replace(round=token.trace.round + running.rounds_before)
            )
        turn.tokens.append(token)
    # A branch has no time of its own until its first new token comes.
    turn.stats = replace(stats, first_token_s=stats.first_token_s or event.stats.first_token_s)


def _going_on(turn: Turn, settings: ReplySettings) -> ReplySettings:
    """The thinking switch and the effort are part of the prompt that a reply began from."""
    thinking = turn.settings.get("thinking")
    effort = turn.settings.get("effort")
    return replace(
        settings,
        thinking=thinking if isinstance(thinking, bool) else None,
        effort=effort if effort in EFFORTS else None,
    )


def _title(turn: Turn) -> str:
    words = " ".join(turn.message.split()) or ", ".join(each.name for each in turn.brought())
    return words if len(words) <= TITLE_LENGTH else words[: TITLE_LENGTH - 1].rstrip() + "…"
