"""Times speculation against plain decoding, interleaved so that both meet the same machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftlight_models.progress import Progress, Report

from .events import Finished, Round, Stats
from .requests import Request, Speculation, Steering
from .worker import Replier


@dataclass
class Lane:
    """One setting's replies to all the prompts."""

    speculation: Speculation
    stats: list[Stats] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)

    def decode_tok_s(self) -> float | None:
        """All tokens after a first over all time after a first."""
        timed = [(s.tokens - 1, s.decode_tok_s) for s in self.stats if s.decode_tok_s]
        return sum(n for n, _ in timed) / sum(n / speed for n, speed in timed) if timed else None


def run_lanes(
    engine: Replier, requests: Sequence[Request], settings: Sequence[Speculation], report: Report
) -> list[Lane]:
    lanes = [Lane(speculation) for speculation in settings]
    for number, request in enumerate(requests):
        report(Progress("Timing replies", number, len(requests)))
        # The order alternates, so that no setting always follows the prefill.
        for lane in lanes[:: -1 if number % 2 else 1]:
            ids: list[int] = []
            for event in engine.reply(request, Steering(lane.speculation)):
                if isinstance(event, Round | Finished):
                    ids += [token.id for token in event.tokens]
                if isinstance(event, Finished):
                    lane.stats.append(event.stats)
            lane.token_ids.append(ids)
    return lanes
