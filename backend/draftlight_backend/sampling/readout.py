"""These tables carry what a round tells the host besides its tokens, with a row for each position."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .coupled import chance_of_agreeing
from .probabilities import CHUNK
from .verify import Draft, Verdict, residual

LEAST_LOGPROB = -9999.0  # JSON has no infinity
TOP_TOKENS = 5

TopTokens = list[tuple[int, float]]  # tokens with their probabilities or log-probabilities


class Evidence(NamedTuple):
    """What stood behind a position's token. Without a draft token, only `q`, `noise` and `target` hold."""

    q: float
    p: float
    guess_q: float
    guess_p: float
    chance: float  # under the coupled rule
    noise: float  # exp(g)
    guess_noise: float
    leftover_share: float
    target: TopTokens
    draft: TopTokens
    leftover: TopTokens


NUM_SCALARS = Evidence._fields.index("target")
EVIDENCE_WIDTH = NUM_SCALARS + 3 * 2 * TOP_TOKENS


def chosen_tokens(draft: Draft, verdict: Verdict) -> Tensor:
    """Gives the token at each position, as a column. Those past the target's own token mean nothing."""
    return torch.cat([draft.tokens, verdict.token]).scatter(0, verdict.accepted, verdict.token).unsqueeze(1)


def logprob_table(logits: Tensor, chosen: Tensor, count: int) -> Tensor:
    logprobs = logits.log_softmax(-1).nan_to_num(LEAST_LOGPROB, 0, LEAST_LOGPROB)
    ids = torch.cat([chosen, logprobs.topk(count - 1).indices], dim=1)
    return _paired(ids, logprobs.gather(1, ids))


def evidence_table(draft: Draft, q: Tensor, verdict: Verdict, noise: Tensor | None) -> Tensor:
    k = len(draft.tokens)
    chosen = chosen_tokens(draft, verdict)
    drafted = draft.tokens.unsqueeze(1)
    p = draft.probabilities
    values = _target_values(q, chosen, noise)
    if k:
        values |= {"p": p.gather(1, chosen[:k]), "draft": likeliest(p)}
        values |= {"guess_q": q.gather(1, drafted), "guess_p": p.gather(1, drafted)}
    if noise is not None:
        values["guess_noise"] = noise.gather(1, drafted)
        values["chance"] = chance_of_agreeing(draft, q).unsqueeze(1)
    elif k:
        probabilities = F.normalize(residual(draft, q, verdict.accepted), p=1, dim=0).unsqueeze(0)
        values["leftover"] = likeliest(probabilities).expand(k, -1)
        values["leftover_share"] = probabilities.index_select(1, verdict.token).expand(k, -1)
    return _tabulated(values)


def target_evidence_table(q: Tensor, chosen: Tensor, noise: Tensor | None) -> Tensor:
    return _tabulated(_target_values(q, chosen, noise))


def read_evidence(row: list[float]) -> Evidence:
    starts = range(NUM_SCALARS, EVIDENCE_WIDTH, 2 * TOP_TOKENS)
    tops = [[pair for pair in read_pairs(row[at : at + 2 * TOP_TOKENS]) if pair[1] > 0] for at in starts]
    return Evidence._make([*row[:NUM_SCALARS], *tops])


def read_pairs(values: list[float]) -> TopTokens:
    return list(zip(map(int, values[::2]), values[1::2], strict=True))


def likeliest(probabilities: Tensor) -> Tensor:
    """Gives each row's top tokens, each followed by its probability.

    They lie in the chunks with the highest peaks, and finding those first is far quicker.
    """
    padding = max(-probabilities.shape[1] % CHUNK, TOP_TOKENS * CHUNK - probabilities.shape[1])
    chunks = (F.pad(probabilities, (0, padding)) if padding else probabilities).unflatten(1, (-1, CHUNK))
    best = chunks.amax(-1).topk(TOP_TOKENS).indices
    top = chunks.gather(1, best.unsqueeze(-1).expand(-1, -1, CHUNK)).flatten(1).topk(TOP_TOKENS)
    return _paired(best.gather(1, top.indices // CHUNK) * CHUNK + top.indices % CHUNK, top.values)


def _target_values(q: Tensor, chosen: Tensor, noise: Tensor | None) -> dict[str, Tensor]:
    values = {"q": q.gather(1, chosen), "target": likeliest(q)}
    return values if noise is None else values | {"noise": noise.gather(1, chosen)}


def _tabulated(values: dict[str, Tensor]) -> Tensor:
    table = values["q"].new_zeros(len(values["q"]), EVIDENCE_WIDTH)
    scalars = table[:, :NUM_SCALARS].split(1, dim=1)
    tops = table[:, NUM_SCALARS:].chunk(3, dim=1)
    columns = dict(zip(Evidence._fields, (*scalars, *tops), strict=True))
    for name, value in values.items():
        columns[name][: len(value)] = value
    return table


def _paired(ids: Tensor, values: Tensor) -> Tensor:
    """Ids are exact in float32, so one buffer takes all that the host reads."""
    return torch.stack([ids.float(), values], dim=-1).flatten(1)
