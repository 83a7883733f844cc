"""This times speculation against plain decoding, in turns, so that both meet the same machine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from draftlight_backend.events import Event, Finished, Round, Stats, Token
from draftlight_backend.requests import Request, Sampling, Speculation

SWEPT_LENGTHS = (1, 2, 3, 4, 6, 8)


@dataclass
class Run:
    """A run collects the events of one reply."""

    tokens: list[Token] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # for each token, the seconds since the first
    rounds: list[Round] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def receive(self, event: Event) -> None:
        if isinstance(event, Round | Finished):
            self.tokens += event.tokens
            self.times += [event.stats.decode_s] * len(event.tokens)
            self.stats = event.stats
        if isinstance(event, Round):
            self.rounds.append(event)


@dataclass
class Lane:
    """A lane holds one setting's replies, in the order of the prompts."""

    speculation: Speculation
    runs: list[Run] = field(default_factory=list)

    def acceptance_by_position(self) -> list[tuple[int, int]]:
        """Counts, for each place in a draft, the tokens accepted there and those that the verifier got to."""
        rounds = [(each.accepted, each.drafted) for run in self.runs for each in run.rounds]
        reached = max((min(kept + 1, drafted) for kept, drafted in rounds), default=0)
        return [
            (sum(kept > at for kept, _ in rounds), sum(kept >= at < drafted for kept, drafted in rounds))
            for at in range(reached)
        ]

    def mean_draft_length(self) -> float:
        lengths = [each.drafted for run in self.runs for each in run.rounds[1:]]
        return sum(lengths) / max(len(lengths), 1)


def decode_tok_s(runs: Iterable[Run]) -> float | None:
    """Divides all tokens after a first one by all the time after a first one."""
    timed = [run.stats for run in runs if run.stats.decode_s]
    return sum(each.decoded for each in timed) / sum(each.decode_s for each in timed) if timed else None


def lanes_for(chosen: Speculation, lengths: Iterable[int], sampling: Sampling) -> list[Lane]:
    """Gives plain decoding, the fixed lengths, and then the chosen one. All share one rule.

    None has history, or it could copy another lane's reply to the same prompt.
    """
    chosen = replace(chosen.with_rule(sampling), history=False)
    return [*(Lane(replace(chosen, k=k)) for k in sorted({0, *lengths}) if k != chosen.k), Lane(chosen)]


def schedule(
    lanes: Sequence[Lane], requests: Sequence[Request]
) -> Iterator[tuple[Request, Speculation, Run]]:
    """Yields each reply to run, and where its events go. The order alternates, so a drift favours no lane."""
    for number, request in enumerate(requests):
        for lane in lanes[:: -1 if number % 2 else 1]:
            lane.runs.append(Run())
            yield request, lane.speculation, lane.runs[-1]
