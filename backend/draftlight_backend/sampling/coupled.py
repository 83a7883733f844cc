"""Under the coupled rule both models draw with the same noise, and a draft token stays if they agree.

Every token is the target's own draw, so for one seed the text is the same whatever drafts it.
"""

import hashlib

import torch
from torch import Tensor

from .probabilities import top_token
from .verify import Draft, Verdict, keep_agreeing


def noise_at(seed: int, position: int, vocabulary: int, device: torch.device) -> Tensor:
    """Gives exp(g) for Gumbel noise g, so that argmax(log q + g) needs no logarithm of q."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    generator = torch.Generator(device).manual_seed(int.from_bytes(digest))
    # Small numbers win, and 31 bits tell apart what the 24 of torch.rand would not.
    whole = torch.empty(vocabulary, dtype=torch.int32, device=device).random_(generator=generator)
    uniform = whole.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().reciprocal_().neg_()


def draw_coupled(probabilities: Tensor, noise: Tensor) -> Tensor:
    return top_token(probabilities * noise)


def verify_coupled(draft: Draft, target: Tensor, noise: Tensor) -> Verdict:
    return keep_agreeing(draft, draw_coupled(target, noise))


def chance_of_agreeing(draft: Draft, target: Tensor) -> Tensor:
    """Gives, for each draft token x, the chance that the target draws x once the drafter has."""
    p = draft.probabilities
    q = target[: len(draft.tokens)]
    p_of_token, q_of_token = (rows.gather(1, draft.tokens.unsqueeze(1)) for rows in (p, q))
    total = torch.maximum(p * q_of_token, q * p_of_token).sum(1, keepdim=True)
    return (q_of_token / total).nan_to_num(0)[:, 0]
