"""A pair is timed as it loads, so that its first reply has a baseline and `auto` has its costs."""

from draftlight_backend.requests import Sampling, Speculation, Steering

from .decode import decode
from .pair import Pair

WARM_UP_ROUNDS = 2
TIMED_ROUNDS = 5


def calibrate(pair: Pair) -> None:
    """Times the way that the pair runs now. This overwrites the models' caches."""
    _decode_plainly(pair, WARM_UP_ROUNDS)
    pair.chooser.plain_speed.clear()
    _decode_plainly(pair, TIMED_ROUNDS)
    pair.chooser.policy()


def _decode_plainly(pair: Pair, rounds: int) -> None:
    limit = min(rounds, pair.target.context - 1)
    for _ in decode(pair, [0], limit, Sampling(temperature=0), Steering(Speculation(k=0))):
        pass
