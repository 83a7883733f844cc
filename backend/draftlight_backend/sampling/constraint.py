"""A constraint says which tokens a grammar allows next, after the reply so far and after any draft of it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftlight_backend.requests import MAX_K
from draftlight_models.errors import DraftlightError

if TYPE_CHECKING:
    from llguidance import LLMatcher

Path = tuple[int, ...]  # draft tokens, from the end of the reply so far
Mask = NDArray[np.bool_]

RULED_OUT = -1e9  # a bias that no temperature undoes


class GrammarFailed(DraftlightError):
    """The grammar has met a limit of its parser, or has no way to go on."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The schema cannot be enforced: {cause}")
        self.cause = cause


class _Place(NamedTuple):
    allowed: Mask
    forced: Path  # the tokens that must come next, as many as a draft can hold
    is_complete: bool  # whether only an end token may


class Constraint:
    """The parser moves to whichever path is asked about, so a rejected draft needs no undoing."""

    def __init__(self, matcher: "LLMatcher", end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._at: Path = ()
        self._places: dict[Path, _Place | None] = {}

    def allowed(self, path: Path) -> Mask | None:
        """Gives None if the reply cannot go on after the path, which breaks the grammar or ends the reply."""
        place = self._place(path)
        return place.allowed if place else None

    def forced(self, path: Path) -> Path:
        place = self._place(path)
        return place.forced if place else ()

    def is_open(self, path: Path) -> bool:
        """Says whether anything but an end token can follow the path."""
        place = self._place(path)
        return place is not None and not place.is_complete

    def advance(self, committed: Sequence[int]) -> None:
        path = tuple(committed)
        place = self._place(path)
        if place:
            self._move_to(path)
            self._at = ()
        self._places = {(): place}

    def _place(self, path: Path) -> _Place | None:
        if path not in self._places:
            self._places[path] = self._compute(path)
        return self._places[path]

    def _compute(self, path: Path) -> _Place | None:
        if path:
            before = self._place(path[:-1])
            if not before or not before.allowed[path[-1]] or path[-1] in self._end_tokens:
                return None
        self._move_to(path)
        forced = tuple(self._matcher.compute_ff_tokens()[:MAX_K])  # first, since the mask then reuses them
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise GrammarFailed(self._matcher.get_error().partition("\n")[0])
        return _Place(allowed, forced, self._matcher.is_stopped())

    def _move_to(self, path: Path) -> None:
        shared = 0
        while shared < min(len(path), len(self._at)) and path[shared] == self._at[shared]:
            shared += 1
        self._matcher.rollback(len(self._at) - shared)
        self._matcher.consume_tokens(list(path[shared:]))
        self._at = path


class Guidance(NamedTuple):
    """This is what shapes a reply's logits besides its sampling settings."""

    logit_bias: Sequence[tuple[int, float]] = ()
    constraint: Constraint | None = None

    def without(self, tokens: Iterable[int], vocabulary: int) -> "Guidance":
        ruled_out = {token: RULED_OUT for token in tokens if 0 <= token < vocabulary}
        return self._replace(logit_bias=tuple((dict(self.logit_bias) | ruled_out).items()))


UNGUIDED = Guidance()
