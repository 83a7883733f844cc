"""The composer holds a chat's unsent messages: the one in the box, and any edits that are open."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from draftlight.inputs import Undecodable
from draftlight_models.errors import DraftlightError

from .attachments import base_name, read_attachment
from .documents.parts import Document
from .records import MESSAGE_BOX, Attachment, ChatRecord, Unsent, UnsentFile, new_id, storable
from .room import Room

MAX_FILES = 100  # for one message
FILE_LEFT_OUT = "The message was not sent, since one of its files was left out."
_READERS = threading.Semaphore(2)  # each PDF or Word file takes a process, and up to 2 GiB

Start = Callable[[str, Sequence[Attachment]], None]


class Held(NamedTuple):
    """This message was sent while some of its files were being read."""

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

    def give_back(self, text: str, problem: str) -> None:
        self.returned = Returned(
            new_id(), _joined(self.returned.text if self.returned else "", text), problem
        )


class Composer:
    def __init__(self, record: ChatRecord, save: Callable[[], None], room: Room) -> None:
        self._record = record
        self._save = save
        self.room = room
        self._lock = threading.RLock()
        self.boxes = {  # by place
            place: Box(text, {file.id: file for file in files})
            for place, (text, files) in record.unsent.items()
        }
        for place, unsent in list(record.unsent.items()):
            for file in filter(UnsentFile.is_being_read, unsent.files):
                self._begin_reading(place, file)

    def write(self, place: str, text: str, taken_back: str | None = None) -> None:
        """Keeps the text of a box. Writing in a turn's place opens an edit, which has the turn's files."""
        with self._changing(place) as box:
            box.typed = storable(text)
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

    def attach_again(self, attachment: Attachment) -> None:
        """Puts the whole of a file that was sent before into the message box."""
        file_id = hashlib.sha256(f"{attachment.name}/{attachment.source}".encode()).hexdigest()[:16]
        self._add(MESSAGE_BOX, replace(_unsent(attachment), id=file_id, span=""))

    def detach(self, place: str, file_id: str) -> None:
        with self._changing(place) as box:
            box.files.pop(file_id, None)

    def file(self, place: str, file_id: str) -> UnsentFile:
        if file := self.boxes.get(place, Box()).files.get(file_id):
            return file
        raise DraftlightError("That file is no longer attached.")

    def read_as(self, place: str, file_id: str, encoding: str) -> None:
        """Reads a file again in this encoding. If that fails, the file stays as it was."""
        with self._changing(place) as box:
            box.files[file_id] = _read(self.file(place, file_id), encoding)

    def narrow(self, place: str, file_id: str, span: str) -> None:
        """Keeps to these pages or lines of a file. An empty span gives all of it again."""
        with self._changing(place) as box:
            file = replace(self.file(place, file_id), span=storable(span).strip())
            Document(file).wanted()  # which checks the span
            box.files[file_id] = file

    def send(self, place: str, text: str, seen_refused: Sequence[str], start: Start) -> None:
        """Hands the message to `start` once its files are read. What `start` refuses stays in its box.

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
            held = Held(storable(text), [file.id for file in files], start)
            if any(file.is_being_read() for file in files):
                box.held = held
            else:
                self._hand_over(place, box, held)
            box.typed = ""

    def call_off(self) -> None:
        """Puts the messages that wait for their files back in their boxes."""
        with self._lock:
            for box in self.boxes.values():
                if box.held:
                    box.give_back(box.held.text, "")
                    box.held = None

    def take_back(self, place: str, text: str, attachments: Sequence[Attachment], problem: str) -> None:
        with self._lock:
            box = self.boxes.setdefault(place, Box())
            box.files = _files_of(attachments) | box.files
            box.give_back(text, problem)
            self._store()

    @contextmanager
    def _changing(self, place: str) -> Iterator[Box]:
        with self._lock:
            if place not in self.boxes:
                if place != MESSAGE_BOX and place not in self._record.turns:
                    raise DraftlightError("That message is no longer in this chat.")
                turn = self._record.turns.get(place)
                self.boxes[place] = Box(turn.message, _files_of(turn.attachments)) if turn else Box()
            box = self.boxes[place]
            yield box
            self._release(place, box)
            self._store()

    def _add(self, place: str, file: UnsentFile) -> bool:
        with self._changing(place) as box:
            if file.id in box.files and not box.files[file.id].problem:
                return False
            if len(box.files) >= MAX_FILES:
                raise DraftlightError(f"{file.name} was left out: a message can have {MAX_FILES} files.")
            box.files[file.id] = file
            return True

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
        elif any(file and file.is_being_read() for file in files):
            return
        else:
            try:
                self._hand_over(place, box, held)
            except DraftlightError as error:
                box.give_back(held.text, str(error))
        box.held = None

    def _hand_over(self, place: str, box: Box, held: Held) -> None:
        held.start(held.text, self.room.fitted([box.files[each] for each in held.file_ids], held.text))
        box.files = {
            file.id: file for file in box.files.values() if file.id not in held.file_ids and not file.problem
        }
        if place != MESSAGE_BOX:
            del self.boxes[place]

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
    read = read_attachment(file.name, file.data, encoding)
    return UnsentFile(file.id, file.name, file.data if read.encoding else b"", read.text, read.encoding)


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _files_of(attachments: Sequence[Attachment]) -> dict[str, UnsentFile]:
    return {file.id: file for file in map(_unsent, attachments)}


def _unsent(attachment: Attachment) -> UnsentFile:
    """A sent file's bytes are not kept, but its text and encoding give them again."""
    text = attachment.source or attachment.text
    try:
        data = text.encode(attachment.encoding)
    except (LookupError, ValueError):  # a PDF has no encoding, and an imported chat may name any
        data = b""
    file = UnsentFile(new_id(), attachment.name, data, text, attachment.encoding, span=attachment.span)
    try:
        Document(file).wanted()
    except DraftlightError:  # an imported chat may name any span, too
        return replace(file, span="")
    return file
