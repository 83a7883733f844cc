"""These records make up a chat. Its turns form a tree: an edit or a regeneration is a sibling."""

import hashlib
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from draftlight.figures import text_of
from draftlight_backend.events import Origin, Stats, Token
from draftlight_backend.traces import Trace
from draftlight_models.images import Image, digest_of

Ending = Literal["stop", "length", "cancelled", "failed", "interrupted", "edited"]
MESSAGE_BOX = ""  # the place of a chat's next message; an edit's place is the id of its turn
REPLY_BOX = "-reply"  # follows that id in the place of an edit to the reply


def new_id() -> str:
    return secrets.token_hex(8)


class Attachment(NamedTuple):
    """This is what a message got of a file: of one that it brought, or of one that its chat had kept."""

    name: str
    text: str  # exactly what the model is given, which may be nothing
    encoding: str = ""  # the one that it was read in; a PDF or a Word file has none
    source: str = ""  # the file's text as it was read, if `text` is anything else
    span: str = ""  # the pages or lines that the user asked for, such as "3-7"
    parts: str = ""  # which parts of the file `text` holds, in words
    notes: tuple[str, ...] = ()  # what could not be read
    stretches: tuple[tuple[int, int], ...] = ()  # where `text` starts and ends in the file's text
    file: str = ""  # the digest of a kept file, whose text is with the turn that brought it
    images: tuple[Image, ...] = ()  # the file itself, or scanned pages of it
    pages: tuple[int, ...] = ()  # the numbers of those pages
    pdf: bytes = b""  # a file with scanned pages, which a later message may need drawn

    def blobs(self) -> dict[str, bytes]:
        """Gives its bytes by their digests, under which a chat stores each once."""
        return {image.digest: image.data for image in self.images} | (
            {digest_of(self.pdf): self.pdf} if self.pdf else {}
        )


@dataclass(frozen=True)
class UnsentFile:
    """This file goes with the next message. It is being read until it has a text, an image or a problem."""

    id: str
    name: str
    data: bytes = b""  # kept while it is read, and for as long as another encoding could be chosen
    text: str = ""
    encoding: str = ""
    problem: str = ""
    span: str = ""
    notes: tuple[str, ...] = ()
    image: Image | None = None
    pdf: bytes = b""  # if it has scanned pages

    @cached_property
    def digest(self) -> str:
        """Two scans may have the same name and no text."""
        content = self.image.digest if self.image else self.text + (digest_of(self.pdf) if self.pdf else "")
        return hashlib.sha256(f"{self.name}/{content}".encode()).hexdigest()[:16]

    def is_being_read(self) -> bool:
        return not (self.text or self.image or self.problem)


class Unsent(NamedTuple):
    text: str
    files: tuple[UnsentFile, ...] = ()


class ChatPreset(NamedTuple):
    """A chat keeps its own copy of a preset's settings, so that changing a preset changes no chat."""

    name: str
    settings: dict[str, Any]  # as the page's fields show them


class Setup(NamedTuple):
    """This is what choosing a preset replaces in a chat."""

    system: str | None = None
    preset: ChatPreset | None = None


class Mark(NamedTuple):
    """This is as much of a token's trace as the transcript draws."""

    round: int = -1  # for a token with no trace
    rejected: str = ""  # the drafts that it replaced
    doubt: int = 0  # the chance, in percent, that the target would have taken another token

    @classmethod
    def of(cls, trace: Trace | None) -> "Mark":
        return cls(trace.round, trace.rejected, round(100 * max(1 - trace.q, 0))) if trace else cls()


class RoundRecord(NamedTuple):
    drafter: str | None
    drafted: int
    accepted: int
    draft_s: float
    verify_s: float
    auto: bool = False  # whether Auto chose the length
    alternatives: int = 0  # the guesses of a tree besides its chain
    alternatives_won: int = 0  # how many of the accepted guesses they gave
    k: int | None = None  # the fixed length that was asked for
    last_origin: Origin | None = None
    # These are what it added to the tokens and the time that the reply's speed divides.
    tokens: int = 0
    seconds: float = 0.0
    host_s: float = 0.0  # the CPU's share of `verify_s`, in a model that is split with a card


@dataclass(eq=False)
class Turn:
    """A turn is a message and its reply.

    While it runs, one thread appends to its lists and others only read.
    """

    message: str
    parent: str | None = None
    attachments: tuple[Attachment, ...] = ()
    model: str = ""
    draft_model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # plain JSON
    tokens: list[Token] = field(default_factory=list)
    rounds: list[RoundRecord] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    prompt_tokens: int = 0
    context: int = 0
    left_out: int = 0  # how many of the oldest turns did not fit the context
    ending: Ending | None = None  # None while it runs
    error: str = ""
    id: str = field(default_factory=new_id)
    created: float = field(default_factory=time.time)

    def brought(self) -> list[Attachment]:
        return [each for each in self.attachments if not each.file]

    def answer(self) -> str:
        return text_of(self.tokens)

    def reasoning(self) -> str:
        return text_of(self.tokens, reasoning=True)

    def was_cut_off(self) -> bool:
        return self.ending not in (None, "stop") and (self.ending != "failed" or bool(self.tokens))


@dataclass(eq=False)
class ChatRecord:
    title: str = ""
    system: str | None = None
    leaf: str | None = None  # the last turn of the branch on show
    turns: dict[str, Turn] = field(default_factory=dict)  # by id, oldest first
    id: str = field(default_factory=new_id)
    updated: float = field(default_factory=time.time)
    chosen: frozenset[str] = frozenset()  # of each turn's versions, the one that was last on show
    unsent: dict[str, Unsent] = field(default_factory=dict)  # by place
    preset: ChatPreset | None = None
    removed: frozenset[str] = frozenset()  # the digests of the files that messages no longer search
    set_aside: dict[str, Setup] = field(default_factory=dict)  # by preset, or under "" for none
    has_default: bool = False  # it is new, and its setup is still the one that it began with

    def setup(self) -> Setup:
        return Setup(self.system, self.preset)

    def branch(self, leaf: str | None) -> list[Turn]:
        """Lists the turns from the first down to this one."""
        turns = []
        while leaf is not None:
            turns.append(self.turns[leaf])
            leaf = turns[-1].parent
        return turns[::-1]

    def show(self, turn: Turn) -> None:
        """Shows this turn, and after it the versions that were last on show, or else the newest."""
        turns = list(self.turns.values())
        left = {each.parent: each.id for each in self.branch(self.leaf)}
        versions = Counter(each.parent for each in turns)
        others = {each.id for each in turns if each.id in self.chosen and each.parent not in left}
        self.chosen = frozenset(others | {shown for parent, shown in left.items() if versions[parent] > 1})
        following = {each.parent: each for each in sorted(turns, key=lambda each: each.id in self.chosen)}
        while turn.id in following:
            turn = following[turn.id]
        self.leaf = turn.id

    def check_tree(self) -> None:
        """Raises a ValueError unless every turn, and the leaf, leads back to a first turn."""
        rooted: set[str] = set()
        for turn in self.turns.values():
            path = {turn.id}
            while turn.parent is not None and turn.parent not in rooted:
                if turn.parent not in self.turns:
                    raise ValueError(f"the parent of turn {turn.id} is missing")
                if turn.parent in path:
                    raise ValueError(f"turn {turn.id} is its own ancestor")
                turn = self.turns[turn.parent]
                path.add(turn.id)
            rooted |= path
        if self.leaf is not None and self.leaf not in self.turns:
            raise ValueError(f"leaf should be the id of one of its turns, not {self.leaf!r}")
