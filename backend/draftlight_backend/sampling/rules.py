"""This applies an acceptance rule by its name, and draws a draft in the way that the rule needs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .coupled import draw_coupled, noise_at, verify_coupled
from .probabilities import draw
from .verify import Draft, Verdict, verify


class Randomness(NamedTuple):
    """These are a round's random numbers, by position."""

    draft: Tensor
    target: Tensor  # never the draft's, or the verdict would depend on the draw
    noise: Tensor  # [position][token]: what both share under the coupled rule


def draw_draft(rule: str, p: Tensor, randomness: Randomness, index: int) -> Tensor:
    if rule == "coupled":
        return draw_coupled(p[None], randomness.noise[index])
    return draw(p, randomness.draft[index])


def draw_target(rule: str, q: Tensor, randomness: Randomness, rows: slice) -> Tensor:
    """Draws the target's own token, as a column, for rows at which there is no draft token to verify."""
    if rule == "coupled":
        return draw_coupled(q, randomness.noise[rows]).unsqueeze(1)
    return draw(q, randomness.target[rows])


def apply_rule(rule: str, draft: Draft, q: Tensor, randomness: Randomness, threshold: Tensor) -> Verdict:
    if rule == "coupled":
        return verify_coupled(draft, q, randomness.noise[: len(q)])
    if rule == "exact":
        return verify(draft, q, randomness.target[: len(q)])
    return verify_lossy(draft, q, randomness.target, threshold if rule == "threshold" else None)


def verify_lossy(draft: Draft, target: Tensor, uniforms: Tensor, threshold: Tensor | None) -> Verdict:
    """Keeps a token if q reaches the threshold or, with none, p. Otherwise the target draws from all of q.

    This is NOT exact: it can change the output's distribution. It is here to learn from.
    """
    p, q = (rows.gather(1, draft.tokens.unsqueeze(1)) for rows in (draft.probabilities, target))
    accepted = (q >= (p if threshold is None else threshold)).long().cumprod(0).sum(0)
    return Verdict(accepted, draw(target.index_select(0, accepted)[0], uniforms[len(draft.tokens)]))


@torch.inference_mode()
def first_tokens(
    rule: str, p: Sequence[float], q: Sequence[float], threshold: float, draws: int, seed: int
) -> list[int]:
    """Counts how often each token comes out first, when one is drafted from p and verified against q."""
    drafted = torch.tensor([p])
    target = torch.tensor([q, q])
    least = torch.tensor(threshold)
    uniforms = torch.rand(draws, 2, 2, generator=torch.Generator().manual_seed(seed))
    noise = noise_at(seed, 0, draws * target.numel(), target.device).view(draws, *target.shape)
    counts = [0] * len(q)
    for randomness in map(Randomness, uniforms[:, 0], uniforms[:, 1], noise):
        token = draw_draft(rule, drafted[0], randomness, 0)
        accepted, own = apply_rule(rule, Draft(token, drafted), target, randomness, least)
        counts[int(token if accepted else own)] += 1
    return counts
