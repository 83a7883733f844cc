"""The timeline shows a reply's rounds as bars, and the speed of each stretch that had one setting."""

from dataclasses import dataclass
from html import escape

from draftlight.chats.records import RoundRecord, Turn
from draftlight.figures import drafter_name

BARS_IN_A_PIECE = 16  # a new round sends only its own piece again
FEWEST_TIMED = 6  # tokens


@dataclass
class SpeedStretch:
    setting: str
    rounds: int = 0
    drafted: int = 0
    tokens: int = 0
    seconds: float = 0.0

    @property
    def tok_s(self) -> float | None:
        return self.tokens / self.seconds if self.tokens >= FEWEST_TIMED and self.seconds else None


class Timeline:
    def __init__(self, turn: Turn) -> None:
        self.stretches = [SpeedStretch("")]
        self._turn = turn
        self._bars: list[str] = []
        self._pieces: list[str] = []
        self._most_tokens = 0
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
            return {"timeline": [], "scale": [], "stretches": []}
        pieces = list(self._pieces)
        if has_ended:
            last = len(self._bars) - 1
            pieces[-1] = pieces[-1].removesuffix(self._bars[last]) + _bar(
                last, turn.rounds[last], _unused(turn)
            )
        return {"timeline": pieces, "scale": [self._scale()], "stretches": self._named_stretches()}

    def auto_k(self) -> int | None:
        """Gives the mean of Auto's choices, if Auto is choosing."""
        last = self.stretches[-1]
        return round(last.drafted / last.rounds) if last.setting == "Auto" else None

    def _add(self, played: RoundRecord) -> None:
        number = len(self._bars)
        self._bars.append(_bar(number, played))
        self._most_tokens = max(self._most_tokens, played.drafted + 1)
        # On a GPU the first round includes reading the prompt, which would dwarf the others.
        so_far = self._longest_ms if number > 1 else 0
        self._longest_ms = max(so_far, 1000 * (played.draft_s + played.verify_s), 0.1)

        # A first token is never drafted, and is in no speed.
        setting = _setting(played) if played.auto or played.seconds else ""
        if setting and self.stretches[-1].setting not in ("", setting):
            self.stretches.append(SpeedStretch(setting))
        stretch = self.stretches[-1]
        stretch.setting = stretch.setting or setting
        stretch.rounds += 1
        stretch.drafted += played.drafted
        stretch.tokens += played.tokens
        stretch.seconds += played.seconds

    def _scale(self) -> str:
        """Labels the two ends of the strip. The page's script sizes the bars by these numbers."""
        return (
            f'<span data-most="{self._most_tokens}" data-rounds="{len(self._bars)}">'
            f"{self._most_tokens} tokens</span>"
            f'<span data-longest="{self._longest_ms:.3f}">{self._longest_ms:,.0f} ms</span>'
        )

    def _named_stretches(self) -> list[str]:
        """Gives a bracket under the bars of each, and a line for each that is long enough to time."""
        if len(self.stretches) < 2:
            return []
        brackets = ""
        lines: list[str] = []
        for each in self.stretches:
            if each.tok_s:
                lines.append(
                    f"<li><b>{each.setting}: {each.tok_s:.1f} tok/s</b> "
                    f"({each.tokens} tokens in {each.seconds:.2f} s)</li>"
                )
            brackets += f'<span style="flex:{each.rounds}">{len(lines) if each.tok_s else ""}</span>'
        return [brackets, f"<ol>{''.join(lines)}</ol>"]


def _setting(played: RoundRecord) -> str:
    return "Auto" if played.auto else {None: "", 0: "Speculation off"}.get(played.k, f"k = {played.k}")


def _bar(number: int, played: RoundRecord, remark: str = "") -> str:
    is_rejected = played.accepted < played.drafted and not played.alternatives_won
    origin = played.last_origin or ("resampled" if is_rejected else "bonus" if played.drafted else "plain")
    counts = f"--kept:{played.accepted};--drafted:{played.drafted}"
    times = f"--draft:{1000 * played.draft_s:.3f};--verify:{1000 * played.verify_s:.3f}"
    times += f";--host:{1000 * played.host_s:.3f}" if played.host_s else ""
    return (
        f'<i data-round="{number}" data-ends="{escape(origin)}" title="{_describe(number, played)}{remark}" '
        f'style="{counts};{times}"></i>'
    )


def _describe(number: int, played: RoundRecord) -> str:
    name = f"Round {number + 1}{' (Auto)' * played.auto}"
    verified = f"verify {1000 * played.verify_s:.1f} ms"
    if played.host_s:
        verified += f" (GPU {1000 * (played.verify_s - played.host_s):.1f}, CPU {1000 * played.host_s:.1f})"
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
