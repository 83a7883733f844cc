"""These pure functions turn logits into the probabilities that tokens are really drawn from.

They are fit for a CUDA graph: a setting's value arrives in a tensor, so changing it needs no new graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from draftlight_backend.requests import Sampling

GREEDY_BELOW = 1e-8
LOGIT_LIMIT = 1e30
CHUNK = 128
FEW_CANDIDATES = 256  # sorting a whole vocabulary costs a CPU as much as a draft step
NUM_PARAMETERS = 7


class Stages(NamedTuple):
    """These say which operations run. Each combination needs a graph of its own."""

    penalised: bool
    greedy: bool
    truncated: bool
    candidates: int  # how many of the likeliest tokens must be ranked
    host_reads_are_free: bool
    biased: bool = False
    masked: bool = False

    def for_draft(self) -> "Stages":
        """A draft may cut its tail short, since p is whatever it draws from. That spares a GPU a sort."""
        if self.host_reads_are_free:
            return self
        return self._replace(candidates=min(self.candidates, FEW_CANDIDATES))


def stages_and_parameters(
    sampling: Sampling, vocabulary: int, host_reads_are_free: bool
) -> tuple[Stages, list[float]]:
    """The parameters are the three penalties, then temperature, top-k, top-p and min-p."""
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    ranked = top_k < vocabulary or sampling.top_p < 1
    candidates = min(FEW_CANDIDATES if top_k <= FEW_CANDIDATES else vocabulary, vocabulary) if ranked else 0
    penalties = [sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty]
    greedy = sampling.temperature < GREEDY_BELOW
    truncated = (ranked or sampling.min_p > 0) and not greedy
    stages = Stages(penalties != [1, 0, 0], greedy, truncated, candidates, host_reads_are_free)
    top_p = sampling.top_p if sampling.top_p < 1 else 2  # out of reach, however the sums round
    return stages, [*penalties, 1 if greedy else sampling.temperature, top_k, top_p, sampling.min_p]


def penalised(
    logits: Tensor,
    counts: Tensor,
    draft: Tensor,
    parameters: Tensor,
    stages: Stages,
    lineages: Tensor | None = None,
) -> Tensor:
    """Applies the penalties. The last row follows all of `draft`, the one before all but its last, and so on.

    `counts` says how often each token stands before the draft: [in the prompt, in the reply][token].
    In a tree, `lineages` says instead which of the draft's tokens each row follows.
    """
    if stages.penalised:
        repetition, presence, frequency = parameters[:3].unbind()
        if lineages is None:
            drafted = torch.cat([torch.zeros_like(counts[:1]), point_masses(draft, logits.shape[1])]).cumsum(
                0
            )
        else:
            drafted = torch.zeros_like(logits).scatter_add_(1, draft.expand_as(lineages), lineages)
        in_reply = counts[1] + drafted[-len(logits) :]
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(counts[0] + in_reply > 0, repeated, logits)
        logits = logits - presence * (in_reply > 0) - frequency * in_reply
    return logits.nan_to_num(-LOGIT_LIMIT, LOGIT_LIMIT, -LOGIT_LIMIT)


def to_probabilities(logits: Tensor, parameters: Tensor, stages: Stages) -> Tensor:
    """Applies temperature and truncation to penalised logits."""
    if stages.greedy:
        return logits.softmax(-1)
    temperature, top_k, top_p, min_p = parameters[3:].unbind()
    # The top is subtracted first, so that a tiny temperature cannot overflow.
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    if not stages.truncated:
        return probabilities
    cutoff = probabilities.amax(-1, keepdim=True) * min_p
    if stages.candidates:
        cutoff = torch.maximum(cutoff, _top_k_top_p_cutoff(probabilities, top_k, top_p, stages))
    kept = probabilities * (probabilities >= cutoff)
    return kept / kept.sum(-1, keepdim=True)


def top_token(logits: Tensor) -> Tensor:
    """Gives each row's argmax. A CPU's argmax is not vectorised but its amax is, so this works in chunks."""
    if logits.shape[1] % CHUNK:
        return logits.argmax(-1)
    chunks = logits.unflatten(1, (-1, CHUNK))
    best = chunks.amax(-1).argmax(-1)
    within: Tensor = chunks.gather(1, best[:, None, None].expand(-1, 1, CHUNK))[:, 0].argmax(-1)
    return within.add(best, alpha=CHUNK)


def point_masses(tokens: Tensor, vocabulary: int) -> Tensor:
    return torch.zeros(len(tokens), vocabulary, device=tokens.device).scatter_(1, tokens.unsqueeze(1), 1.0)


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Gives each row's token at that fraction of its total weight, as a column. It never has zero weight."""
    cumulative = weights.cumsum(-1)
    token = torch.searchsorted(cumulative, cumulative[..., -1:] * uniform.unsqueeze(-1), right=True)
    token = token.clamp(max=weights.shape[-1] - 1)
    # Rounding can land past the end, or on a GPU between two equal sums.
    heaviest = top_token(torch.atleast_2d(weights)).view_as(token)
    return torch.where(weights.gather(-1, token) > 0, token, heaviest)


def _top_k_top_p_cutoff(probabilities: Tensor, top_k: Tensor, top_p: Tensor, stages: Stages) -> Tensor:
    """Gives each row's least probability among the fewest of the `top_k` likeliest that reach `top_p`."""
    vocabulary = probabilities.shape[1]
    few_may_do = stages.host_reads_are_free and stages.candidates > FEW_CANDIDATES and top_k == vocabulary
    likeliest = probabilities.topk(FEW_CANDIDATES if few_may_do else stages.candidates).values
    if few_may_do and (likeliest.sum(-1) < top_p).any():
        likeliest = probabilities.sort(descending=True).values
    allowed = torch.arange(likeliest.shape[1], device=probabilities.device) < top_k
    cumulative = (likeliest * allowed).cumsum(-1)
    wanted = top_p * torch.where(top_k < vocabulary, cumulative[:, -1:], 1.0)
    return likeliest.gather(1, ((cumulative[:, :-1] < wanted) & allowed[1:]).sum(-1, keepdim=True))
