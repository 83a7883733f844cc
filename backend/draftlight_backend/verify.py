"""The exact acceptance rule. A pure function: it knows no model and no cache."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .sampling import draw


class Draft(NamedTuple):
    tokens: Sequence[int]
    probabilities: Sequence[Tensor]  # for each token, the distribution p that it was really drawn from


NO_DRAFT = Draft((), ())


class Verdict(NamedTuple):
    accepted: int  # how many draft tokens stay
    token: int  # the target's own token after them


def verify(draft: Draft, target: Tensor, uniforms: Sequence[float]) -> Verdict:
    """`target` holds q for each draft token and one more position; `uniforms` as many fresh random numbers.

    A token x comes out by acceptance with chance min(p(x), q(x)), and by resampling with the rest of q(x).
    """
    for position, (token, p) in enumerate(zip(draft.tokens, draft.probabilities, strict=True)):
        q = target[position]
        if uniforms[position] * float(p[token]) >= float(q[token]):
            leftover = (q - p).clamp(min=0)
            # Nothing is left over only where p and q differ by rounding alone.
            return Verdict(position, draw(leftover if leftover.sum() > 0 else q, uniforms[-1]))
    return Verdict(len(draft.tokens), draw(target[-1], uniforms[-1]))
