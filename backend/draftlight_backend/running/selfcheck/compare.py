"""This says how far a fast path's results may be from its reference."""

import torch
from torch import Tensor

from draftlight_backend.steps.interface import Scores

# Harmless rounding grows through a real network, to 30% of the logits in bfloat16, so code that may round
# differently is compared by operation or by layer. A fault is about 100% off.
KERNEL_LIMITS = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}
LAYER_LIMITS = {torch.float32: 5e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
NETWORK_LIMITS = {torch.float32: 5e-3, torch.float16: 0.1, torch.bfloat16: 0.5}
GRAPH_LIMIT = 0.01  # a graph launches the very kernels that its reference does


class Mismatch(RuntimeError):
    pass


def compare(actual: Tensor, expected: Tensor, limit: float, given: Tensor | None = None) -> float:
    """Returns the worst row's error, relative to the spread of its reference or of its input."""
    actual = actual.float().cpu()
    expected = expected.float().cpu()
    spread = expected.std(-1).clamp(min=1e-12)
    if given is not None:  # a late layer may cancel a huge activation, and leave only its rounding
        spread = torch.maximum(spread, given.float().cpu().std(-1))
    difference = float(((actual - expected).square().mean(-1).sqrt() / spread).max())
    if not difference <= limit:  # NaN fails too
        raise Mismatch(f"its results differ from the reference by {difference:.1%}")
    return difference


def compare_logits(actual: Scores | None, expected: Scores | None, limit: float) -> float:
    assert actual is not None and expected is not None
    return compare(actual.logits, expected.logits, limit)
