"""A trace says why a token came out. The inspector shows it, and a saved chat keeps it."""

from typing import NamedTuple


def spelling(data: bytes) -> str:
    """Writes a token's bytes as text, with escapes for any that are only part of a character."""
    return data.decode(errors="backslashreplace")


class Candidate(NamedTuple):
    text: str
    probability: float
    id: int | None = None  # here and below, None in a trace that was saved before ids were kept


class Guess(NamedTuple):
    """A guess is the draft token at a position."""

    text: str
    p: float
    q: float
    chance: float  # of being kept
    number: float | None  # what decided: a uniform number, or the coupled rule's Gumbel noise for this token
    id: int | None = None


class Alternative(NamedTuple):
    """An alternative is a further guess in a tree. It wins if the target's own token turns out the same."""

    text: str
    drafter: str
    won: bool
    id: int | None = None


class Trace(NamedTuple):
    """A trace says why a token came out.

    p is the drafter's probability and q the target's, both after the sampling settings. At temperature 0,
    where those are all or nothing, they are the ones at temperature 1.

    Saved chats hold the fields by their place, so to add or move one takes a migration.
    """

    round: int  # 0 gave the first token
    drafter: str | None
    rule: str
    threshold: float
    greedy: bool
    spelling: str  # the token's own bytes, which may be part of a character
    q: float
    p: float | None
    number: float | None  # behind the target's own draw, as in Guess
    guess: Guess | None
    leftover_share: float | None
    target_top: tuple[Candidate, ...]
    draft_top: tuple[Candidate, ...]
    leftover_top: tuple[Candidate, ...]
    rejected: str  # the guess that this token replaced, with the rest of its draft
    alternatives: tuple[Alternative, ...] = ()
