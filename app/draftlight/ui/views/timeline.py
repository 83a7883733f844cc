"""The timeline shows a reply's rounds as bars, with guesses above the line and time below it."""

from html import escape

from draftlight.chats.records import RoundRecord, Turn
from draftlight.figures import drafter_name

BARS_IN_A_PIECE = 16  # a new round sends only its own piece again


class Timeline:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._bars: list[str] = []
        self._pieces: list[str] = []
        self._most_drafted = 0
        self._longest_ms = 0.0

    def pieces(self) -> dict[str, list[str]]:
        turn = self._turn
        has_ended = turn.ending is not None  # read first, since the rounds of an ended reply are all there
        drawn = len(self._bars)
        for played in turn.rounds[drawn:]:
            self._add(played)
        first = drawn // BARS_IN_A_PIECE
        starts = range(first * BARS_IN_A_PIECE, len(self._bars), BARS_IN_A_PIECE)
        self._pieces[first:] = ["".join(self._bars[start : start + BARS_IN_A_PIECE]) for start in starts]
        if not self._bars:
            return {"timeline": [], "scale": []}
        pieces = list(self._pieces)
        if has_ended:
            last = len(self._bars) - 1
            pieces[-1] = pieces[-1].removesuffix(self._bars[last]) + _bar(
                last, turn.rounds[last], _unused(turn)
            )
        return {"timeline": pieces, "scale": [self._scale()]}

    def _add(self, played: RoundRecord) -> None:
        number = len(self._bars)
        self._bars.append(_bar(number, played))
        self._most_drafted = max(self._most_drafted, played.drafted)
        # On a GPU the first round includes reading the prompt, which would dwarf the others.
        so_far = self._longest_ms if number > 1 else 0
        self._longest_ms = max(so_far, 1000 * (played.draft_s + played.verify_s), 0.1)

    def _scale(self) -> str:
        """Labels the two ends of the strip. The page's script sizes the bars by these numbers."""
        return (
            f'<span data-most="{self._most_drafted}" title="The longest draft">k {self._most_drafted}</span>'
            f'<span data-longest="{self._longest_ms:.3f}" title="The longest round after the first">'
            f"{self._longest_ms:,.0f} ms</span>"
        )


def _bar(number: int, played: RoundRecord, remark: str = "") -> str:
    counts = f"--kept:{played.accepted};--won:{played.alternatives_won};--drafted:{played.drafted}"
    times = f"--draft:{1000 * played.draft_s:.3f};--verify:{1000 * played.verify_s:.3f}"
    return (
        f'<i data-round="{number}" title="{_describe(number, played)}{remark}" style="{counts};{times}"></i>'
    )


def _describe(number: int, played: RoundRecord) -> str:
    name = f"Round {number + 1}{' (Auto)' * played.auto}"
    verified = f"verify {1000 * played.verify_s:.1f} ms"
    if not played.drafted:
        return f"{name}: no draft · {verified}"
    drafter = escape(drafter_name(played.drafter))
    tree = f" · alternatives: {played.alternatives} tried, {played.alternatives_won} won"
    return (
        f"{name}: {played.accepted} of {played.drafted} accepted from {drafter}"
        f"{tree if played.alternatives else ''} · draft {1000 * played.draft_s:.1f} ms · {verified}"
    )


def _unused(turn: Turn) -> str:
    """Says by how much the bars' counts exceed those under the reply, which stop where its text does."""
    drafted = sum(each.drafted for each in turn.rounds) - turn.stats.drafted
    accepted = sum(each.accepted for each in turn.rounds) - turn.stats.accepted
    return f" · past the end of the reply, and not counted: {accepted} of {drafted}" if drafted > 0 else ""
