"""This draws from two small distributions through the real rules, to show which of them are exact."""

from collections.abc import Sequence

import torch

from .coupled import noise_at
from .rules import Randomness, apply_rule, draw_guess
from .verify import Draft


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
        guess = draw_guess(rule, drafted[0], randomness, 0)
        accepted, own = apply_rule(rule, Draft(guess, drafted), target, randomness, least)
        counts[int(guess if accepted else own)] += 1
    return counts
