"""The timeline shows a reply's rounds as bars, with guesses above the line and time below it."""

from collections.abc import Sequence

from draftlight.chats.records import RoundRecord
from draftlight.figures import DRAFTER_NAMES

BARS_IN_A_PIECE = 16  # a new round sends only its own piece again


def describe_round(number: int, played: RoundRecord) -> str:
    verified = f"verify {1000 * played.verify_s:.1f} ms"
    if not played.drafted:
        return f"Round {number + 1}: no draft · {verified}"
    return (
        f"Round {number + 1}: {played.accepted} of {played.drafted} accepted from "
        f"{DRAFTER_NAMES.get(played.drafter, '')} · draft {1000 * played.draft_s:.1f} ms · {verified}"
    )


class Timeline:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._drawn = 0

    def pieces(self, rounds: Sequence[RoundRecord]) -> list[str]:
        for number, played in enumerate(rounds[self._drawn :], start=self._drawn):
            # Times are drawn against the first pass, which is a plain one.
            unit = max(rounds[0].verify_s, 1e-6)
            if number % BARS_IN_A_PIECE == 0:
                self._pieces.append("")
            counts = f"--kept:{played.accepted};--drafted:{played.drafted}"
            times = f"--draft:{played.draft_s / unit:.2f};--verify:{played.verify_s / unit:.2f}"
            title = describe_round(number, played)
            self._pieces[-1] += f'<i data-round="{number}" title="{title}" style="{counts};{times}"></i>'
            self._drawn += 1
        return list(self._pieces)
