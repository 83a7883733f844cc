"""This checks the sampler on a device, in each way that the page and the API use it."""

import math

import numpy as np
import torch
from torch import Tensor

from draftlight_backend.machine.graphs import Capture
from draftlight_backend.requests import Sampling, Speculation
from draftlight_backend.sampling.constraint import Constraint, Guidance, Mask, Path
from draftlight_backend.sampling.sampler import Sampler
from draftlight_backend.sampling.tree import Node, Tree

from .compare import Mismatch

WEIGHTY_TOKENS = 4  # with so few, the order of a GPU's sums cannot move a draw
ROUNDS = 3
CHAIN = 2


class _OneRuledOut(Constraint):
    """Stands in for a grammar, whose mask depends on the path."""

    def __init__(self, vocabulary: int) -> None:
        self._tokens = np.arange(vocabulary)

    def allowed(self, path: Path) -> Mask:
        mask: Mask = self._tokens != len(path)
        return mask


class _OnTheCpu(Sampler):
    """It takes the device's noise, since the two have different generators."""

    def __init__(self, checked: Sampler) -> None:
        super().__init__(checked.vocabulary, torch.device("cpu"))
        self._checked = checked

    def noise_at(self, position: int) -> Tensor:
        return self._checked.noise_at(position).cpu()


def check_sampler(vocabulary: int, device: torch.device, capture: Capture | None) -> None:
    """Draws, verdicts and traces, replayed or not, must be those that the CPU gives."""
    logits = torch.full((ROUNDS, 2 * CHAIN + 1 + WEIGHTY_TOKENS, vocabulary), -1e4)
    logits[..., :WEIGHTY_TOKENS].normal_(generator=torch.Generator().manual_seed(0))

    def play(sampler: Sampler, sampling: Sampling, rule: str, guidance: Guidance) -> list[float]:
        firsts = torch.arange(WEIGHTY_TOKENS, device=sampler.device).split(1)
        nodes = [Node(token, (number,), "") for number, token in enumerate(firsts, CHAIN)]
        sampler.begin_reply(sampling, [0], logprobs=2, trace=True, guidance=guidance)
        numbers = []
        for position, rows in enumerate(logits.to(sampler.device)):
            sampler.begin_round(position, Speculation(CHAIN, rule=rule))
            for index in range(CHAIN):
                sampler.draw_draft_token(rows[index : index + 1], index)
            numbers += _numbers_in(sampler.judge(rows[CHAIN:], Tree(sampler.draft(CHAIN), nodes)))
        return numbers

    checked = Sampler(vocabulary, device, capture)
    reference = _OnTheCpu(checked)
    masked = Guidance(constraint=_OneRuledOut(vocabulary))
    for settings in (
        (Sampling(0, seed=0), "exact", Guidance()),
        (Sampling(seed=1), "coupled", Guidance()),
        (Sampling(1, top_p=0.9, repetition_penalty=1.2, seed=2), "exact", masked),
    ):
        try:
            actual = play(checked, *settings)
        except (
            IndexError,
            ValueError,
            OverflowError,
        ):  # a wrong verdict can name tokens that were not drafted
            actual = []
        expected = play(reference, *settings)
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
            raise Mismatch("sampling chose other tokens than the reference")


def _numbers_in(part: object) -> list[float]:
    if isinstance(part, list | tuple):
        return [number for each in part for number in _numbers_in(each)]
    return [part] if isinstance(part, int | float) else []


def _is_close(actual: float, expected: float) -> bool:
    return math.isclose(actual, expected, rel_tol=1e-3, abs_tol=1e-4)
