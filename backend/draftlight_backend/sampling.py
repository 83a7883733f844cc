"""Logits to the probabilities that tokens are really drawn from."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from .requests import Sampling

GREEDY_BELOW = 1e-8
LOGIT_LIMIT = 1e30
NUCLEUS_GUESS = 256  # sorting a whole vocabulary costs a CPU as much as a draft step


class Sampler:
    """One reply's settings and random numbers. Each number is handed out once."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.uniform = random.Random(None if sampling.seed is None else sampling.seed % 2**64).random

    def probabilities(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        """The last row follows all of `tokens`, the row before it all but the last, and so on."""
        settings = self.sampling
        if settings.repetition_penalty != 1:
            logits = _penalise_repeats(logits, tokens, settings.repetition_penalty)
        logits = logits.nan_to_num(-LOGIT_LIMIT, LOGIT_LIMIT, -LOGIT_LIMIT)
        if settings.temperature < GREEDY_BELOW:
            return point_masses(logits.argmax(-1), logits.shape[1])
        # The top is subtracted first, so that a tiny temperature cannot overflow.
        logits = (logits - logits.amax(-1, keepdim=True)) / settings.temperature
        if 0 < settings.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(settings.top_k).values[:, -1:], -torch.inf)
        probabilities = logits.softmax(-1)
        if settings.top_p == 1 and settings.min_p == 0:
            return probabilities
        floor = probabilities.amax(-1, keepdim=True) * settings.min_p
        if settings.top_p < 1:
            floor = torch.maximum(floor, _nucleus_floor(probabilities, settings.top_p))
        kept = probabilities * (probabilities >= floor)
        return kept / kept.sum(-1, keepdim=True)


def point_masses(tokens: Tensor, vocabulary: int) -> Tensor:
    return torch.zeros(len(tokens), vocabulary, device=tokens.device).scatter_(1, tokens[:, None], 1.0)


def draw(weights: Tensor, uniform: float) -> int:
    """The token at that fraction of the total weight. Never one of weight zero."""
    running = weights.cumsum(0)
    token = torch.searchsorted(running, running[-1:] * uniform, right=True).clamp(max=len(weights) - 1)
    # Rounding can land past the end, or on a GPU between two equal sums.
    return int(token) if weights[token] > 0 else int(weights.argmax())


def _penalise_repeats(logits: Tensor, tokens: Sequence[int], penalty: float) -> Tensor:
    seen = torch.zeros_like(logits, dtype=torch.bool)
    common = len(tokens) - len(logits) + 1
    seen[:, torch.tensor(list(set(tokens[:common])), device=logits.device)] = True
    for row, token in enumerate(tokens[common:], start=1):
        seen[row:, token] = True
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def _nucleus_floor(probabilities: Tensor, top_p: float) -> Tensor:
    """In each row, the least probability among the fewest tokens that together reach `top_p`."""
    likeliest = probabilities.topk(min(NUCLEUS_GUESS, probabilities.shape[1])).values
    running = likeliest.cumsum(-1)
    if (running[:, -1] < top_p).any():
        likeliest = probabilities.sort(descending=True).values
        running = likeliest.cumsum(-1)
    return likeliest.gather(1, (running[:, :-1] < top_p).sum(-1, keepdim=True))
