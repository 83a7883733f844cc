"""These rules are NOT exact: they can change the output's distribution. They are here to learn from."""

from torch import Tensor

from .probabilities import draw
from .verify import Draft, Verdict


def verify_lossy(draft: Draft, target: Tensor, uniforms: Tensor, threshold: Tensor | None) -> Verdict:
    """Keeps a token if q reaches the threshold or, with none, p. Otherwise the target draws from all of q."""
    p, q = (rows.gather(1, draft.tokens.unsqueeze(1)) for rows in (draft.probabilities, target))
    accepted = (q >= (p if threshold is None else threshold)).long().cumprod(0).sum(0)
    return Verdict(accepted, draw(target.index_select(0, accepted)[0], uniforms[len(draft.tokens)]))
