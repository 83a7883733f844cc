"""The composer holds a chat's unsent messages: the one in the box, and any edits that are open."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from draftlight.inputs import Undecodable
from draftlight.settings import ReplySettings
from draftlight_backend.events import Failed
from draftlight_backend.serving.worker import NoModel, Worker
from draftlight_models.errors import DraftlightError

from .documents.files import base_name, read_file
from .documents.parts import Document
from .kept_files import brought_by, kept_files
from .records import MESSAGE_BOX, REPLY_BOX, ChatRecord, Unsent, UnsentFile, new_id
from .room import Room

MAX_FILES = 100  # for one chat
RETRY_S = 0.1
FILE_LEFT_OUT = "The message was not sent, since one of its files was left out."
_READERS = threading.Semaphore(2)  # each PDF or Word file takes a process, and up to 2 GiB

Start = Callable[[str, Sequence[UnsentFile]], None]


class Held(NamedTuple):
    """This message was sent while its files were being read, or before a model could measure them."""

    text: str
    file_ids: list[str]
    start: Start


class Returned(NamedTuple):
    """This message could not go after all. A page takes its text back, and then names its id."""

    id: str
    text: str
    problem: str


@dataclass
class Box:
    typed: str = ""
    files: dict[str, UnsentFile] = field(default_factory=dict)
    held: Held | None = None
    returned: Returned | None = None

    def unsent(self) -> Unsent:
        """After a restart, a message that was on its way is simply in the box again."""
        on_its_way = [each.text for each in (self.returned, self.held) if each]
        return Unsent(_joined(*on_its_way, self.typed), tuple(self.files.values()))

    def read_files(self) -> list[UnsentFile]:
        return [file for file in list(self.files.values()) if file.text]

    def images(self) -> list[UnsentFile]:
        return [file for file in list(self.files.values()) if file.image]

    def give_back(self, text: str, problem: str) -> None:
        self.returned = Returned(
            new_id(), _joined(self.returned.text if self.returned else "", text), problem
        )


class Composer:
    def __init__(self, record: ChatRecord, save: Callable[[], None], worker: Worker) -> None:
        self._record = record
        self._save = save
        self._worker = worker
        self._lock = threading.RLock()
        self.boxes = {  # by place
            place: Box(text, {file.id: file for file in files})
            for place, (text, files) in record.unsent.items()
        }
        for place, unsent in list(record.unsent.items()):
            for file in filter(UnsentFile.is_being_read, unsent.files):
                self._begin_reading(place, file)

    def kept(self, place: str) -> list[UnsentFile]:
        """Lists the files of earlier messages that a message in this place will search."""
        record = self._record
        edited = record.turns.get(place)
        branch = record.branch(edited.parent if edited else record.leaf)
        return kept_files(branch, record.removed, self.boxes.get(place, Box()).read_files())

    def room(self) -> Room | None:
        """While no model is loaded, nothing can be measured."""
        engine = self._worker.slot.engine
        return Room(engine, ReplySettings(system=self._record.system).request([])) if engine else None

    def write(self, place: str, text: str, taken_back: str | None = None) -> None:
        """Keeps the text of a box. Writing in a turn's place opens an edit, which has the turn's files."""
        with self._changing(place) as box:
            box.typed = text
            if box.returned and box.returned.id == taken_back:
                box.returned = None

    def discard(self, place: str) -> None:
        with self._lock:
            self.boxes.pop(place, None)
            self._store()

    def attach(self, place: str, name: str, data: bytes) -> None:
        """Returns at once, and reads the file on a thread. The same file twice is attached once."""
        name = base_name(name)
        file = UnsentFile(hashlib.sha256(name.encode() + b"/" + data).hexdigest()[:16], name, data)
        if self._add(place, file):
            self._begin_reading(place, file)

    def detach(self, place: str, file_id: str) -> None:
        with self._changing(place) as box:
            file = box.files.pop(file_id, None)
            self._stop_searching(place, file.digest if file else file_id)

    def file(self, place: str, file_id: str) -> UnsentFile:
        files = {file.id: file for file in self.kept(place)} | self.boxes.get(place, Box()).files
        if file_id not in files:
            raise DraftlightError("That file is no longer attached.")
        return files[file_id]

    def read_as(self, place: str, file_id: str, encoding: str) -> None:
        """Reads a file again in this encoding. If that fails, the file stays as it was."""
        with self._changing(place) as box:
            file = self.file(place, file_id)
            box.files[file_id] = _read(file, encoding)
            self._stop_searching(place, file.digest)

    def narrow(self, place: str, file_id: str, span: str) -> None:
        """Keeps to these pages or lines of a file, or with an empty span to all of it.

        A kept file then goes with the next message, as if it had been attached again.
        """
        with self._changing(place) as box:
            file = replace(self.file(place, file_id), span=span.strip())
            Document(file).wanted()  # which checks the span
            box.files[file_id] = file

    def send(self, place: str, text: str, seen_refused: Sequence[str], start: Start) -> None:
        """Hands the message to `start` once it can go. What `start` refuses stays in its box.

        It goes without a file only if the user saw that file refused, and `seen_refused` has their ids.
        """
        with self._changing(place) as box:
            if any(file.problem and file.id not in seen_refused for file in box.files.values()):
                raise DraftlightError(FILE_LEFT_OUT)
            files = [file for file in box.files.values() if not file.problem]
            if place == MESSAGE_BOX and not text.strip() and (box.held or not files):
                return  # as when Enter is pressed twice
            if box.held:
                raise DraftlightError("The message before this one is still waiting for its files.")
            held = Held(text, [file.id for file in files], start)
            if not self._hand_over(place, box, held):
                box.held = held
                threading.Thread(
                    target=self._keep_trying, args=(place, box, held), name="draftlight-held", daemon=True
                ).start()
            box.typed = ""

    def call_off(self) -> None:
        """Puts the messages that wait back in their boxes."""
        with self._lock:
            for box in self.boxes.values():
                if box.held:
                    box.give_back(box.held.text, "")
                    box.held = None

    def take_back(self, place: str, text: str, files: Mapping[str, UnsentFile], problem: str) -> None:
        with self._lock:
            box = self.boxes.setdefault(place, Box())
            box.files = dict(files) | box.files
            box.give_back(text, problem)
            self._store()

    @contextmanager
    def _changing(self, place: str) -> Iterator[Box]:
        with self._lock:
            if place not in self.boxes:
                if place != MESSAGE_BOX and place.removesuffix(REPLY_BOX) not in self._record.turns:
                    raise DraftlightError("That message is no longer in this chat.")
                turn = self._record.turns.get(place)
                self.boxes[place] = Box(turn.message, dict(brought_by(turn))) if turn else Box()
            box = self.boxes[place]
            yield box
            self._release(place, box)
            self._store()

    def _add(self, place: str, file: UnsentFile) -> bool:
        with self._changing(place) as box:
            if file.id in box.files and not box.files[file.id].problem:
                return False
            if len(box.files) + len(self.kept(place)) >= MAX_FILES:
                raise DraftlightError(f"{file.name} was left out: a chat can have {MAX_FILES} files.")
            box.files[file.id] = file
            return True

    def _stop_searching(self, place: str, digest: str) -> None:
        """An edit's files are its own, so one that it drops stays with the other versions."""
        if place == MESSAGE_BOX and any(file.id == digest for file in self.kept(place)):
            self._record.removed |= {digest}
            self._save()

    def _store(self) -> None:
        unsent = {place: box.unsent() for place, box in self.boxes.items()}
        if unsent.get(MESSAGE_BOX) == Unsent(""):
            del unsent[MESSAGE_BOX]
        if unsent != self._record.unsent:
            self._record.unsent = unsent
            self._save()

    def _release(self, place: str, box: Box) -> None:
        if not (held := box.held):
            return
        files = [box.files.get(file_id) for file_id in held.file_ids]
        if not all(file and not file.problem for file in files):
            box.give_back(held.text, FILE_LEFT_OUT)
        else:
            try:
                if not self._hand_over(place, box, held):
                    return
            except DraftlightError as error:
                box.give_back(held.text, str(error))
        box.held = None

    def _hand_over(self, place: str, box: Box, held: Held) -> bool:
        """Returns False if the message must wait."""
        files = [box.files[each] for each in held.file_ids]
        if any(file.is_being_read() for file in files):
            return False
        try:
            held.start(held.text, files)
        except NoModel as error:
            if isinstance(status := self._worker.status, Failed):
                raise DraftlightError(status.message) from error
            return False
        box.files = {
            file.id: file for file in box.files.values() if file.id not in held.file_ids and not file.problem
        }
        if place != MESSAGE_BOX:
            del self.boxes[place]
        return True

    def _keep_trying(self, place: str, box: Box, held: Held) -> None:
        while box.held is held and self.boxes.get(place) is box:
            time.sleep(RETRY_S)
            with self._lock:
                if self.boxes.get(place) is box:
                    self._release(place, box)
                    self._store()

    def _begin_reading(self, place: str, file: UnsentFile) -> None:
        threading.Thread(
            target=self._fill_in, args=(place, file), name="draftlight-file", daemon=True
        ).start()

    def _fill_in(self, place: str, file: UnsentFile) -> None:
        try:
            with _READERS:
                file = _read(file, None)
        except DraftlightError as error:
            file = replace(
                file, problem=str(error), data=file.data if isinstance(error, Undecodable) else b""
            )
        with self._lock:
            if place in self.boxes and file.id in self.boxes[place].files:
                with self._changing(place) as box:
                    box.files[file.id] = file


def _read(file: UnsentFile, encoding: str | None) -> UnsentFile:
    return replace(read_file(file.name, file.data, encoding), id=file.id)


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))
