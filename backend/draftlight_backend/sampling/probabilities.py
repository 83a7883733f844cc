"""Logits to the probabilities that tokens are really drawn from. Pure functions, fit for a CUDA graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.requests import Sampling

GREEDY_BELOW = 1e-8
LOGIT_LIMIT = 1e30
CHUNK = 128
FEW_CANDIDATES = 256  # sorting a whole vocabulary costs a CPU as much as a draft step


class Stages(NamedTuple):
    """Which operations run. The numbers that they use are in a tensor, so changing one needs no new graph."""

    penalised: bool
    greedy: bool
    truncated: bool
    candidates: int  # how many of the likeliest tokens must be ranked
    may_read: bool  # whether looking at a value on the host is free


def stages_and_numbers(sampling: Sampling, vocabulary: int, may_read: bool) -> tuple[Stages, list[float]]:
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    ranked = top_k < vocabulary or sampling.top_p < 1
    candidates = min(FEW_CANDIDATES if top_k <= FEW_CANDIDATES else vocabulary, vocabulary) if ranked else 0
    penalties = [sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty]
    greedy = sampling.temperature < GREEDY_BELOW
    truncated = (ranked or sampling.min_p > 0) and not greedy
    stages = Stages(penalties != [1, 0, 0], greedy, truncated, candidates, may_read)
    top_p = sampling.top_p if sampling.top_p < 1 else 2  # out of reach, however the sums round
    return stages, [*penalties, 1 if greedy else sampling.temperature, top_k, top_p, sampling.min_p]


def penalised(logits: Tensor, counts: Tensor, draft: Tensor, numbers: Tensor, stages: Stages) -> Tensor:
    """The last row follows all of `draft`, the row before it all but the last, and so on.

    `counts` says how often each token stands before the draft: [in the prompt, in the reply][token].
    """
    if stages.penalised:
        repetition, presence, frequency = numbers[:3].unbind()
        drafted = torch.cat([torch.zeros_like(counts[:1]), point_masses(draft, logits.shape[1])]).cumsum(0)
        in_reply = counts[1] + drafted[-len(logits) :]
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(counts[0] + in_reply > 0, repeated, logits)
        logits = logits - presence * (in_reply > 0) - frequency * in_reply
    return logits.nan_to_num(-LOGIT_LIMIT, LOGIT_LIMIT, -LOGIT_LIMIT)


def shares_of(logits: Tensor, numbers: Tensor, stages: Stages) -> Tensor:
    """Penalised logits to probabilities, after temperature and truncation."""
    temperature, top_k, top_p, min_p = numbers[3:].unbind()
    # The top is subtracted first, so that a tiny temperature cannot overflow.
    shares = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    if not stages.truncated:
        return shares
    floor = shares.amax(-1, keepdim=True) * min_p
    if stages.candidates:
        floor = torch.maximum(floor, _least_kept(shares, top_k, top_p, stages))
    kept = shares * (shares >= floor)
    return kept / kept.sum(-1, keepdim=True)


def top_token(scores: Tensor) -> Tensor:
    """[row]: the first token with the highest score. A CPU's argmax is not vectorised, but its amax is."""
    if scores.shape[1] % CHUNK:
        return scores.argmax(-1)
    chunks = scores.unflatten(1, (-1, CHUNK))
    best = chunks.amax(-1).argmax(-1)
    within: Tensor = chunks.gather(1, best[:, None, None].expand(-1, 1, CHUNK))[:, 0].argmax(-1)
    return within.add(best, alpha=CHUNK)


def point_masses(tokens: Tensor, vocabulary: int) -> Tensor:
    return torch.zeros(len(tokens), vocabulary, device=tokens.device).scatter_(1, tokens.unsqueeze(1), 1.0)


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """[1]: the token at that fraction of the total weight. Never one of weight zero."""
    running = weights.cumsum(0)
    token = torch.searchsorted(running, running[-1:] * uniform, right=True).clamp(max=len(weights) - 1)
    # Rounding can land past the end, or on a GPU between two equal sums.
    return torch.where(weights.gather(0, token) > 0, token, weights.argmax(0, keepdim=True))


def _least_kept(shares: Tensor, top_k: Tensor, top_p: Tensor, stages: Stages) -> Tensor:
    """In each row, the least share among the fewest of the `top_k` likeliest that reach `top_p` of them."""
    vocabulary = shares.shape[1]
    few_may_do = stages.may_read and stages.candidates > FEW_CANDIDATES and top_k == vocabulary
    likeliest = shares.topk(FEW_CANDIDATES if few_may_do else stages.candidates).values
    if few_may_do and (likeliest.sum(-1) < top_p).any():
        likeliest = shares.sort(descending=True).values
    allowed = torch.arange(likeliest.shape[1], device=shares.device) < top_k
    running = (likeliest * allowed).cumsum(-1)
    wanted = top_p * torch.where(top_k < vocabulary, running[:, -1:], 1.0)
    return likeliest.gather(1, ((running[:, :-1] < wanted) & allowed[1:]).sum(-1, keepdim=True))
