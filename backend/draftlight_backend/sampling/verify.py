"""This is the exact acceptance rule. It is a pure function that knows no model and never reads the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from .probabilities import draw


class Draft(NamedTuple):
    tokens: Tensor
    probabilities: Tensor  # for each token, the distribution p that it was really drawn from


class Verdict(NamedTuple):
    accepted: Tensor  # [1]: how many draft tokens stay
    token: Tensor  # [1]: the target's own token after them


def verify(draft: Draft, target: Tensor, uniforms: Tensor) -> Verdict:
    """`target` holds q for each draft token and one more position; `uniforms` as many fresh random numbers.

    A token x comes out by acceptance with chance min(p(x), q(x)), and by resampling with the rest of q(x).
    """
    k = len(draft.tokens)
    if not k:
        return Verdict(draft.tokens.new_zeros(1), draw(target[0], uniforms[0]))
    p_of_token, q_of_token = (
        rows.gather(1, draft.tokens.unsqueeze(1)) for rows in (draft.probabilities, target)
    )
    passed = uniforms[:k].unsqueeze(1) * p_of_token < q_of_token
    accepted = passed.long().cumprod(0).sum(0)
    return Verdict(accepted, draw(residual(draft, target, accepted), uniforms[k]))


def residual(draft: Draft, target: Tensor, accepted: Tensor) -> Tensor:
    """Gives the residual that the target's own token is drawn from: max(q - p, 0), or q for a bonus."""
    k = len(draft.tokens)
    q = target.index_select(0, accepted)[0]
    p = draft.probabilities.index_select(0, accepted.clamp(max=k - 1))[0] * (accepted < k)
    excess = (q - p).clamp(min=0)
    # The residual is 0 only where p and q differ by rounding alone.
    return torch.where(excess.sum() > 0, excess, q)


def keep_agreeing(draft: Draft, own: Tensor) -> Verdict:
    """Accepts the draft tokens that equal the target's `own`, which are settled, as at temperature 0."""
    accepted = (own[:-1] == draft.tokens).long().cumprod(0).sum(0, keepdim=True)
    return Verdict(accepted, own.gather(0, accepted))
