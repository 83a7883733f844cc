"""Before a round, the models read the tokens that they have not seen. This is outside the round's time."""

from collections.abc import Iterable, Iterator

from draftlight_backend.events import Prefill
from draftlight_backend.requests import Steering
from draftlight_backend.running.runner import Runner

from .drafters.interface import Drafter


def prefill(
    target: Runner, drafters: Iterable[Drafter], tokens: list[int], steering: Steering
) -> Iterator[Prefill]:
    """Yields the target's progress, and returns between two chunks if the reply is cancelled."""
    for num_cached in target.prefill(tokens):
        yield Prefill(num_cached, len(tokens))
        if steering.cancelled:
            return
    for drafter in drafters:
        for _ in drafter.prefill(tokens):
            if steering.cancelled:
                return
